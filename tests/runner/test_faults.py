"""Each test really causes its fault, in a trial on real worker processes."""

import os
import resource
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager, suppress
from functools import partial

import mlflow
import psutil
import pytest

from tests.project import QUICK, finish, wait_until

pytestmark = [pytest.mark.slow, pytest.mark.extras("mlflow")]
V = ("variant=chained_interp", *QUICK, "out=out")
MINE = ("--config-dir", "conf", "variant=mine", "seed=range(6)", *QUICK, "out=out", "workers=2")
NAMES = sorted(f"unet/{arm}/{seed}" for arm in ("baseline", "mine") for seed in range(6))


def sabotage(project, action, seeds=(3,)):
    """A rewrite that does `action` on these seeds of the variant, while the file `armed` exists."""
    project.write("conf/variant/mine.yaml", "rewrites: [{function: torch.norm, with: ops.norm}]")
    project.write("armed", "")
    project.write(
        "ops.py",
        f"""
        import os, time, torch
        from runner.tasks.builtin.training.network import Stream, stream_seed

        def norm(x, *args, **kwargs):
            seeds = [stream_seed(seed, Stream.DROPOUT, 0) for seed in {list(seeds)}]
            if torch.initial_seed() in seeds and os.path.exists("armed"):
                {action}
            return torch.norm(x, *args, **kwargs)
        """,
    )


def held(project):
    """A trial that has stored some runs, and now waits on seed 3."""
    sabotage(
        project,
        "os.makedirs('held', exist_ok=True); [time.sleep(0.1) for _ in iter(lambda: "
        "os.path.exists('armed'), False)]",
    )
    process = project.start(*MINE, "margin=1", "require=not_worse")
    wait_until(
        lambda: (
            process.poll() is not None
            or (os.path.exists("held") and len(project.result_files()) == 11)
        )
    )
    assert process.poll() is None, process.communicate()
    return process


def resumes(project):
    os.remove("armed")
    assert "Resuming" in project.trial(*MINE).err
    assert project.counts() == (1, 11) and project.finished_runs() == NAMES
    assert "RUNNING" not in str(project.logged()) and not project.processes()


@pytest.mark.parametrize(
    ("action", "settings", "words"),
    [
        ("raise KeyError('boom')", (), "KeyError: 'boom'"),
        ("os.kill(os.getpid(), 9)", (), "Its worker died"),
        ("import ctypes; ctypes.string_at(0)", (), "Segmentation fault"),
        ("time.sleep(999)", ("timeout=15",), 'ops.py", line'),
    ],
)
def test_a_worker_that_raises_dies_or_hangs(project, action, settings, words):
    sabotage(project, action)
    project.trial(*MINE, *settings, "margin=1", "require=not_worse", status=3)
    [failure] = project.verdict()["failures"]
    assert failure["seed"] == 3 and words in failure["error"]
    assert project.comparison()["seeds"] == 5 and not project.comparison()["not_worse"]
    resumes(project)


def test_a_run_whose_worker_is_killed_once_is_trained_again_and_named(project):
    sabotage(project, "os.remove('armed'); os.kill(os.getpid(), 9)")
    project.trial(*MINE)
    assert project.comparison()["seeds"] == 6 and project.finished_runs() == NAMES
    assert any("killed" in w and "mine seed 3" in w for w in project.comparison()["warnings"])


def test_an_arm_whose_first_runs_all_crash_stops_at_once(project):
    sabotage(project, "1 / 0", range(200))
    project.trial(*MINE, "seed=range(200)", status=3)
    assert len(project.result_files()) <= 40


def test_nan_on_some_seeds_is_a_result(project):
    sabotage(project, "x = x * float('nan')")
    assert "Divergence: 1 of 6" in project.trial(*MINE).out
    project.trial(*MINE)
    assert project.counts() == (0, 12)


@pytest.mark.parametrize(
    ("send", "number"),
    [(os.killpg, signal.SIGINT), (os.kill, signal.SIGTERM), (os.killpg, signal.SIGTERM)],
)
def test_an_interrupt_gives_a_partial_verdict(project, send, number):
    process = held(project)
    send(process.pid, number)
    ended = finish(process, 130)
    assert "same command" in ended.err and "Traceback" not in ended.err
    assert project.verdict()["partial"] and not project.comparison()["not_worse"]
    assert (
        project.run("compare", "out/scores.csv", "--margin", "1", "--require", "not_worse").status
        == 1
    )
    resumes(project)


def test_workers_end_with_a_killed_driver(project):
    process = held(project)
    process.kill()
    finish(process, -9)
    wait_until(lambda: not project.processes() and not os.listdir(".seedtrial/scratch"), 10)
    resumes(project)


@pytest.mark.parametrize("then", ["another experiment", "a damaged trial file"])
def test_a_killed_trial_is_never_left_running(project, then):
    process = held(project)
    process.kill()
    finish(process, -9)
    os.remove("armed")
    if then == "another experiment":
        project.trial(*MINE, "experiment=other")
    else:
        next(project.folder.glob(".seedtrial/trials/*/trial.json")).write_text("{")
    project.trial(*MINE)
    assert "RUNNING" not in str(project.logged()) and set(project.finished_runs()) == set(NAMES)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_while_the_workers_start(project, number):
    def starting():
        with suppress(psutil.Error):
            return any("fork_server" in str(child.cmdline()) for child in project.processes())

    process = project.start_cold(*V, "workers=2")
    wait_until(starting)
    time.sleep(0.3)
    os.killpg(process.pid, number)
    assert "Traceback" not in finish(process, 130).err


def test_a_moved_project_is_told_of_its_stores_old_path(folder):
    os.mkdir("old")
    os.chdir("old")
    folder.spawn(*V, "seed=0")
    os.rename("../old", "../new")
    said = folder.spawn(*V, "seed=0").err
    assert "experiment=NAME" in said and "delete" not in said and folder.counts("new/out") == (0, 2)


def test_a_kill_while_the_store_is_made(folder):
    process = folder.start(*V, "seed=0")
    wait_until((folder.folder / ".mlflow.db.new").exists)
    process.kill()
    finish(process, -9)
    folder.spawn(*V, "seed=0")
    assert len(folder.finished_runs()) == 2


def test_two_trials_at_once_in_a_new_folder(folder):
    for process in [folder.start(*V, "seed=range(2)", f"out={out}") for out in "ab"]:
        finish(process)
    assert folder.scores("a") == folder.scores("b")
    assert len(folder.finished_runs()) == folder.counts("a")[0] + folder.counts("b")[0]


def test_a_deleted_store_or_experiment_is_rebuilt_without_training(project):
    project.spawn(*V, "seed=range(2)")
    os.remove("mlflow.db")
    project.spawn(*V, "seed=range(2)")
    assert project.counts() == (0, 4) and len(project.finished_runs()) == 4
    mlflow.MlflowClient().delete_experiment("1")
    assert "was deleted" in project.spawn(*V, "seed=range(2)").err
    assert project.counts() == (0, 4) and len(mlflow.MlflowClient().search_runs(["2"])) == 7


def test_a_disk_that_takes_no_more(project):
    project.trial(*V, "seed=0")
    limit = partial(resource.setrlimit, resource.RLIMIT_FSIZE, (3000, 3000))
    ended = finish(project.start_cold(*V, "seed=range(3)", preexec_fn=limit), 3)
    assert "Cannot write" in ended.err and "Traceback" not in ended.err
    assert not (project.folder / "out/verdict.json").exists()
    project.trial(*V, "seed=range(3)")
    assert project.counts() == (4, 2)


@pytest.mark.parametrize(
    ("options", "words"), [("size=64k", "No space left"), ("ro", "Read-only file system")]
)
def test_a_full_or_read_only_results_folder(project, options, words):
    os.mkdir("disk")
    private = ["unshare", "--map-root-user", "--mount"]
    if subprocess.run(
        [*private, "mount", "-t", "tmpfs", "none", "disk"], capture_output=True
    ).returncode:
        pytest.skip("cannot mount a small disk here")
    script = f'mount -t tmpfs -o {options} none disk && exec "$@"'
    command = [
        *private,
        "sh",
        "-c",
        script,
        "-",
        sys.executable,
        "-m",
        "runner",
        *V,
        "results=disk",
    ]
    ended = subprocess.run(command, capture_output=True, text=True)
    assert ended.returncode == 3 and words in ended.stderr and "Traceback" not in ended.stderr


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def server(project, port):
    def answers():
        with (
            suppress(OSError),
            urllib.request.urlopen(f"http://127.0.0.1:{port}/health", timeout=2),
        ):
            return True

    command = [
        sys.executable,
        "-m",
        "mlflow",
        "server",
        "--host",
        "127.0.0.1",
        "--port",
        str(port),
        "--workers",
        "1",
    ]
    environment = {k: v for k, v in os.environ.items() if k != "MLFLOW_TRACKING_URI"}
    process = subprocess.Popen(
        [*command, "--backend-store-uri", f"sqlite:///{project.folder / 'mlflow.db'}"],
        cwd=project.folder.parent,
        env=environment | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"},
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
    try:
        wait_until(answers)
        yield
    finally:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()


@pytest.mark.parametrize("silent", [False, True])
def test_a_server_that_is_down_at_the_start(project, monkeypatch, silent):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1] if silent else free_port()
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://me:hunter2@127.0.0.1:{port}")
        ended = project.spawn(*V, status=3)
    assert "Cannot open the MLflow store" in ended.err and "hunter2" not in ended.err
    assert not project.result_files() and "Traceback" not in ended.err


def test_a_server_that_goes_away_gets_its_runs_from_the_next_command(project, monkeypatch):
    port = free_port()
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{port}")
    with server(project, port):
        process = held(project)
    os.remove("armed")
    assert "MLflow lacks part" in finish(process, None).err
    assert project.comparison()["seeds"] == 6 and project.finished_runs() != NAMES
    with server(project, port):
        assert project.spawn("ui").out.startswith(f"http://127.0.0.1:{port}/#/experiments/1/runs/")
    assert project.finished_runs() == NAMES and "RUNNING" not in str(project.logged())


def test_a_trial_that_is_refused_late_is_not_left_running(project):
    project.write("conf/variant/mine.yaml", "args: --other")
    project.write(
        "train.py",
        """
        import json, random, sys
        print(json.dumps({"acc" if sys.argv[1] < "2" else "f1": random.random() + len(sys.argv)}))
        """,
    )
    script = ("task=script", "task.path=train.py", "task.args={seed}")
    project.spawn(*MINE[:3], "seed=range(3)", *script, status=2).refused("different scores")
    assert ("refused: mine on train.py", "FAILED") in project.logged()
    assert "RUNNING" not in str(project.logged())
    project.run("compare", "--experiment", "seedtrial").refused("has no runs")


def test_an_artifact_store_that_cannot_be_written_loses_no_verdict(project):
    blocker, client = project.write("artifacts", ""), mlflow.MlflowClient()
    experiment = client.create_experiment("seedtrial", str(blocker / "below a file"))
    project.write("conf/variant/mine.yaml", "args: --other")
    project.write("train.py", "import sys; print('{\"acc\": %d}' % len(sys.argv))")
    script = (*MINE[:3], "task=script", "task.path=train.py", "seed=0,1")

    def trials():
        return client.search_runs([experiment], "tags.`seedtrial.kind` = 'trial'")

    for number in (1, 2):
        assert project.trial(*script).err.count("artifact store cannot be written") == 1
        assert [(t.info.status, t.data.metrics["gap"]) for t in trials()] == [
            ("FINISHED", 1)
        ] * number
        assert len(project.finished_runs()) == 4 * number
    blocker.unlink()
    assert "artifact store" not in project.trial(*script).err
    assert len(list(blocker.rglob("report.html"))) == 3
    assert len(list(blocker.rglob("output.txt"))) == len(project.finished_runs()) == 12


def test_databricks_is_refused_an_experiment_that_is_no_path(folder, monkeypatch):
    def connect():
        raise AssertionError("nothing may be contacted")

    monkeypatch.setattr("runner.store.tracking.client.connect", connect)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "databricks")
    folder.run(*V).refused("experiment=/Shared/seedtrial")

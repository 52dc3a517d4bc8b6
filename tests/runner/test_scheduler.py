"""Pre-emptions and time limits, as real signals to jobs of submitit's local executor."""

import json
import os
import signal
from contextlib import suppress

import psutil
import pytest

from tests.project import QUICK, finish, wait_until

pytest.importorskip("submitit", reason="needs the slurm extra")
pytestmark = pytest.mark.slow

LAUNCHER = ("hydra/launcher=submitit_local", "workers=1", "out=out")
SCRIPT = ("--config-dir", "conf", "variant=mine", "task=script", "task.path=train.py")
SCRIPT += ("task.args={seed} {run_dir}", "seed=range(4)")
# As Lightning does, it takes a signal as a request to stop early, and still prints a score.
TRAIN = """
import os, signal, sys, time

def stop(*_):
    print('{"acc": -1}')
    sys.exit()

signal.signal(signal.SIGTERM, stop)
os.mkdir(sys.argv.pop(2) + "/checkpoint")  # fails if a stopped try has left one
print(sys.argv, file=open("started", "a"))
while sys.argv[1:] == ["3", "--other"] and os.path.exists("armed"):
    os.makedirs("held", exist_ok=True)
    time.sleep(0.05)
print('{"acc": %d}' % (len(sys.argv) + int(sys.argv[1])))
"""


@pytest.fixture
def project(project):
    project.write("train.py", TRAIN)
    project.write("conf/variant/mine.yaml", "args: --other")
    project.write("armed", "")
    return project


def job_at_the_held_run(project):
    """submitit's task, followed by all that it has started."""
    wait_until(lambda: os.path.exists("held"))
    for process in project.processes():
        with suppress(psutil.Error):
            if "submitit.core._submit" in process.cmdline():
                return [process, *process.children(recursive=True)]
    raise AssertionError("there is no job")


def statuses(project):
    return [json.loads(path.read_text())["content"]["status"] for path in project.result_files()]


def signal_twice(project, number, *, whole_job):
    for last in (False, True):
        task, *others = job_at_the_held_run(project)
        for process in [*reversed(others), task] if whole_job else [task]:
            with suppress(psutil.Error):
                process.send_signal(number)
        psutil.wait_procs(others[-1:], 30)
        if last:
            os.remove("armed")
        os.rmdir("held")


@pytest.mark.parametrize(
    ("number", "whole_job", "settings"),
    [
        # With this much time left, submitit takes SIGUSR2 for a pre-emption, and requeues the job.
        (signal.SIGUSR2, False, ("hydra.launcher.timeout_min=60",)),
        (signal.SIGUSR2, False, ("hydra.launcher.timeout_min=5",)),
        (signal.SIGTERM, True, ()),
        (signal.SIGKILL, True, ()),
    ],
    ids=["pre-empted", "out of time", "terminated", "killed"],
)
@pytest.mark.extras("mlflow")
def test_a_stopped_job_is_never_a_crash_or_a_result(project, number, whole_job, settings):
    # Only the jobs that get the signals need a fork server of their own.
    first_seed_is_done = "len(glob.glob('.seedtrial/results/*/*/*.json')) >= 2"
    project.warm_submitit_jobs(unless=f"os.path.exists('armed') and {first_seed_is_done}")
    process = project.start(*SCRIPT, *LAUNCHER, *settings)
    signal_twice(project, number, whole_job=whole_job)
    finish(process)
    assert statuses(project) == ["finished"] * 8 and project.comparison()["gap"] == 1
    assert len((project.folder / "started").read_text().splitlines()) == 8 + 2
    left = {path.suffix for path in project.folder.glob(".seedtrial/scratch/**/*")}
    assert ".out" in left and not left & {".pkl", ".journal", ".txt"}  # these may hold secrets
    assert "FAILED" not in str(project.logged()) and not project.processes()


def test_a_run_that_outlasts_every_job_is_missing_and_not_crashed(project):
    """submitit's own clock sends the signal, 30 seconds before the limit."""
    project.before_training("__import__('time').sleep(999 * learner.seed)")
    settings = ("variant=chained_interp", "seed=0,1", *QUICK, "hydra.launcher.timeout_min=1")
    as_on_slurm = "+hydra.launcher.max_num_timeout=0"
    ended = project.spawn(*settings, as_on_slurm, *LAUNCHER, status=3)
    assert "raise hydra.launcher.timeout_min" in ended.err and "crashed" not in ended.err
    assert statuses(project) == ["finished"] * 2 and project.verdict()["failures"] == []
    assert [row["status"] for row in project.rows()] == ["finished", "missing"] * 2


@pytest.mark.parametrize(
    ("settings", "asked"),
    [
        ((), ["--gpus-per-node=1"]),
        (("device=cpu",), []),
        (("hydra.launcher.gres=gpu:a100:1",), ["--gres=gpu:a100:1"]),
        (("hydra.launcher.gres=tmpfs:5G",), ["--gpus-per-node=1", "--gres=tmpfs:5G"]),
        (("hydra.launcher.gpus_per_task=1",), ["--gpus-per-task=1"]),
        (("+hydra.launcher.additional_parameters.gres=gpu:1",), ["--gres=gpu:1"]),
    ],
)
def test_sbatch_is_asked_for_a_gpu_in_one_way(project, monkeypatch, settings, asked):
    for name in ("sbatch", "srun"):
        refusing = '#!/bin/sh\ncp "$1" submitted; echo no such partition >&2; exit 1'
        project.write(f"bin/{name}", refusing).chmod(0o755)
    monkeypatch.setenv("PATH", str(project.folder / "bin"), prepend=os.pathsep)
    ended = project.trial("variant=reseed", "hydra/launcher=submitit_slurm", *settings, status=3)
    lines = (project.folder / "submitted").read_text().splitlines()
    assert [line.split()[1] for line in lines if line.startswith("#SBATCH --g")] == asked
    assert "no such partition" in ended.err
    [scratch] = project.folder.glob(".seedtrial/scratch/*")
    assert scratch.stat().st_mode & 0o077 == 0 and not list(scratch.rglob("*.pkl"))

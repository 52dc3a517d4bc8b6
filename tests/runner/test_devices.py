"""Faults that need a GPU, imitated on a CPU."""

import json
import os
from pathlib import Path

import pytest

from runner.analysis.errors import InputError
from runner.execution.devices import Gpu, Machine
from tests.project import QUICK

SCRIPT = ("--config-dir", "conf", "variant=mine", "task=script", "task.path=train.py")
REPORTING = """
import json, os, sys, time, torch
json.dump(
    {"gpu": os.popen("printenv CUDA_VISIBLE_DEVICES").read().strip(), "open": torch.cuda.opened},
    open(f"seen/{os.getpid()}", "w"),
)
time.sleep(0.3)
print(json.dumps({"acc": torch.rand(1).item() + len(sys.argv)}))
"""


def with_gpus(project, *names):
    """A script on a machine with these GPUs. Returns what gives all that its runs saw."""
    project.before_runs(
        f"""
        import os, torch, torch._dynamo

        def visible():
            named = os.environ.get("CUDA_VISIBLE_DEVICES")
            return range({len(names)}) if named is None else [int(n) for n in named.split(",") if n]

        def opening(answer):
            def call(*arguments):
                torch.cuda.opened = True
                return answer(*arguments)
            return call

        torch.cuda.opened = False
        torch.cuda.is_available = opening(lambda: bool(visible()))
        torch.cuda.device_count = opening(lambda: len(visible()))
        torch.cuda.get_device_name = opening(lambda index: {names}[visible()[index]])
        torch.cuda.set_device = opening(lambda device: None)
        """
    )
    project.write("train.py", REPORTING)
    project.write("conf/variant/mine.yaml", "args: --other")
    os.mkdir("seen")
    return lambda: [json.loads(path.read_text()) for path in Path("seen").iterdir()]


def machine(*kinds):
    gpus = tuple(Gpu(f"GPU-{number}", kind) for number, kind in enumerate(kinds))
    return Machine({"torch": "2"}, "cpu", gpus)


def test_workers_take_the_gpus_of_one_kind_in_turn():
    mixed = machine("A100", "T4", "A100")
    assert [mixed.place("auto", worker).gpu for worker in range(3)] == ["GPU-0", "GPU-2", "GPU-0"]
    assert mixed.place("cuda", 0).gpus == 2 and "GPU-1: T4" in mixed.place("cuda", 0).note
    assert mixed.place("cuda:1", 5).environment["device"] == "T4"
    assert mixed.place("auto", 0, "T4").gpu == "GPU-1" and mixed.place("cpu", 0).gpu is None
    with pytest.raises(InputError, match="sees 3 CUDA devices"):
        mixed.place("cuda:3", 0)


@pytest.mark.slow
def test_unlike_gpus_and_a_script_that_finds_cuda_unopened(project):
    seen = with_gpus(project, "A100", "T4", "A100")
    said = project.spawn(*SCRIPT, "seed=range(4)", "workers=2", "out=out").err
    assert "stay idle (1: cuda (T4" in said and "A100" in project.verdict()["environment"]["device"]
    assert {run["gpu"] for run in seen()} == {"0", "2"} and project.counts() == (8, 0)
    assert not any(run["open"] for run in seen())  # or an exclusive GPU would be taken


@pytest.mark.slow
def test_submitits_local_executor_does_not_hide_the_gpus(project, monkeypatch):
    pytest.importorskip("submitit", reason="needs the slurm extra")
    seen = with_gpus(project, "A100", "A100", "A100")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1,2")
    project.spawn(*SCRIPT, "seed=0", "workers=2", "hydra/launcher=submitit_local")
    assert {run["gpu"] for run in seen()} == {"1", "2"}


@pytest.mark.slow
@pytest.mark.parametrize(("given", "status"), [("1", 0), ("2", 3)])
def test_a_reused_job_process_follows_the_gpu_that_it_is_given(project, monkeypatch, given, status):
    """Ray sets the variable anew for each task of a worker that it reuses."""
    from runner.execution.job import Job

    def call(job, config, call=Job.__call__):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0" if job.folder.name < "wave2" else given)
        return call(job, config)

    seen = with_gpus(project, "A100", "A100", "T4")
    monkeypatch.setattr(Job, "__call__", call)
    said = project.trial(*SCRIPT, "seed=0,1", "hydra/launcher=basic", status=status).err
    assert {run["gpu"] for run in seen()} == ({"0"} if status else {"0", "1"})
    assert ("one kind of node" in said) == bool(status) and "command again" not in said


@pytest.mark.slow
@pytest.mark.parametrize("model", ["runner.models.unet.UNet", "net.UNet"])
def test_a_device_assert_costs_one_run(project, model):
    project.write("net.py", "from runner.models.unet import UNet")
    project.before_training(
        """
        import torch
        if learner.seed == 2 and learner.swaps.fired:
            torch.context_is_dead = True
        if hasattr(torch, "context_is_dead"):
            raise torch.AcceleratorError("CUDA error: device-side assert triggered")
        """
    )
    settings = ("variant=chained_interp", "seed=range(10)", f"model._target_={model}", *QUICK)
    for counts in ((19, 0), (0, 19)):
        project.trial(*settings, status=3)
        [failure] = project.verdict()["failures"]
        assert (failure["seed"], project.counts()) == (2, counts)
        assert "device-side assert" in failure["error"]


@pytest.mark.slow
@pytest.mark.parametrize("launcher", [(), ("hydra/launcher=joblib",)])
def test_no_idle_process_keeps_its_gpu_memory(project, launcher):
    """Over several waves, every earlier process that trained has ended before the next begins."""
    project.before_training(
        """
        import os, psutil
        earlier = {int(name) for name in os.listdir("pids")} - {os.getpid()}
        assert not any(map(psutil.pid_exists, earlier))
        open(f"pids/{os.getpid()}", "w").close()
        """
    )
    os.mkdir("pids")
    settings = ("variant=chained_interp", "seed=range(15)", "stop=early", "margin=1", "workers=1")
    project.spawn(*settings, *QUICK, *launcher)
    assert len(os.listdir("pids")) == 3


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["none", "tf32"])
def test_a_script_finds_torchs_precision_switches_as_it_would_by_itself(project, precision):
    project.write("conf/variant/mine.yaml", "args: --other")
    project.write(
        "train.py",
        f"""
        import sys, torch
        backends = torch.backends
        backends.fp32_precision = "{precision}"
        with backends.cudnn.flags(enabled=False):
            torch.nn.Linear(1, 1)(torch.ones(1))
        print(backends.cuda.matmul.fp32_precision, backends.cudnn.conv.fp32_precision)
        print('{{"acc": %d}}' % len(sys.argv))
        """,
    )
    alone = project.python("train.py")
    project.trial(*SCRIPT, "seed=0")
    assert next(project.folder.rglob("*baseline/*/*/output.txt")).read_text() == alone
    assert ("TF32" in str(project.comparison()["warnings"])) == (precision == "tf32")


@pytest.mark.slow
def test_mps_is_hidden_and_refused(project):
    project.before_runs(
        """
        import torch, torch._dynamo
        torch.backends.mps.is_built = torch.backends.mps.is_available = lambda: True
        """
    )
    project.write("conf/variant/mine.yaml", "args: --insist")
    project.write(
        "train.py",
        """
        import sys, torch
        model = torch.nn.Linear(1, 1)
        if torch.backends.mps.is_available() or "--insist" in sys.argv:
            torch.nn.Parameter.device = torch.device("mps")
        print('{"acc": %f}' % model(torch.ones(1)).item())
        """,
    )
    project.trial(*SCRIPT, status=None).refused("mine on script, seed 0", "MPS")

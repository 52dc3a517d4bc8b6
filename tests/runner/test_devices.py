"""What needs no GPU to check of how runs use devices. `tests/gpu` has the rest."""

import os

import pytest

from runner.analysis.errors import InputError
from runner.execution.devices import Gpu, Machine
from tests.project import QUICK

SCRIPT = ("--config-dir", "conf", "variant=mine", "task=script", "task.path=train.py")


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
    assert "TF32" not in str(project.comparison()["warnings"])  # it cannot act on a CPU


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
    project.trial(*SCRIPT, status=None).refused("mine on train.py, seed 0", "MPS")

"""Which GPU each run gets, on machines that only the simulation can be."""

import json
import os
from pathlib import Path

import pytest

pytestmark = [pytest.mark.gpu, pytest.mark.simulated]
SCRIPT = ("--config-dir", "conf", "variant=mine", "task=script", "task.path=train.py")
REPORTING = """
import fakecuda, json, os, sys, time, torch
json.dump(
    {"gpu": os.popen("printenv CUDA_VISIBLE_DEVICES").read().strip(), "open": fakecuda.is_open()},
    open(f"seen/{os.getpid()}", "w"),
)
time.sleep(0.3)
print(json.dumps({"acc": torch.rand(1, device="cuda").item() + len(sys.argv)}))
"""


@pytest.fixture
def with_gpus(project, monkeypatch):
    """A script on a machine with these GPUs. Returns what gives all that its runs saw."""

    def machine(*names):
        monkeypatch.setenv("FAKE_GPUS", ",".join(names))
        project.write("train.py", REPORTING)
        project.write("conf/variant/mine.yaml", "args: --other")
        os.mkdir("seen")
        return lambda: [json.loads(path.read_text()) for path in Path("seen").iterdir()]

    return machine


def test_unlike_gpus_and_a_script_that_finds_cuda_unopened(project, with_gpus):
    seen = with_gpus("A100", "T4", "A100")
    said = project.spawn(*SCRIPT, "seed=range(4)", "workers=2", "out=out").err
    assert "stay idle (1: cuda (T4" in said and "A100" in project.verdict()["environment"]["device"]
    assert {run["gpu"] for run in seen()} == {"0", "2"} and project.counts() == (8, 0)
    assert not any(run["open"] for run in seen())  # or an exclusive GPU would be taken


def test_submitits_local_executor_does_not_hide_the_gpus(project, with_gpus, monkeypatch):
    pytest.importorskip("submitit", reason="needs the slurm extra")
    seen = with_gpus("A100", "A100", "A100")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1,2")
    project.spawn(*SCRIPT, "seed=0", "workers=2", "hydra/launcher=submitit_local")
    assert {run["gpu"] for run in seen()} == {"1", "2"}


@pytest.mark.parametrize(("given", "status"), [("1", 0), ("2", 3)])
def test_a_reused_job_process_follows_the_gpu_that_it_is_given(
    project, with_gpus, monkeypatch, given, status
):
    """Ray sets the variable anew for each task of a worker that it reuses."""
    from runner.execution.job import Job

    def call(job, config, call=Job.__call__):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0" if job.folder.name < "wave2" else given)
        return call(job, config)

    seen = with_gpus("A100", "A100", "T4")
    monkeypatch.setattr(Job, "__call__", call)
    said = project.trial(*SCRIPT, "seed=0,1", "hydra/launcher=basic", status=status).err
    assert {run["gpu"] for run in seen()} == ({"0"} if status else {"0", "1"})
    assert ("one kind of node" in said) == bool(status) and "command again" not in said


@pytest.mark.parametrize(
    ("gpu", "layer", "setting", "warns"),
    [
        ("A100", "Conv1d(2, 2, 1)", "", True),
        ("A100", "Conv1d(2, 2, 1).double()", "", False),
        ("A100", "Conv1d(2, 2, 1)", "torch.backends.cudnn.allow_tf32 = False", False),
        ("A100", "Linear(2, 2)", "", False),
        ("A100", "Linear(2, 2)", "torch.set_float32_matmul_precision('high')", True),
        ("T4", "Conv1d(2, 2, 1)", "", False),
    ],
)
def test_tf32_is_reported_only_where_it_acts(project, with_gpus, gpu, layer, setting, warns):
    with_gpus(gpu)
    project.write(
        "train.py",
        f"""
        import sys, torch
        {setting}
        layer = torch.nn.{layer}.cuda()
        print("acc:", layer(torch.ones(1, 2, 2).to(layer.weight)).sum().item() + len(sys.argv))
        """,
    )
    project.trial(*SCRIPT, "task.metric=acc", "seed=0")
    assert ("TF32" in str(project.comparison()["warnings"])) == warns

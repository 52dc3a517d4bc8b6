"""`pytest -m gpu`. None of these needs MLflow. `test_devices.py` imitates GPUs."""

import pytest
import torch

import runner
from runner.config.plan import plan_for
from runner.tasks.builtin.runs import set_up
from runner.tasks.builtin.training.loop import Learner, configure, train
from runner.tasks.builtin.training.stack import train_stack
from runner.tasks.interface import Run
from tests.arms import EVERY_CASE, batches, pair, run

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@needs_gpu
@pytest.mark.gpu
@pytest.mark.parametrize(("task", "variant"), EVERY_CASE)
def test_a_run_follows_the_cpus(task, variant):
    arm = pair(task, variant).variant
    on_cpu, on_gpu = run(arm, 0), run(arm, 0, "cuda")
    assert on_gpu.initial_weights == on_cpu.initial_weights and on_gpu.fired == on_cpu.fired
    assert on_gpu.curve[0][1] == pytest.approx(on_cpu.curve[0][1], rel=1e-4)


@needs_gpu
@pytest.mark.gpu
@pytest.mark.parametrize(("task", "variant"), EVERY_CASE)
def test_a_stack_follows_the_loop(task, variant):
    configure()
    arm = pair(task, variant, "stack=2").variant
    alone, together = ([Learner(arm, batches(task, "cuda"), s) for s in (0, 1)] for _ in range(2))
    expected = torch.stack([train(learner) for learner in alone])
    torch.testing.assert_close(train_stack(together), expected, rtol=0.01, atol=0)


@needs_gpu
@pytest.mark.gpu
def test_tf32_is_off():
    configure()
    x, weight = torch.randn(8, 64, 32, 32, device="cuda"), torch.randn(64, 64, 3, 3, device="cuda")
    exact = torch.conv2d(x.double(), weight.double())
    assert (torch.conv2d(x, weight) - exact).norm() / exact.norm() < 1e-5


@pytest.mark.parametrize("task", ["unet", "video"])
@pytest.mark.parametrize(
    "device",
    [
        pytest.param("cuda", marks=[needs_gpu, pytest.mark.gpu]),
        pytest.param("cpu", marks=pytest.mark.slow),
    ],
)
def test_the_full_size_trains(folder, task, device):
    few = ["train.steps=2", "train.batch_size=2", "data.train_items=4", "data.test_items=4"]
    plan = plan_for([f"task={task}", "variant=l2norm_fused", "size=full", f"device={device}", *few])
    arm = plan.pairs[0].variant
    one = Run(arm, (0,), device, folder.folder / ".seedtrial", (folder.folder,), {})
    preview, [outcome] = arm.task.check(one), arm.task.run(one)
    assert set_up(one).dataset.test.inputs.shape[-1] == 256
    assert 0 <= outcome.score <= 1 and all(preview.fired.values())


@needs_gpu
@pytest.mark.gpu
def test_diff_works_on_cpu_copies_unless_a_side_acts_otherwise_there():
    x = torch.randn(8, 16, device="cuda")
    found = runner.diff(torch.nn.functional.silu, lambda x: x * x.sigmoid(), (x,))
    assert found.kind == "rounding" and "CPU copies" in found.notes[-1]
    assert (
        runner.diff(torch.sin, lambda x: x.cos() if x.is_cuda else x.sin(), (x,)).kind
        == "different"
    )

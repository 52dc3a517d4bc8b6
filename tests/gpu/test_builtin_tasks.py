"""Our own loop on a GPU."""

import pytest
import torch

from runner.config.plan import plan_for
from runner.tasks.builtin.runs import set_up
from runner.tasks.builtin.training.loop import Learner, configure, train
from runner.tasks.builtin.training.stack import train_stack
from runner.tasks.interface import Run
from tests.arms import EVERY_CASE, batches, pair, run
from tests.project import QUICK

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(("task", "variant"), EVERY_CASE)
def test_a_run_follows_the_cpus(task, variant):
    arm = pair(task, variant).variant
    on_cpu, on_gpu = run(arm, 0), run(arm, 0, "cuda")
    assert on_gpu.initial_weights == on_cpu.initial_weights and on_gpu.fired == on_cpu.fired
    assert on_gpu.curve[0][1] == pytest.approx(on_cpu.curve[0][1], rel=1e-4)


@pytest.mark.parametrize(("task", "variant"), EVERY_CASE)
def test_a_stack_follows_the_loop(task, variant):
    configure()
    arm = pair(task, variant, "stack=2").variant
    alone, together = ([Learner(arm, batches(task, "cuda"), s) for s in (0, 1)] for _ in range(2))
    expected = torch.stack([train(learner) for learner in alone])
    torch.testing.assert_close(train_stack(together), expected, rtol=0.01, atol=0)


def test_tf32_is_off():
    configure()
    x, weight = torch.randn(8, 64, 32, 32, device="cuda"), torch.randn(64, 64, 3, 3, device="cuda")
    exact = torch.conv2d(x.double(), weight.double())
    assert (torch.conv2d(x, weight) - exact).norm() / exact.norm() < 1e-5


@pytest.mark.parametrize("task", ["unet", "video"])
def test_the_full_size_trains(folder, task):
    few = ["train.steps=2", "train.batch_size=2", "data.train_items=4", "data.test_items=4"]
    plan = plan_for([f"task={task}", "variant=l2norm_fused", "size=full", "device=cuda", *few])
    arm = plan.pairs[0].variant
    one = Run(arm, (0,), "cuda", folder.folder / ".seedtrial", (folder.folder,), {})
    preview, [outcome] = arm.task.check(one), arm.task.run(one)
    assert set_up(one).dataset.test.inputs.shape[-1] == 256
    assert 0 <= outcome.score <= 1 and all(preview.fired.values())


@pytest.mark.extras("diff", "plots", "mlflow")
@pytest.mark.parametrize(("task", "stack"), [("unet", 1), ("video", 2)])
def test_a_whole_trial(project, gpus, task, stack):
    settings = (f"task={task}", "variant=l2norm_fused", f"stack={stack}", "seed=range(4)", *QUICK)
    project.trial(*settings, "device=cuda", f"workers={gpus}")
    assert project.counts() == (8, 0) and len(project.finished_runs()) == 8
    assert project.verdict()["environment"]["device"].startswith("cuda")
    assert project.comparison()["diff"]["class"] in ("rounding", "edge")


@pytest.mark.simulated
@pytest.mark.parametrize(("task", "stack"), [("unet", 1), ("unet", 2), ("video", 1)])
def test_our_loop_seldom_waits_for_the_device(tmp_path, task, stack):
    from waits import in_our_loop

    assert in_our_loop(task, stack, tmp_path, steps=40) <= 4


@pytest.mark.simulated
@pytest.mark.parametrize("model", ["runner.models.unet.UNet", "net.UNet"])
def test_a_device_assert_costs_one_run(project, model):
    project.write("net.py", "from runner.models.unet import UNet")
    project.before_training(
        """
        import torch
        if learner.seed == 2 and learner.swaps.fired:
            torch.ones(2, device="cuda")[torch.tensor([5], device="cuda")]
        """
    )
    settings = ("variant=chained_interp", "seed=range(10)", f"model._target_={model}", *QUICK)
    for counts in ((19, 0), (0, 19)):
        project.trial(*settings, "device=cuda", status=3)
        [failure] = project.verdict()["failures"]
        assert (failure["seed"], project.counts()) == (2, counts)
        assert "device-side assert" in failure["error"]

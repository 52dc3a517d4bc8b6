"""Each command on a user's script that runs on a GPU."""

import re
from pathlib import Path

import pytest
import torch
from steps import SCRIPT as TIMED
from steps import SWAPS

from tests.project import EXPORTERS
from tests.runner import test_blame, test_port
from tests.runner.evaluations import CLOSE, FAR, evaluate, set_up

pytestmark = pytest.mark.gpu
EVALUATION = """
from fixed import *
model, (x, y) = nn.DataParallel(net().cuda()), torch.load("data.pt")
right = 0
with torch.no_grad():
    for batch, labels in DataLoader(TensorDataset(x, y), 50, num_workers=1, pin_memory=True):
        right += (model(batch.cuda()).argmax(1).cpu() == labels).sum().item()
print(f"accuracy: {right / len(y):.5f}")
"""
CAPTURED = """
import sys, torch
from torch import nn
model = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.ReLU(), nn.Linear(8, 2)).cuda()
x, optimizer = torch.randn(16, 8).cuda(), torch.optim.SGD(model.parameters(), 0.1)
def step():
    optimizer.zero_grad()
    model(x).square().mean().backward()
    optimizer.step()
for _ in range(int(sys.argv[1])):
    step()
if sys.argv[2:]:
    torch.cuda.make_graphed_callables(model, (x,))
else:
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step()
    graph.replay()
print("kernels", *sys.modules["fakecuda"].captured, sep="|")
print("loss:", model.eval()(x).square().mean().item())
"""
ACCURACY = ("task.metric=accuracy", "margin=0.01", "task.gpus=all")


def printed_by_the_variant(project):
    outputs = project.folder.glob(".seedtrial/results/*/*/*/output.txt")
    return next(path for path in outputs if "-baseline/" not in str(path)).read_text()


def test_evaluate_with_loader_workers_and_no_seed(project, gpus):
    old, new, labels = set_up(project, EVALUATION)
    evaluate(project, FAR, *ACCURACY)
    found = project.comparison()
    accuracies = [(logits.argmax(1) == labels).float().mean().item() for logits in (old, new)]
    assert found["gap"] == pytest.approx(accuracies[1] - accuracies[0], abs=1e-4)
    assert found["outputs"]["changed"] == (old.argmax(1) != new.argmax(1)).sum() > 0
    assert project.counts() == (2, 0)  # it was not taken for random


@pytest.mark.preload(*EXPORTERS)
@pytest.mark.parametrize("runtime", ["onnxruntime", "autocast_float16"])
def test_evaluate_another_runtime(project, gpus, runtime):
    set_up(project, EVALUATION)
    evaluate(project, f"variant={runtime}", *ACCURACY)
    assert 0 < project.comparison()["output_error"]["relative"] < 0.01


def test_the_outputs_of_a_warm_up_never_stand_for_those_of_the_replays(project):
    set_up(
        project,
        """
        from fixed import *
        model, x = net().cuda(), torch.zeros(50, 8).cuda()
        with torch.no_grad():
            model(x)
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                logits = model(x)
        graph.replay()
        print("accuracy: 0.5")
        """,
    )
    evaluate(project, FAR, *ACCURACY, "task.gpus=1", "require=not_worse", status=None)
    found = project.comparison()
    assert found["verdict"] == "inconclusive" and not found.get("output_error")
    assert "replays are not watched" in str(found["warnings"])
    project.run("blame", FAR, "--", "python", "ev.py").refused("Turn its graphs off")
    found = project.run("diff", "--json", CLOSE, "--", "python", "ev.py").json()
    assert "the replays of a CUDA graph" in found["not_covered"]
    assert "real activations" not in str(found["notes"])


def test_blame_names_the_site(project, gpus):
    script = test_blame.SCRIPT.replace(
        ".eval(), torch.randn(200, 16)", ".eval().cuda(), torch.randn(200, 16).cuda()"
    )
    script = script.replace(
        "with torch.no_grad():", "model = nn.DataParallel(model)\nwith torch.no_grad():"
    )
    ended = test_blame.blame(project, *test_blame.PORT, "task.gpus=all", script=script)
    assert "At fault: module 2.1 (torch.nn.LayerNorm -> ops.make_norm)" in ended.out


@pytest.mark.preload(*EXPORTERS)
def test_ops_and_port(project, gpus):
    old, _, _ = set_up(project, EVALUATION)
    project.write("target.yaml", "unsupported: [gelu]")
    ops = project.run("ops", "--target=target.yaml", "task.gpus=all", "--", "python", "ev.py")
    assert ops.status == 1 and "aten.gelu" in ops.out, ops.err
    test_port.port(project, "unsupported: [gelu]", *ACCURACY)
    [file] = Path("out").glob("*.onnx")
    assert "Gelu" not in {node.op_type for node in test_port.nodes(file)}
    torch.testing.assert_close(test_port.run_onnx(file, input=torch.load("data.pt")[0]), old)


@pytest.mark.simulated
@pytest.mark.parametrize("how", [["0"], ["3"], ["0", "as a callable"]])
@pytest.mark.parametrize("swap", SWAPS.values())
def test_a_captured_graph_has_the_kernels_of_the_edited_source_and_no_others(project, swap, how):
    (
        project.write("train.py", CAPTURED),
        project.write("edited.py", CAPTURED.replace("ReLU", "SiLU")),
    )
    project.trial("--swap", swap, "task.metric=loss", "seed=0", "--", "python", "train.py", *how)
    kernels = printed_by_the_variant(project).splitlines()[0]
    assert kernels == project.python("edited.py", *how).splitlines()[0] and "|silu|" in kernels
    assert "replays are not watched" in str(project.comparison()["warnings"])


def test_new_weights_are_never_made_inside_a_graph(project):
    swap = ("--swap", "torch.nn.LayerNorm=torch.nn.RMSNorm", "task.metric=loss", "seed=0")
    project.write("train.py", CAPTURED.replace("SGD(model.parameters()", "SGD([model[0].bias]"))
    ended = project.trial(*swap, "--", "python", "train.py", "0", status=None)
    ended.refused("Call it once before the capture")


@pytest.mark.simulated
@pytest.mark.parametrize("options", [(), ("--whole-run",)])
def test_diff_of_a_script_that_captures(project, options):
    project.write("train.py", CAPTURED)
    ended = project.run(
        "diff", "--swap", SWAPS["module"], *options, "--", "python", "train.py", "3"
    )
    assert "different: " in ended.out, ended.err
    assert ("replays of a CUDA graph" in ended.out) == bool(options)


@pytest.mark.simulated
@pytest.mark.parametrize("swap", SWAPS.values())
def test_a_trial_seldom_makes_the_users_loop_wait(project, swap):
    command = (*TIMED, "tiny_mlp", "ReLU", "200", "--device=cuda", "--validate")
    project.trial("--swap", swap, "task.metric=step_time", "seed=0", "--", *command)
    watched, alone = (
        int(re.search(r"waits: (\d+)", text)[1])
        for text in (printed_by_the_variant(project), project.python(*command[1:]))
    )
    assert alone == 0 and 0 < watched <= 20


def test_arguments_that_act_only_inside_the_replicas_are_a_change(project, gpus):
    project.write("conf/variant/mine.yaml", "args: SiLU")
    project.write(
        "train.py",
        """
        import sys, torch
        from torch import nn
        activation = getattr(nn, (sys.argv[1:] or ["ReLU"])[0])()
        model = nn.DataParallel(nn.Sequential(nn.Linear(8, 8), activation).cuda())
        optimizer, x = torch.optim.SGD(model.parameters(), 0.1), torch.randn(16, 8).cuda()
        for _ in range(5):
            (loss := model(x).square().mean()).backward()
            optimizer.step()
        print("loss:", loss.item())
        """,
    )
    settings = ("--config-dir", "conf", "variant=mine", "task.metric=loss", "task.gpus=all")
    project.trial(*settings, "seed=0,1", "--", "python", "train.py")
    assert "same ops" not in str(project.comparison()["warnings"])

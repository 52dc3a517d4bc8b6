"""`runner.apply`: the rewritten model as an ordinary module."""

import copy
import shutil
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import runner
from tests.project import ROOT

X = torch.linspace(-3, 3, 32).view(8, 4)
SWAP = "torch.nn.functional.gelu=torch.nn.functional.silu"


class Net(nn.Module):
    def __init__(self, activation=nn.GELU):
        super().__init__()
        torch.manual_seed(0)
        self.body, self.silu = nn.Sequential(nn.Linear(4, 4), activation()), activation is nn.SiLU

    def forward(self, x):
        return self.encode(self.body(x))

    def encode(self, x):
        return F.silu(x) if self.silu else F.gelu(x)


def test_it_computes_and_trains_as_the_edited_model_and_leaves_the_original_alone():
    original, edited = Net(), Net(nn.SiLU)
    expected, model = original(X), runner.apply(original, SWAP)
    assert isinstance(model, Net) and model.state_dict().keys() == original.state_dict().keys()
    for call in (lambda m: m.forward(X), lambda m: m.encode(X), lambda m: m.body(X)):
        assert torch.equal(call(model), call(edited))
    for one in (model, edited):
        one(X).sum().backward()
        torch.optim.SGD(one.parameters(), 0.1).step()
    assert torch.equal(model(X), edited(X)) and torch.equal(copy.deepcopy(model)(X), edited(X))
    assert torch.equal(original(X), expected) and not torch.equal(F.gelu(X), F.silu(X))
    with pytest.raises(RuntimeError):
        model.body(X.T)
    assert torch.equal(original(X), expected)


def test_it_exports_as_what_was_tested():
    model = runner.apply(Net().eval(), "gelu_sigmoid")
    program = torch.export.export(model, (X,))
    assert "gelu" not in str([node.target for node in program.graph.nodes])
    assert torch.equal(program.module()(X), model(X)) and not torch.equal(model(X), Net()(X))


@pytest.mark.slow
def test_it_reloads_in_another_process_and_exports_to_onnx(folder):
    import onnx

    folder.write("v.yaml", "rewrites: [{module: torch.nn.ReLU, with: torch.nn.GELU}]")
    model = nn.Sequential(nn.Linear(4, 4), nn.ReLU()).eval()
    model = runner.apply(runner.apply(model, folder.folder / "v.yaml"), ["gelu_sigmoid"])
    hidden = model[0](X)
    torch.save((model, X, hidden * torch.sigmoid(1.702 * hidden)), "m.pt")
    check = "import torch; m, x, y = torch.load('m.pt', weights_only=False); assert m(x).equal(y)"
    subprocess.run([sys.executable, "-c", check], check=True)
    for dynamo in (True, False):
        torch.onnx.export(model, (X,), "m.onnx", dynamo=dynamo, verbose=False)
        ops = {node.op_type for node in onnx.load("m.onnx").graph.node}
        assert "Sigmoid" in ops and not ops & {"Gelu", "Erf", "Relu"}


def test_bad_input_and_a_rewrite_that_does_nothing():
    for variant, words in (
        ("gelu_tan", "gelu_tanh"),
        ("onnxruntime", "sets"),
        ("no.yaml", "cannot be read"),
        ("torch.nn.ReLU=torch.nn.SiLU", "never fires"),
    ):
        with pytest.raises(ValueError, match=words):
            runner.apply(Net(), variant)
    with pytest.warns(UserWarning, match="did not fire"):
        runner.apply(Net(), "silu_sigmoid")(X)


@pytest.mark.slow
def test_a_script_that_saves_its_model_under_a_swap_is_warned(project):
    shutil.copy(ROOT / "tests/runner/cases/saves_its_model.py", "ev.py")
    project.trial(f"--swap={SWAP}", "task=script", "task.path=ev.py", "seed=0")
    assert any(
        "torch.save" in text and "runner.apply" in text for text in project.comparison()["warnings"]
    )

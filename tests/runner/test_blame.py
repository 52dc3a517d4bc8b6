"""`blame`, on faults that are planted."""

import shlex

import pytest

from runner.inspection.blame_search import find_culprits
from tests.runner.evaluations import F

OPS = """
import torch
import torch.nn.functional as F

def tanh(x, **_):
    return F.gelu(x, approximate="tanh")

def relu(x, **_):
    return x.relu()

def norm(x, shape, weight, bias, eps):
    centred = x - x.mean(-1, True)
    return centred / (centred.square().mean(-1, True) + eps).sqrt() * weight + bias

class Norm(torch.nn.Module):
    def __init__(self, old):
        super().__init__()
        self.weight, self.bias, self.wrong = old.weight, old.bias, old.eps > 1e-5

    def forward(self, x):
        return norm(x, None, self.weight, self.bias, 0.5 if self.wrong else 1e-5)

def make_norm(old):
    return Norm(old)
"""
SCRIPT = """
import torch
from torch import nn

class Net(nn.Sequential):
    def forward(self, x):
        return super().forward(x)

torch.manual_seed(0)
eps = [1e-5, 1e-5, 2e-5, 1e-5]
blocks = (nn.Sequential(nn.Linear(16, 16), nn.LayerNorm(16, e), nn.GELU()) for e in eps)
model, x = Net(*blocks, nn.Linear(16, 4)).eval(), torch.randn(200, 16)
with torch.no_grad():
    model(torch.zeros(64, 16))
    print("accuracy:", sum((model(b).argmax(1) == 0).sum().item() for b in x.split(10)) / 200)
"""
PORT = f"--swap={F}.gelu=ops.tanh", "--swap=torch.nn.LayerNorm=ops.make_norm"


def blame(project, *arguments, script=SCRIPT):
    project.write("ops.py", OPS), project.write("ev.py", script)
    ended = project.run("blame", "out=blamed", "threads=1", *arguments, "--", "python", "ev.py")
    assert ended.status == 0, ended.err
    return ended


def test_the_site_at_fault_is_named_and_the_written_variant_is_without_it(project):
    ended = blame(project, *PORT)
    assert "At fault: module 2.1 (torch.nn.LayerNorm -> ops.make_norm)" in ended.out
    [line] = [line for line in ended.out.splitlines() if line.startswith("  seedtrial evaluate")]
    again = project.run("evaluate", "out=out", *shlex.split(line)[2:])
    assert again.status == 0, again.err
    c = project.comparison()
    assert 0 < c["output_error"]["relative"] < 0.002
    assert [sorted(places) for places in c["fired"].values()] == [
        ["0.2", "1.2", "2.2", "3.2"],
        ["0.1", "1.1", "3.1"],
    ]
    assert len(list(project.folder.glob("blamed/variant/*_only_*.yaml"))) == 2


@pytest.mark.slow
@pytest.mark.parametrize("call", ["model(b)", "model.forward(b)"])
def test_sites_are_ranked_worst_first(folder, call):
    found = blame(folder, "--json", *PORT, script=SCRIPT.replace("model(b)", call)).json()
    effects = [site["effect"] for site in found["sites"]]
    assert len(effects) == 8 and effects == sorted(effects, reverse=True)
    assert found["sites"][0]["place"] == "2.1" and effects[0] > 50 * effects[1]
    assert "LayerNorm" in found["rewrites"][0]["rewrite"] and found["items"] == 40


@pytest.mark.slow
def test_no_one_site_and_no_site_at_all(folder):
    spread = blame(folder, "--json", f"--swap={F}.gelu=ops.relu").json()
    assert spread["finding"].startswith("No one site is at fault") and not spread["repaired"]
    exact = blame(folder, "--json", f"--swap={F}.layer_norm=ops.norm").json()
    assert exact["finding"].startswith("No site is at fault") and not exact["remove"]
    folder.run("blame", "variant=float16", "--", "python", "ev.py").refused("blame ranks rewrites")


@pytest.mark.slow
def test_two_sites_that_only_matter_together(folder):
    script = """
        import torch
        from torch import nn
        model = nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Hardtanh(0, 9), nn.Linear(4, 4)).eval()
        with torch.no_grad():
            print("loss:", model(torch.randn(32, 4)).mean().item())
        """
    folder.write("drop.py", "def first(x, *_, **__): return x")
    swaps = (f"--swap={F}.{op}=drop.first" for op in ("relu", "hardtanh"))
    found = blame(folder, "--json", *swaps, script=script).json()
    assert "only matter together" in found["finding"] and len(found["remove"]) == 1
    assert found["after"]["error"] == 0 < found["sites"][1]["effect"]


@pytest.mark.parametrize(
    ("alone", "error", "remove"),
    [
        ({"a": 1, "b": 0.001}, lambda on: ("a" in on) + 0.001, {"a"}),
        ({"a": 1, "b": 0.2, "c": 0}, lambda on: ("a" in on) + 0.2 * ("b" in on), {"a", "b"}),
        # Two that cancel are large alone, and are not at fault.
        (
            {"a": 5, "b": 5, "c": 1},
            lambda on: 5 * (("a" in on) != ("b" in on)) + ("c" in on),
            {"c"},
        ),
        ({"a": 0, "b": 0, "c": 1}, lambda on: ({"a", "b"} <= on) + ("c" in on), {"a", "c"}),
    ],
)
def test_the_search_finds_the_smallest_set(alone, error, remove):
    assert set(find_culprits(alone, lambda off: error(set(alone) - off), 0.01).remove) == remove

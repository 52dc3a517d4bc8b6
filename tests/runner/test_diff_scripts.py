"""`diff` on the user's own command: its calls, its whole run, and its revisions."""

import subprocess
import sys

import pytest

from tests.project import QUICK
from tests.runner.test_commands import git

F = "torch.nn.functional"
OPS = """
import torch
import torch.nn.functional as F

def last_axis(x, *_, **__):
    return x.softmax(-1)

def tanh_gelu(x, **_):
    return F.gelu(x, approximate="tanh")

def no_root(x, shape, weight, bias, eps):
    d = x - x.mean(-1, keepdim=True)
    return d / (d.square().mean(-1, keepdim=True) + eps) * weight + bias

def first_rows(x, **_):
    return torch.cat([F.gelu(x[:8]), x[8:]])

def same_gelu(x, **_):
    return F.gelu(x)

def bare_norm(x, *_, **__):
    torch.rand(1)
    return x / x.norm(dim=1, keepdim=True)

class Unclamped(torch.nn.Module):
    def forward(self, x):
        return x.relu()

def frozen_head(self, x, gain):
    self.norm.running_mean += 1
    hidden = self.act(self.norm(self.first(F.normalize(x))) * gain)
    hidden = F.dropout(hidden, 0.1, self.training)
    return F.linear(hidden, self.last.weight.detach(), self.last.bias)

def counts_all(logits, labels, **_):
    return F.cross_entropy(logits, labels, reduction="none").mean()
"""
INFERS = """
import torch
from torch import nn

class Net(nn.Sequential):
    def forward(self, x):
        x = super().forward(x)
        return torch.nn.functional.softmax(x, dim=-1) * torch.nn.functional.softmax(x, dim=0)

model = Net(nn.Linear(6, 6), nn.GELU(), nn.Linear(6, 6), nn.GELU(), nn.LayerNorm(6)).eval()
with torch.no_grad():
    for rows in (4, 4):
        model(torch.randn(rows, 6))
"""
TRAINS = """
import torch
import torch.nn.functional as F
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.act = nn.Linear(6, 8), nn.BatchNorm1d(8), nn.ReLU6()
        self.last = nn.Linear(8, 3)

    def forward(self, x, gain):
        hidden = self.act(self.norm(self.first(F.normalize(x))) * gain)
        return self.last(F.dropout(hidden, 0.1, self.training))

torch.set_num_threads(1)
torch.manual_seed(3)
model = Net()
optimizer = torch.optim.SGD(model.parameters(), 0.05)
for step in range(1, 41):
    x, y = torch.randn(16, 6), torch.randint(3, (16,))
    if step > 35:
        x[0], y[1] = 0, -100
    loss = F.cross_entropy(model(x, 9 if step > 30 else 1), y)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(f"val_loss: {F.cross_entropy(model.eval()(x[2:], 1), y[2:]).item()!r}")
"""


def diff(folder, script, *arguments, launcher=()):
    folder.write("ops.py", OPS), folder.write("run.py", script)
    return folder.run("diff", "--json", *arguments, "--", *launcher, "python", "run.py")


def test_every_call_is_compared_and_the_worst_place_leads(folder):
    swaps = f"{F}.gelu=ops.tanh_gelu", f"{F}.layer_norm=ops.no_root", f"{F}.softmax=ops.last_axis"
    found = diff(
        folder, INFERS, "--plot", "layers.png", *(f"--swap={swap}" for swap in swaps)
    ).json()
    places = {place["name"]: place for place in found["places"]}
    assert list(places)[:2] == ["4", "(model)"] and found["cause"].startswith("In module 4, ")
    assert "with dim=-1, where it was given 0" in places["(model)"]["cause"]
    assert [*found["equal_layers"], *(one["name"] for one in found["layers"])] == [
        *"01234",
        "(model)",
    ]
    assert (folder.folder / "layers.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
@pytest.mark.parametrize("launcher", [(), ("env",)])
@pytest.mark.parametrize(("rows", "kind"), [("(4, 4)", "identical"), ("(4, 9)", "different")])
def test_the_shapes_that_the_model_sees_decide(folder, rows, kind, launcher):
    script = INFERS.replace("(4, 4)", rows)
    found = diff(folder, script, f"--swap={F}.gelu=ops.first_rows", launcher=launcher).json()
    assert found["class"] == kind
    assert "a size above 8" in found["hazards"][0]


@pytest.mark.slow
def test_a_script_that_waits_or_trains_later(folder):
    swap = f"--swap={F}.gelu=ops.same_gelu"
    found = diff(folder, INFERS + "import time; time.sleep(600)", swap).json()
    assert "had not trained 3 s after" in found["text"] and "train mode" in found["not_covered"]
    found = diff(folder, INFERS + "model(torch.randn(4, 6)).sum().backward()", swap).json()
    assert {"train mode", "gradients"} <= set(found["covered"])


@pytest.mark.slow
def test_a_variant_that_changes_a_setting_too_needs_a_trial(folder):
    rewrite = f"rewrites: [{{function: {F}.interpolate, with: {F}.interpolate}}]"
    folder.write("conf/variant/both.yaml", f"{rewrite}\ntrain: {{lr: 0.5}}")
    found = folder.run("diff", "--json", "--config-dir", "conf", "variant=both", *QUICK).json()
    assert found["class"] == "identical"
    assert found["advice"] == "The variant also changes train.lr, which only a trial can judge."


@pytest.mark.parametrize(
    ("swap", "step", "launcher"),
    [
        (f"{F}.normalize=ops.bare_norm", 36, ()),
        pytest.param("torch.nn.ReLU6=ops.Unclamped", 31, ("env",), marks=pytest.mark.slow),
        pytest.param(f"{F}.cross_entropy=ops.counts_all", 36, (), marks=pytest.mark.slow),
    ],
)
def test_a_whole_run_finds_a_late_edge_and_is_the_baselines(folder, swap, step, launcher):
    found = diff(folder, TRAINS, "--whole-run", f"--swap={swap}", launcher=launcher).json()
    run, printed = (
        found["whole_run"],
        subprocess.check_output([sys.executable, "run.py"], text=True),
    )
    assert found["class"] == "edge" and step <= run["reached_at"] <= 40
    assert run["score"] == float(printed.split()[-1])
    assert found["advice"].startswith("Training reaches that case.")


@pytest.mark.slow
def test_a_swapped_method_is_tried_on_a_copy_of_its_module(folder):
    found = diff(folder, TRAINS, "--whole-run", "--swap=run.Net.forward=ops.frozen_head").json()
    assert found["class"] == "different" and "self.norm.running_mean" in found["cause"]
    assert "gradient of self.last.weight" in {one["quantity"] for one in found["measurements"]}
    printed = subprocess.check_output([sys.executable, "run.py"], text=True)
    assert found["whole_run"]["score"] == float(printed.split()[-1])


@pytest.mark.slow
def test_a_whole_run_that_stays_clear(folder):
    script, swap = TRAINS.replace("step > 35", "False"), f"--swap={F}.normalize=ops.bare_norm"
    assert "add --whole-run" in diff(folder, script, swap).json()["advice"]
    found = diff(folder, script, "--whole-run", swap).json()
    assert found["class"] == "edge" and found["whole_run"]["reached_at"] is None
    diff(folder, script, "--whole-run", f"--swap={F}.gelu=ops.same_gelu").refused("never fires")


@pytest.mark.slow
def test_a_whole_run_of_the_built_in_loop_scores_as_the_baseline(project):
    settings = "variant=batchnorm_divide", "seed=0", *QUICK
    found = project.run("diff", "--json", "--whole-run", *settings).json()
    project.trial(*settings)
    assert found["class"] == "rounding" and [found["whole_run"]["score"]] == project.scores_of(
        "baseline"
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("old", "new", "kind", "words"),
    [
        ("BatchNorm1d(8)", "BatchNorm1d(8, 1e-3)", "different", "first at norm"),
        ("* gain)", "* gain + 1)", "different", "first at act"),
        ("* gain)", "/ 3 * 3 * gain)", "rounding", "all 40 steps"),
        ("self.last", "self.head", "identical", "bit for bit"),
        ("manual_seed(3)", "manual_seed(4)", "different", "Step 0, weights"),
    ],
)
def test_two_revisions(folder, old, new, kind, words):
    folder.write("run.py", TRAINS)
    git("init", "-q", "-b", "main"), git("add", "."), git("commit", "-qm", "first")
    found = diff(folder, TRAINS.replace(old, new), "--against", "main").json()
    assert (found["class"], words in found["text"]) == (kind, True), found["text"]
    assert ("No trial" in found["advice"]) == (kind == "identical")


@pytest.mark.slow
@pytest.mark.parametrize("flags", [(), ("--whole-run",)])
def test_a_second_derivative_counts_where_the_code_takes_one(folder, flags):
    ops = """
        import torch
        class Once(torch.autograd.Function):
            def forward(ctx, x):
                ctx.slope = 1 - x.tanh() ** 2
                return x.tanh()
            def backward(ctx, gradient):
                return gradient * ctx.slope
        def tanh(x):
            return Once.apply(x)
        """
    script = """
import torch
from torch import nn
model, x = nn.Sequential(nn.Linear(4, 4), nn.Tanh()), torch.randn(8, 4, requires_grad=True)
[slope] = torch.autograd.grad(model(x).sum(), x, create_graph=True)
slope.square().sum().backward()
print("loss: 1.0")
"""
    folder.write("once.py", ops)
    found = diff(folder, script, "--swap=torch.tanh=once.tanh", *flags).json()
    assert found["class"] == "different" and "differentiates twice" in found["cause"]
    assert "outside every module" not in found["text"]

"""What a script does to a module that a swap replaces, it has done to the replacement."""

import json
import sys

import pytest

pytestmark = pytest.mark.slow
OPS = """
import torch
class Centred(torch.nn.Linear):
    def forward(self, x):
        return torch.nn.functional.linear(x, self.weight - self.weight.mean(), self.bias)
class Renamed(torch.nn.Module):
    def __init__(self, old):
        super().__init__()
        self.matrix = torch.nn.Parameter(old.weight.detach().T.clone())
    def forward(self, x):
        return x @ self.matrix
"""
SCRIPT = """
import json, sys, warnings, torch, ops
from torch import nn
from torch.nn.utils import parametrizations, prune
warnings.simplefilter("ignore"), torch.set_num_threads(1), torch.manual_seed(0)
x, scores = torch.randn(16, 4), {}
for name, (before, between) in CASES.items():
    layer = (ops.Centred if sys.argv[1:] else nn.Linear)(4, 4)
    model = nn.Sequential(layer, nn.Tanh())
    for code in (before, between):
        exec(code)
        optimizer = torch.optim.SGD(model.parameters(), 0.5)
        for _ in range(2):
            optimizer.zero_grad(), (model(x) - 0.5).square().mean().backward(), optimizer.step()
    scores[name] = scores["loss"] = model.eval()(x).square().mean().item()
print(json.dumps(scores))
"""
CASES = {
    "spectral_norm": ("nn.utils.spectral_norm(layer)", ""),
    "parametrized": ("parametrizations.spectral_norm(layer)", ""),
    "weight_norm": ("nn.utils.weight_norm(layer)", "nn.utils.remove_weight_norm(model[0])"),
    "pruned_first": ("prune.l1_unstructured(layer, 'weight', 0.5)", ""),
    "pruned_later": ("", "prune.l1_unstructured(layer, 'weight', 0.5)"),
    "parametrized_later": ("", "parametrizations.weight_norm(layer)"),
    "weight_set_later": ("", "layer.weight = nn.Parameter(layer.weight.detach().sign())"),
    "bias_removed": ("layer.bias = None", ""),
    "narrowed": ("layer.weight = nn.Parameter(layer.weight[:1].data); layer.bias = None", ""),
    "mask": ("layer.register_buffer('mask', torch.eye(4))", "layer.weight.data *= model[0].mask"),
}


def trial(project, cases, replacement, status=0):
    project.write("ops.py", OPS)
    project.write("train.py", SCRIPT.replace("CASES", repr(cases)))
    settings = (f"--swap=torch.nn.Linear=ops.{replacement}", "task.metric=loss", "seed=0")
    return project.trial(*settings, "--", sys.executable, "train.py", status=status)


def test_the_replacement_scores_as_in_the_source(project):
    trial(project, CASES, "Centred")
    for row, arguments in zip(project.rows(), ([], ["edited"]), strict=True):
        expected = json.loads(project.python("train.py", *arguments))
        assert {name: float(row[name]) for name in CASES} == {n: expected[n] for n in CASES}


@pytest.mark.parametrize(
    ("before", "replacement", "words"),
    [
        ("nn.utils.spectral_norm(layer)", "Renamed", "would train without that"),
        ("layer.forward = lambda x, f=layer.forward: 2 * f(x)", "Centred", "has set the forward"),
    ],
)
def test_what_cannot_be_carried_over_is_refused(project, before, replacement, words):
    trial(project, {"one": (before, "")}, replacement, status=None).refused(words)

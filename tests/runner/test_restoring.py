"""`apply=inference` where the baseline has module rewrites of its own."""

import pytest
import torch
from torch import nn

from runner.analysis.errors import InputError
from runner.rewriting.restoring import load_trained
from runner.rewriting.rewrite import Rewrite
from runner.rewriting.swaps import Swaps
from runner.tasks.builtin.training.network import load_weights
from tests.project import QUICK


def wrapped(old):
    return nn.Sequential(old)


class Transposed(nn.Module):
    def __init__(self, old):
        super().__init__()
        self.w, self.b = nn.Parameter(old.weight.data.T.clone()), nn.Parameter(old.bias.data + 0)

    def forward(self, x):
        return x @ self.w + self.b


def as_convolution(old):
    new = nn.Conv1d(old.in_features, old.out_features, 1)
    new.weight.data, new.bias.data = old.weight.data[..., None].clone(), old.bias.data.clone()
    return nn.Sequential(nn.Unflatten(1, (-1, 1)), new, nn.Flatten())


def afresh(old):
    return nn.Sequential(nn.Linear(old.in_features, old.out_features))


def doubled(old):
    new = Transposed(old)
    new.w.data *= 2
    return new


class Gated(nn.Module):
    def __init__(self, old):
        super().__init__()
        self.old, self.gate = old, nn.Parameter(torch.zeros(1))

    def forward(self, x):
        return self.old(x) * (self.gate + 1)


class OtherGated(Gated):
    pass


def scaled_in_place(old):
    old.weight.data *= 2
    return old


def prelu(old):
    return nn.PReLU()


def swap(target, name):
    return Rewrite(f"{__name__}.{name}", module=f"torch.nn.{target}")


def build():
    return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.ReLU(), nn.Linear(4, 4))


def carried_over(baseline, variant):
    """The outputs of a trained baseline, and of the variant on its weights."""
    torch.manual_seed(0)
    trained, x = Swaps(baseline).adopt(build()), torch.randn(8, 3)
    trained(x).square().sum().backward()
    for weight in trained.parameters():
        weight.data -= 0.1 * weight.grad
    model = load_trained(build(), trained.state_dict(), baseline, variant, load_weights)
    return trained.eval()(x), model.eval()(x)


@pytest.mark.parametrize(
    ("baseline", "variant"),
    [
        ([swap("Linear", "wrapped")], []),
        ([swap("BatchNorm1d", "wrapped")], []),
        ([swap("Linear", "Gated")], [swap("Linear", "OtherGated")]),
        ([swap("Linear", "afresh")], [swap("Linear", "wrapped")]),
        ([swap("Linear", "Transposed")], []),
        ([swap("Linear", "Transposed")], [swap("Linear", "as_convolution")]),
        ([swap("Linear", "as_convolution"), swap("Conv1d", "wrapped")], []),
        ([swap("Linear", "afresh")], [swap("Linear", "afresh"), swap("Linear", "Transposed")]),
        ([swap("ReLU", "prelu"), swap("Linear", "wrapped")], [swap("ReLU", "prelu")]),
    ],
)
def test_exact_rewrites_give_the_trained_outputs(baseline, variant):
    torch.testing.assert_close(*carried_over(baseline, variant))


@pytest.mark.parametrize(
    ("baseline", "variant"),
    [
        ([swap("Linear", "afresh")], []),
        ([swap("Linear", "doubled")], []),
        ([swap("BatchNorm1d", "prelu")], []),
        ([swap("ReLU", "prelu")], []),
        ([swap("Linear", "Gated")], [swap("Linear", "wrapped")]),
        ([swap("Linear", "scaled_in_place")], []),
        ([swap("ReLU", "prelu")], [swap("Linear", "wrapped"), swap("ReLU", "prelu")]),
    ],
)
def test_weights_that_cannot_be_carried_over_are_refused(baseline, variant):
    with pytest.raises(InputError, match="cannot be carried over"):
        carried_over(baseline, variant)


@pytest.mark.slow
def test_a_trial_scores_as_one_whose_baseline_renames_nothing(project):
    project.write("ops.py", "import torch\ndef wrap(old):\n    return torch.nn.Sequential(old)")
    project.write("conf/variant/wrap.yaml", "rewrites: [{module: torch.nn.Conv2d, with: ops.wrap}]")
    settings = ("--config-dir", "conf", "apply=inference", "seed=range(2)", *QUICK)
    for variant, counts in (("chained_interp", (4, 0)), ("matmul_interp", (2, 2))):
        project.trial(*settings, f"variant={variant}", "out=plain")
        project.trial(*settings, f"variant={variant}", "baseline=wrap")
        assert list(project.scores().values()) == list(project.scores("plain").values())
        assert project.counts() == counts


@pytest.mark.slow
def test_a_trial_is_refused_before_it_trains(project):
    project.write("ops.py", "import torch\ndef drop(old):\n    return torch.nn.Identity()")
    project.write(
        "conf/variant/drop.yaml", "rewrites: [{module: torch.nn.BatchNorm2d, with: ops.drop}]"
    )
    settings = ("--config-dir", "conf", "apply=inference", "variant=chained_interp", *QUICK)
    project.trial(*settings, "baseline=drop", status=None).refused("cannot be carried over")
    assert not project.result_files()

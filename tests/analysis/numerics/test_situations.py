"""Faults that one call on the first weights hides."""

import pytest
import torch
from torch import nn

import runner


class Tanh(torch.autograd.Function):
    """Right, unless it is told to have a fault."""

    workspace = None

    @staticmethod
    def forward(ctx, x, fault):
        y = Tanh.workspace = x.tanh()
        ctx.save_for_backward(y)
        ctx.fault, ctx.slope = fault, 1 - y * y
        return y

    @staticmethod
    def backward(ctx, gradient):
        [y] = [Tanh.workspace] if ctx.fault == "workspace" else ctx.saved_tensors
        slope = ctx.slope if ctx.fault == "constant" else 1 - y * y
        return gradient.mul_(slope) if ctx.fault == "in place" else gradient * slope, None


class Adapter(nn.Module):
    def __init__(self, change):
        super().__init__()
        self.change = change
        self.down = nn.Parameter(torch.linspace(-1, 1, 16).view(8, 2))
        self.up = nn.Parameter(torch.zeros(2, 8))

    def forward(self, x):
        return x + x @ self.change(self.down) @ self.up


class Forgetful(nn.BatchNorm1d):
    def forward(self, x):
        if self.training:
            self.running_mean = torch.zeros_like(self.running_mean)
        return super().forward(x)


def rows():
    return (torch.randn(6, 8, generator=torch.Generator().manual_seed(0)),)


@pytest.mark.parametrize(
    ("fault", "kind", "words"),
    [
        (None, "rounding", "same function"),
        ("workspace", "edge", "from call to call"),
        ("in place", "different", "writes to the gradient"),
        ("constant", "rounding", "differentiate it twice"),
    ],
)
def test_a_backward_pass_of_ones_own(fault, kind, words):
    found = runner.diff(torch.tanh, lambda x: Tanh.apply(x, fault), rows)
    assert found.kind.value == kind and words in " ".join(str(found).split())
    assert ("second derivative" in str(found.hazards)) == (fault == "constant")


def test_a_weight_of_zero_hides_no_fault_and_stays_zero():
    reference, candidate = Adapter(torch.clone), Adapter(torch.detach)
    found = runner.diff(reference, candidate, rows)
    assert found.kind.value == "different" and "no gradient of down" in found.cause
    assert not reference.up.any() and not candidate.up.any()
    assert runner.diff(reference, Adapter(torch.positive), rows).kind.value == "identical"


def test_running_statistics_that_forget():
    found = runner.diff(nn.BatchNorm1d(8), Forgetful(8), rows)
    assert found.kind.value == "different" and "running_mean" in found.cause


@pytest.mark.parametrize(
    ("fast_path", "kind", "words"),
    [
        (torch.relu, "identical", "equal"),
        (nn.functional.leaky_relu, "different", "Without gradients"),
        (torch.relu_, "different", "only the candidate writes to input 0"),
    ],
)
def test_a_path_that_is_taken_only_without_gradients(fast_path, kind, words):
    def candidate(x):
        return torch.relu(x) if torch.is_grad_enabled() else fast_path(x)

    found = runner.diff(torch.relu, candidate, rows)
    assert found.kind.value == kind and words in found.cause


class Caching(nn.Linear):
    kept = None

    def forward(self, x):
        if torch.is_grad_enabled():
            return super().forward(x)
        self.kept = self.keep(self.weight) if self.kept is None else self.kept
        return nn.functional.linear(x, self.kept, self.bias)

    def train(self, mode=True):
        self.kept = None if self.forgets else self.kept
        return super().train(mode)


@pytest.mark.parametrize(
    ("keep", "forgets", "kind"),
    [
        (torch.clone, False, "different"),
        (torch.clone, True, "identical"),
        (torch.detach, False, "identical"),  # it shares the weight's memory, and so follows it
    ],
)
def test_a_copy_of_a_weight_that_goes_stale(keep, forgets, kind):
    reference, candidate = nn.Linear(8, 8), Caching(8, 8)
    candidate.keep, candidate.forgets = keep, forgets
    candidate.load_state_dict(reference.state_dict())
    before = reference.weight.detach().clone()
    found = runner.diff(reference, candidate, rows)
    assert found.kind.value == kind
    assert ("weights are updated" in found.cause) == (kind == "different")
    assert torch.equal(reference.weight, before) and torch.equal(candidate.weight, before)
    assert runner.diff(reference, candidate, rows, modes=["eval"]).kind.value == "identical"


def test_an_output_that_is_its_input():
    found = runner.diff(torch.clone, lambda x: x[...], rows)
    assert "shares its memory" in str(found.hazards) and "in-place" in found.advice
    assert not runner.diff(lambda x: x, lambda x: x[...], rows).hazards


def test_a_wrong_factor_is_different_even_where_noise_leaves_the_ops_domain():
    loss = torch.nn.functional.binary_cross_entropy
    given = torch.linspace(0.001, 0.999, 64), torch.linspace(0, 1, 64).round()
    assert runner.diff(loss, lambda p, y: 1.01 * loss(p, y), given).kind == "different"

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from runner.analysis.errors import InputError
from runner.rewriting.rewrite_settings import parse_rewrite
from runner.rewriting.swaps import Swaps

HERE = "tests.runner.test_swapping"


def square(x):
    return x * x


def seven(x, *args, **kwargs):
    return torch.tensor(7.0)


def needs_two(x, y):
    return x


def fresh_linear(old):
    return nn.Linear(old.in_features, old.out_features)


def doubled_linear(old):
    new = fresh_linear(old)
    new.weight.data = 2 * old.weight.data
    return new


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def run(model, x, replacement, **rewrite):
    name = replacement if "." in replacement else f"{HERE}.{replacement}"
    swaps = Swaps([parse_rewrite(rewrite | {"with": name})])
    model = swaps.adopt(model)
    with swaps:
        output = model(x)
    [fired] = swaps.fired.values()
    return output, fired, swaps.missed


@pytest.mark.parametrize(
    ("target", "spelling"),
    [
        ("torch.norm", lambda x: x.norm()),
        ("torch.Tensor.norm", torch.norm),
        ("torch.nn.functional.relu", torch.relu),
        ("torch.relu", nn.ReLU()),
        ("torch.softmax", nn.Softmax(0)),
        ("torch.div", lambda x: x / 2),
        ("torch.matmul", lambda x: x @ x),
    ],
)
def test_spellings(target, spelling):
    output, fired, _ = run(Calls(spelling), torch.ones(3), "seven", function=target)
    assert (output, sum(fired.values())) == (7, 1)


@pytest.mark.parametrize("training", [True, False])
def test_all_four_linear_maps_of_a_transformer_layer(training):
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).train(training)
    by_hand = "runner.models.rewrites.linear.by_hand"
    with torch.no_grad():
        _, fired, _ = run(
            layer, torch.ones(2, 3, 8), by_hand, function="torch.nn.functional.linear"
        )
    assert fired == {"self_attn": 2, "linear1": 1, "linear2": 1}


def test_where():
    model = nn.Sequential(nn.Sequential(nn.Tanh()), nn.Tanh())
    output, fired, _ = run(model, torch.tensor(2.0), "square", function="torch.tanh", where="0.*")
    assert (output, fired) == (torch.tensor(4.0).tanh(), {"0.0": 1})


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_checkpointed_block_has_the_rewrites_gradient(reentrant):
    model = nn.Sequential(Calls(lambda x: checkpoint(F.gelu, x, use_reentrant=reentrant)))
    x = torch.tensor([3.0], requires_grad=True)
    output, _, _ = run(model, x, "square", function="torch.nn.functional.gelu", where="0")
    output.backward()
    assert x.grad == 6


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_what_cannot_be_reached_is_reported():
    scripted = nn.Sequential(torch.jit.script(nn.Tanh()), nn.Tanh())
    assert "TorchScript" in run(scripted, torch.ones(1), "square", function="torch.tanh")[2][0]
    fused = Calls(lambda x: F.scaled_dot_product_attention(x, x, x))
    missed = run(fused, torch.ones(1, 2, 2), "seven", function="torch.softmax")[2]
    assert "scaled_dot_product_attention" in missed[0]


def test_a_module_swap_keeps_weights_mode_and_the_random_stream():
    model, x = nn.Sequential(nn.Linear(2, 2)).double().eval(), torch.ones(2).double()
    old, expected, state = model[0], model(x), torch.get_rng_state()
    output, fired, _ = run(model, x, "fresh_linear", module="torch.nn.Linear")
    assert model[0] is not old and model[0].weight is old.weight and not model[0].training
    assert torch.equal(output, expected) and torch.equal(torch.get_rng_state(), state)
    assert fired == {"0": 1}


def test_weights_that_a_rewrite_derives_stay_and_a_copy_is_not_swapped_twice():
    model = nn.Sequential(nn.Linear(2, 2))
    weight = model[0].weight.detach().clone()
    run(model, torch.ones(2), "doubled_linear", module="torch.nn.Linear")
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        _, fired, _ = run(twin, torch.ones(2), "doubled_linear", module="torch.nn.Linear")
        assert torch.equal(twin[0].weight, 2 * weight) and fired == {"0": 1}


@pytest.mark.parametrize(
    ("replacement", "rewrite", "words"),
    [
        ("needs_two", {"function": "torch.tanh"}, "wrong signature"),
        ("squar", {"function": "torch.tanh"}, "Did you mean square"),
        ("nowhere.f", {"function": "torch.tanh"}, "no module nowhere"),
        ("square", {"function": "torch.nn.Tanh"}, "name it with module:"),
        ("torch.optim.SGD", {"replace": "torch.optim.Adam"}, "no torch module"),
        ("torch.nn.PReLU", {"function": "torch.tanh"}, "has weights"),
        ("seven", {"module": "torch.nn.Tanh"}, "must return a torch module"),
    ],
)
def test_mistakes(replacement, rewrite, words):
    with pytest.raises(InputError, match=words):
        run(nn.Sequential(nn.Tanh()), torch.ones(1), replacement, **rewrite)


def arguments(*args, **kwargs):
    return torch.tensor([len(args), len(kwargs)])


def test_a_replacement_gets_the_arguments_that_the_caller_passed():
    model = Calls(lambda x: F.softmax(x, -1))
    assert run(model, torch.ones(2), "arguments", function="torch.softmax")[0].tolist() == [2, 0]


def test_a_replacement_may_still_count_on_the_defaults_that_torch_fills_in():
    model = Calls(lambda x: F.leaky_relu(x))
    for name in ("needs_the_slope", "looks_up_the_slope"):
        assert run(model, torch.ones(1), name, function="torch.nn.functional.leaky_relu")[0] == 0.01


def needs_the_slope(x, negative_slope, inplace):
    return x * negative_slope


def looks_up_the_slope(x, **options):
    return x * options["negative_slope"]


@pytest.mark.parametrize("spelling", [torch.relu_, torch.Tensor.relu_, nn.ReLU(inplace=True)])
def test_an_in_place_spelling_writes_the_rewrites_result(spelling):
    def discards_the_result(x):
        spelling(kept := x + 0)
        return kept

    x = torch.tensor([-3.0], requires_grad=True)
    output, _, _ = run(Calls(discards_the_result), x, "square", function="torch.relu")
    output.backward()
    assert (output, x.grad) == (9, -6)


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        (nn.ReLU(True), "torch.nn.LeakyReLU", nn.LeakyReLU(inplace=True)),
        (nn.ReLU(True), "torch.nn.GELU", nn.GELU()),
        (nn.MaxPool2d(3, 2), "torch.nn.AvgPool2d", nn.AvgPool2d(3, 2)),
        (nn.LayerNorm(4, eps=0.1), "torch.nn.RMSNorm", nn.RMSNorm(4, eps=0.1)),
        (nn.BatchNorm1d(4), "torch.nn.LayerNorm", nn.LayerNorm(4)),
        (nn.ReLU(), "torch.nn.functional.silu", nn.SiLU()),
        (nn.ReLU(), "torch.tanh", nn.Tanh()),
        (nn.ReLU(), "square", Calls(square)),
    ],
)
def test_a_class_or_function_that_exists_already_stands_for_a_module(old, new, expected):
    x = torch.linspace(-1, 1, 48).view(3, 4, 4)
    name = f"torch.nn.{type(old).__name__}"
    assert torch.equal(run(nn.Sequential(old), x.clone(), new, replace=name)[0], expected(x))


@pytest.mark.parametrize("target", ["torch.tanh", "torch.nn.Tanh"])
@pytest.mark.parametrize("when", ["grad", "no_grad"])
def test_when(target, when):
    for gradients in (True, False):
        with torch.set_grad_enabled(gradients):
            model = nn.Sequential(nn.Tanh())
            output, _, _ = run(model, torch.ones(()), "torch.neg", replace=target, when=when)
        assert (output == -1) == (gradients == (when == "grad"))


def test_an_inherited_method_is_swapped_only_for_the_class_that_was_named():
    model = nn.Sequential(Calls(torch.neg), Subclass(torch.neg))
    _, fired, _ = run(model, torch.ones(1), "seven", function=f"{HERE}.Subclass.forward")
    assert fired == {"1": 1}


class Subclass(Calls):
    pass


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_function_that_has_been_swapped_can_still_be_scripted():
    run(Calls(square), torch.ones(1), "seven", function=f"{HERE}.square")
    assert torch.jit.script(square)(torch.tensor(3.0)) == 9


class Doubling(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return 2 * x


class Halving(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x / 2


def test_one_autograd_function_is_swapped_and_no_other():
    model = nn.Sequential(Calls(Doubling.apply), Calls(Halving.apply))
    output, fired, _ = run(model, torch.tensor(3.0), "square", function=f"{HERE}.Doubling.apply")
    assert (output, fired) == (4.5, {"0": 1})

import copy
import json
import random
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import runner
from tests.analysis.numerics.rewrites import IMAGES, REWRITES, ROWS
from tests.project import SHARED

PAIRS = Path(__file__).parent / "pairs"
EXPECTED = json.loads((PAIRS / "expected.json").read_text())
PUBLIC = SHARED.parent / "pairs"
if PUBLIC.is_dir():
    EXPECTED = json.loads((PUBLIC / "expected.json").read_text()) | EXPECTED
CAUSES = {
    "chunked_ce_ignore": "ignored labels (-1)",
    "deconv_bn_fold_axis": "Scale along axis 1 instead",
    "embedding_padding_idx": "padding_idx",
    "gqa_tile": "it tiles the 2 shared ones",
    "grid_sample_gather": "upper border",
    "head_batch_one": "a size above 1 along axis 0",
    "ifftshift_odd": "odd sizes",
    "rope_half_split": "it pairs the two halves",
    "sliding_window_dropped": "only from index 64 on along axis 2 (the positions)",
    "batchnorm_biased_running_var": "buffer running_var",
    "batchnorm_detached_mean": "gradient is cut off",
    "bilinear_chain": (
        "blur of the reference's: away from the border, by [0.25, 0, 0.25, 0, 0.25, 0, 0.25]"
    ),
    "clips_batchnorm": "In train mode only, batch statistics are shared",
    "clips_two_dropouts": "drawn in another order",
    "clips_wrong_reshape": "permuted across samples",
    "focus_vs_pixel_unshuffle": "channels (axis 1) permuted",
    "gelu_tanh": "approximate is left out in the reference and 'tanh'",
    "groupnorm_unbiased_var": "constant factor",
    "layernorm_decomposed_fp16": "overflow",
    "layernorm_one_pass_var": "cancellation",
    "max_vs_amax": "at ties",
    "normalize_without_eps": "zero vector",
    "sdpa_masked_row": "mask",
    "softmax_no_max": "overflow",
}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def pair_file(name):
    folder = PAIRS if (PAIRS / f"{name}.py").exists() else PUBLIC
    names = runpy.run_path(str(folder / f"{name}.py"))
    return runner.diff(names["reference"], names["candidate"], names["inputs"])


@pytest.mark.parametrize("name", EXPECTED)
def test_pair_files(name):
    found = pair_file(name)
    assert found.kind in EXPECTED[name]["accepted"]
    assert CAUSES.get(name, "") in found.cause
    assert (found.trigger is not None) == (found.kind == "edge")
    assert json.loads(json.dumps(found.to_dict(), allow_nan=False))["class"] == found.kind


@pytest.mark.parametrize("name", REWRITES)
def test_rewrites(name):
    accepted, *arguments = REWRITES[name]
    found = runner.diff(*arguments)
    assert found.kind in accepted.split(), found.cause


def padded(mode):
    return lambda x: F.avg_pool2d(F.pad(x, (1, 1, 1, 1), mode), 3, 1)


class WrongBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.sin()

    @staticmethod
    def backward(ctx, grad):
        return grad


@pytest.mark.parametrize(
    ("reference", "candidate", "words"),
    [
        (torch.sin, lambda x: x.sin().flip(0), "the samples permuted"),
        (torch.sin, lambda x: x.sin() + 0.25, "constant offset, 0.25"),
        (padded("constant"), padded("reflect"), "except at the border"),
        (torch.sin, lambda x: x.sin().roll(1, 3), "axis 3 permuted: rolled by 1"),
        (torch.sin, lambda x: F.pad(x.sin(), (1, -1)), "shifted by 1 along axis 3"),
        (torch.sin, lambda x: x.sin() / 12**0.5, "which is sqrt(1/12)"),
        (torch.sin, lambda x: x.sin() + torch.arange(4).view(4, 1, 1), "each index of axis 1"),
        (
            torch.sin,
            lambda x: x.sin() * (torch.arange(12) < 7),
            "only from index 7 on along axis 3",
        ),
        (lambda x: x.clamp(max=1), lambda x: x + 0, "only where input 0 is 1"),
        (
            lambda x: x - x.mean((2, 3), True),
            lambda x: x - x.mean((0, 2, 3), True),
            "other samples",
        ),
        (lambda x: F.dropout(x, 0.5), lambda x: F.dropout(x, 0.1), "differs in mean or spread"),
        (torch.sin, WrongBackward.apply, "candidate's backward pass does not match"),
        (torch.sin, lambda x: x.sin().detach(), "candidate has no gradient"),
        (torch.sin, lambda x: x.sin()[0], "shape (4, 12, 12)"),
        (torch.sin, lambda x: x.sin().double(), "dtype float64"),
        (torch.sin, lambda x: (x.sin(), x), "returns output"),
        (torch.sin, lambda x: 1 / 0, "candidate raises ZeroDivisionError"),
        (torch.exp, lambda x: x.exp().mul_(1), "backward pass raises"),
        (lambda x: {"a": [x, x.argmax()]}, lambda x: {"a": [x, x.argmin()]}, "output['a'][1]"),
    ],
)
def test_causes(reference, candidate, words):
    found = runner.diff(reference, candidate, IMAGES)
    assert (found.kind, words in found.cause) == ("different", True), found.cause


@pytest.mark.parametrize(
    "side", [lambda x: None, lambda x: x[:0], lambda x: 1 / 0, lambda x: x.detach() * np.nan]
)
def test_it_never_passes_because_nothing_was_compared(side):
    with pytest.raises(ValueError, match="Nothing could be compared"):
        runner.diff(side, side, ROWS)


def test_what_could_not_be_compared_is_said():
    found = runner.diff(*REWRITES["float32_weights"][1:])
    assert any("cannot run in float64" in note for note in found.notes)


def test_a_half_precision_hazard_stands_beside_the_class():
    found = pair_file("unit_norm")
    assert found.kind == "rounding"
    assert "float16" in found.hazards[0] and "overflow" in found.hazards[0]


def test_errors_and_the_nearer_side():
    x = torch.tensor([1.0, 1.5])
    found = runner.diff(lambda x: x + 0, lambda x: x * (1 + 2**-23), (x,))
    [error] = [m for m in found.measurements if (m.quantity, m.dtype) == ("output", "float32")]
    assert (error.absolute, error.ulps, found.nearer) == (2**-22, 2, "reference")


def test_the_callers_state_is_left_alone():
    def states():
        return torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()

    model = nn.Sequential(nn.Linear(32, 4), nn.BatchNorm1d(4), nn.Dropout())
    model[2].eval()
    [x], weights, before = ROWS(), copy.deepcopy(model.state_dict()), states()
    given = x.clone()
    runner.diff(model, lambda x: model(x.relu_()), (x,))
    assert states() == before and torch.equal(x, given)
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)
    assert [module.training for module in model] == [True, True, False]
    assert all(weight.grad is None for weight in model.parameters())


def test_the_assertion_form():
    assert runner.assert_same(F.silu, lambda x: x * x.sigmoid(), ROWS).kind == "rounding"
    with pytest.raises(AssertionError, match="edge: "), torch.no_grad():
        runner.assert_same(F.relu, lambda x: x.clamp(min=0), ROWS)


class ForgetsTheMean(nn.BatchNorm1d):
    def forward(self, x):
        return super().forward(x if self.training else x + self.running_mean)


def test_a_fault_that_fresh_running_statistics_hide():
    found = runner.diff(nn.BatchNorm1d(32), ForgetsTheMean(32), ROWS)
    assert found.kind == "different" and "after a training call" in found.cause


def test_an_edges_example_is_small_and_is_what_the_cause_quotes():
    found = runner.diff(F.softplus, lambda x: (1 + x.exp()).log(), ROWS)
    assert found.trigger.inputs[0].endswith("(1, 1)")
    assert (
        f"{found.trigger.reference} in the reference and {found.trigger.candidate}" in found.cause
    )

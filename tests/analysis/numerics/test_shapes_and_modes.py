"""Faults that only another shape, layout, label or mode shows, and candidates outside torch."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import runner
from tests.analysis.numerics.rewrites import IMAGES, ROWS, normal

pytestmark = pytest.mark.usefixtures("seeded")


@pytest.fixture
def seeded():
    torch.manual_seed(0)


def in_blocks(x):
    return sum(x[:, n : n + 8].sum(1) for n in range(0, x.shape[1] - 7, 8))


def causal(q, k, v, diagonal):
    seen = torch.ones(q.shape[-2], k.shape[-2], dtype=torch.bool).tril(diagonal)
    return F.scaled_dot_product_attention(q, k, v, seen)


class ReadsMemory(torch.autograd.Function):
    """Its backward pass takes the gradient to be contiguous."""

    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad.as_strided(grad.shape, (grad.shape[1], 1))


SHAPE_FAULTS = {
    "along axis 1": (lambda x: x.sum(1), in_blocks, ROWS),
    "a size of 1 along axis 0": (lambda x: x.mean(1), lambda x: x.mean(1, True).squeeze(), ROWS),
    "a size above 256": (lambda x: x.sum(1), lambda x: x[:, :256].sum(1), ROWS),
    "odd sizes": (
        lambda x: F.max_pool2d(x, 2, ceil_mode=True), lambda x: F.max_pool2d(x, 2), IMAGES,
    ),
    "along axis 2 of input": (
        lambda q, k, v: causal(q, k, v, k.shape[-2] - q.shape[-2]),
        lambda q, k, v: causal(q, k, v, 0),
        normal(*[(1, 2, 6, 4)] * 3),
    ),
    "transposed inputs": (
        lambda x: x + 0, lambda x: x.as_strided(x.shape, (x.shape[1], 1)) + 0, ROWS,
    ),
    "a gradient of the output that is transposed": (lambda x: 2 * x, ReadsMemory.apply, ROWS),
}  # fmt: skip


@pytest.mark.parametrize("words", SHAPE_FAULTS)
def test_a_silent_difference_at_another_shape_is_an_edge(words):
    found = runner.diff(*SHAPE_FAULTS[words])
    assert (found.kind, words in found.cause) == ("edge", True), found.cause
    fixed = runner.diff(*SHAPE_FAULTS[words], fixed_shapes=True)
    assert fixed.within("rounding") and "Not covered: other shapes" in str(fixed)


def test_a_side_that_raises_at_another_shape_is_only_noted():
    found = runner.diff(lambda x: x.flatten(1), lambda x: x.view(len(x), 576), IMAGES)
    assert found.kind == "identical" and "Only the candidate raises" in found.notes[0]
    assert "other shapes (sizes from 1 to" in str(found)


def test_ignored_labels_are_tried_where_a_side_knows_them():
    def inputs():
        return torch.randn(8, 128), torch.randint(128, (8,))

    found = runner.diff(
        F.cross_entropy, lambda x, y: -x.log_softmax(1)[range(len(y)), y].mean(), inputs
    )
    assert "ignored labels (-100)" in found.cause


def test_an_example_of_ties_still_has_one():
    found = runner.diff(lambda x: x.max(-1).values, lambda x: x.amax(-1), ROWS)
    first, second = found.trigger.inputs[0].partition("[")[2].partition("]")[0].split(", ")
    assert first == second


def test_a_large_input_is_compared_at_its_real_size_too():
    def wrong_at_the_end(x):
        return x * (torch.arange(len(x)) < 2000)[:, None]

    found = runner.diff(lambda x: x + 0, wrong_at_the_end, normal((2048, 256)))
    assert found.kind == "different" and "only from index 2000 on" in found.cause


@pytest.mark.parametrize(
    ("candidate", "words"),
    [
        (lambda x, m: x.masked_fill(~m, -9).softmax(-1), "input 1, a mask, inverted"),
        (lambda x, m: x.softmax(-1), "input 1, a mask, ignored"),
        (lambda x, m: (x / 8**0.5).masked_fill(m, -9).softmax(-1), "input 0 times 1/sqrt(8)"),
    ],
)
def test_a_slip_is_named(candidate, words):
    inputs = torch.randn(6, 8), torch.rand(6, 8) > 0.5
    assert (
        words in runner.diff(lambda x, m: x.masked_fill(m, -9).softmax(-1), candidate, inputs).cause
    )


def folded():
    model = nn.Sequential(nn.Conv2d(4, 3, 3), nn.BatchNorm2d(3)).eval()
    return model, nn.utils.fuse_conv_bn_eval(*model), IMAGES


def test_modules_in_eval_mode_are_classed_by_it():
    found = runner.diff(*folded())
    assert found.kind == "rounding" and "In train mode it would be different" in found.notes[0]
    assert runner.diff(*folded(), modes=["train"]).kind == "different"
    with pytest.raises(AssertionError, match="In train mode only"):
        runner.assert_same(*folded())


class TwoFaults(nn.Module):
    def forward(self, x):
        return 2 * x.relu() if self.training else x.clamp(min=0)


def test_one_mode_does_not_hide_the_other():
    cause = runner.diff(nn.ReLU(), TwoFaults(), ROWS).cause
    assert "In train mode, the candidate's output is the reference's times" in cause
    assert "In eval mode, they agree on ordinary input, but at zeros" in cause


@pytest.mark.parametrize(
    ("candidate", "kind"),
    [
        (np.tanh, "rounding"),
        (lambda x: np.tanh(x.astype(np.float64)), "rounding"),
        (lambda x: torch.from_numpy(np.tanh(x.detach().numpy())), "rounding"),
        (lambda x: np.clip(x, -1, 1), "different"),
    ],
)
def test_a_numpy_candidate_is_compared_without_gradients(candidate, kind):
    found = runner.diff(torch.tanh, candidate, ROWS)
    assert found.kind == kind and "gradients" in found.not_covered[0], found.cause


@pytest.mark.slow
def test_an_onnx_runtime_session_is_a_candidate(tmp_path):
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    model, inputs = folded()[0], IMAGES()
    torch.onnx.export(model, inputs, tmp_path / "model.onnx", dynamo=False)
    session = onnxruntime.InferenceSession(
        tmp_path / "model.onnx", providers=["CPUExecutionProvider"]
    )
    assert runner.diff(model, session, inputs).kind == "rounding"
    model[1].running_mean += 0.01
    assert "offset" in runner.diff(model, session, inputs).cause


def test_both_passes_are_timed():
    [timing] = runner.diff(torch.sin, lambda x: x.sin(), ROWS).to_dict()["timings"]
    assert min(*timing["forward"], *timing["backward"]) > 0

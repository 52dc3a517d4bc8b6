"""Each rewrite against its formula in NumPy's float64, and that formula's finite differences."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from runner.models.layers import L2Norm, UnitNorm
from runner.models.rewrites import l2norm
from runner.models.video import ClipLoop
from runner.rewriting.swaps import Swaps
from tests.arms import pair

RNG = np.random.default_rng(0)


def resize(x, factor):
    """Bilinear, with pixel centres aligned."""
    for axis in (2, 3):
        old = np.arange(x.shape[axis])
        new = (np.arange(len(old) * factor) + 0.5) / factor - 0.5
        x = np.apply_along_axis(lambda row, new=new, old=old: np.interp(new, old, row), axis, x)
    return x


def chain(x):
    return resize(resize(resize(x, 2), 2), 2)


def unit(x):
    return x / np.linalg.norm(x, axis=1, keepdims=True)


def batch_norm(x, weight, bias):
    standard = (x - x.mean((0, 2, 3), keepdims=True)) / np.sqrt(
        x.var((0, 2, 3), keepdims=True) + 1e-5
    )
    return standard * weight[:, None, None] + bias[:, None, None]


def clips(x, weight, bias):
    return np.stack([part.reshape(len(x), -1) @ weight.T + bias for part in np.split(x, 4, 2)], 1)


def misordered(x, weight, bias):
    return clips(x, weight, bias).transpose(1, 0, 2).reshape(len(x), 4, -1)


def upsample():
    return nn.Upsample(scale_factor=8, mode="bilinear")


def loop():
    return ClipLoop(nn.Sequential(nn.Flatten(), nn.Linear(8, 5)), 4)


IMAGES, VIDEOS = (3, 4, 3, 5), (3, 1, 8, 2, 2)
CASES = {
    "explicit_norm": (UnitNorm, IMAGES, unit),
    "chained_interp": (upsample, IMAGES, chain),
    "compiler_port": (
        lambda: nn.Sequential(UnitNorm(), upsample()),
        IMAGES,
        lambda x: chain(unit(x)),
    ),
    "matmul_interp": (upsample, IMAGES, lambda x: resize(x, 8)),
    "manual_linear": (lambda: nn.Linear(5, 2), IMAGES, lambda x, w, b: x @ w.T + b),
    "l2norm_fused": (
        lambda: L2Norm(4, 1.0),
        IMAGES,
        lambda x, w: w[:, None, None] * x / (np.linalg.norm(x, axis=1, keepdims=True) + 1e-10),
    ),
    "batchnorm_divide": (lambda: nn.BatchNorm2d(4), IMAGES, batch_norm),
    "batchnorm_reciprocal": (lambda: nn.BatchNorm2d(4), IMAGES, batch_norm),
    "batchnorm_invstd_as_var": (lambda: nn.BatchNorm2d(4), IMAGES, batch_norm),
    "clip_batched": (loop, VIDEOS, clips),
    "clip_misordered": (loop, VIDEOS, misordered),
}


def swapped(variant, module):
    swaps = Swaps(pair("unet", variant).variant.variant.rewrites)
    module = swaps.adopt(module.double())

    def call(x):
        with swaps:
            output = module(x)
        assert all(swaps.fired.values())
        return output

    return module, call


@pytest.mark.parametrize("variant", CASES)
def test_forward_and_backward(variant):
    build, shape, formula = CASES[variant]
    module, call = swapped(variant, build())
    x = torch.tensor(RNG.normal(size=shape), requires_grad=True)
    for weight in module.parameters():
        weight.data = torch.tensor(RNG.normal(size=weight.shape))
    sources = [x, *module.parameters()]
    values = [source.detach().numpy() for source in sources]
    output = call(x)
    np.testing.assert_allclose(output.detach(), formula(*values), atol=1e-12)

    cotangent = RNG.normal(size=output.shape)
    for number, gradient in enumerate(
        torch.autograd.grad(output, sources, torch.tensor(cotangent))
    ):
        step = 1e-6 * RNG.normal(size=gradient.shape)
        up, down = (
            formula(*values[:number], values[number] + s, *values[number + 1 :])
            for s in (step, -step)
        )
        assert (gradient.numpy() * step).sum() == pytest.approx(
            ((up - down) * cotangent).sum() / 2, rel=1e-6
        )


@pytest.mark.parametrize("variant", [name for name in CASES if name.startswith("batchnorm")])
def test_running_statistics_and_evaluation(variant):
    module, call = swapped(variant, nn.BatchNorm2d(4))
    x = RNG.normal(1, 3, IMAGES)
    call(torch.tensor(x))
    kept = x.var((0, 2, 3), ddof=1)
    if variant.endswith("invstd_as_var"):
        kept = 1 / np.sqrt(x.var((0, 2, 3)) + 1e-5)
    mean, var = 0.1 * x.mean((0, 2, 3)), 0.9 + 0.1 * kept
    np.testing.assert_allclose(module.running_mean, mean)
    np.testing.assert_allclose(module.running_var, var)
    module.eval()
    expected = (x - mean[:, None, None]) / np.sqrt(var + 1e-5)[:, None, None]
    np.testing.assert_allclose(call(torch.tensor(x)).detach(), expected)


@pytest.mark.parametrize(
    "options",
    [
        {"size": (7, 11)},
        {"scale_factor": 1.7},
        {"size": 9, "align_corners": True},
        {"scale_factor": 0.6},
    ],
)
def test_matmul_is_exact_for_any_bilinear_resize(options):
    x = torch.tensor(RNG.normal(size=(2, 2, 5, 6)))
    _, call = swapped("matmul_interp", nn.Upsample(mode="bilinear", **options))
    torch.testing.assert_close(
        call(x), F.interpolate(x, mode="bilinear", **options), atol=1e-12, rtol=0
    )


def test_the_fused_op_is_registered_soundly():
    arguments = torch.randn(2, 4, 3, requires_grad=True), torch.randn(4, requires_grad=True), 1e-10
    assert set(torch.library.opcheck(l2norm.l2norm, arguments).values()) == {"SUCCESS"}

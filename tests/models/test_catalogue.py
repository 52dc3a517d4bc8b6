"""Every replacement of the catalogue does what its file says."""

import itertools
import re

import pytest
import torch
from torch import nn

import runner
from runner.analysis.numerics.target import is_named
from runner.rewriting.catalogue import catalogue
from runner.runtimes.exporting import lower
from tests.models.catalogue_cases import CASES, cases_of
from tests.project import ROOT

ONLY_RESHAPE = {
    "view",
    "permute",
    "expand",
    "unsqueeze",
    "squeeze",
    "clone",
    "alias",
    "slice",
    "select",
    "_to_copy",
}
# As far as an inexact one may be from the original, on unit normal inputs.
ERRORS = {
    "erf_polynomial": 1e-6,
    "erf_tanh": 4e-4,
    "gelu_tanh": 5e-4,
    "gelu_sigmoid": 0.021,
    "resize_doublings": 1,
}


def test_every_entry_has_cases_and_no_known_bug_or_control_is_offered():
    assert CASES.keys() == catalogue().keys()
    offered = {r.replacement for entry in catalogue().values() for r in entry.rewrites}
    assert not [name for name in offered if "invstd" in name or "misordered" in name]
    manual = (ROOT / "docs/catalogue.md").read_text()
    for name, entry in catalogue().items():
        assert re.search(rf"^\| {entry.kind} \|.*`{name}`", manual, re.M)


@pytest.mark.filterwarnings("error:The rewrite")
@pytest.mark.parametrize("name", CASES)
def test_it_fires_and_gives_the_same_values(name):
    for module, inputs in cases_of(name):
        with torch.inference_mode():
            expected, found = module(*inputs), runner.apply(module, name)(*inputs)
        torch.testing.assert_close(found, expected, rtol=1e-5, atol=ERRORS.get(name, 1e-5))


@pytest.mark.filterwarnings("ignore:The rewrite")
@pytest.mark.parametrize("name", ["resize_index", "resize_matmul"])
def test_a_resize_is_right_at_fractional_scales(name):
    scales, modes = (0.95, 1.05, 1.3, 2.05, 3.05), ("nearest", "bilinear", "bicubic")
    for scale, mode, size in itertools.product(scales, modes, ((4, 4), (10, 40), (40, 44))):
        module = nn.Sequential(nn.Upsample(scale_factor=scale, mode=mode))
        x = torch.randn(2, 3, *size, generator=torch.Generator().manual_seed(0))
        torch.testing.assert_close(runner.apply(module, name)(x), module(x), rtol=0, atol=1e-4)


@pytest.mark.parametrize("name", [name for name, one in catalogue().items() if one.finite_only])
def test_those_for_finite_inputs_spread_nan(name):
    module, [x] = next(cases_of(name))
    x[0, -1, -1, -1] = -torch.inf
    assert runner.apply(module, name)(x).isfinite().sum() < module(x).isfinite().sum()


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_its_class_and_its_ops(name):
    entry, cases = catalogue()[name], list(cases_of(name))
    found = [runner.diff(m, runner.apply(m, name), x, modes=["eval"]).kind for m, x in cases]
    # Whether two kernels agree to the last bit depends on the machine.
    assert max(1, *(kind.rank for kind in found)) == max(1, type(found[0])(entry.kind).rank)
    module, inputs = cases[0]
    before, after = (lower(m, inputs, {}) for m in (module, runner.apply(module, name)))
    core = {c.op.split(".")[1] for c in after if c.stage == "core" and not c.is_constant}
    assert core - ONLY_RESHAPE == set(entry.needs)
    assert any(is_named(call.op, f"aten.{op}") for call in before for op in entry.removes)
    if set(entry.needs).isdisjoint(entry.removes):
        assert not any(is_named(call.op, f"aten.{op}") for call in after for op in entry.removes)


@pytest.mark.parametrize(
    "name", [name for name in CASES if name.endswith(("_rescaled", "_float32"))]
)
@pytest.mark.parametrize("size", [0, 1e-3, 3000])
def test_norms_are_safe_in_float16(name, size):
    for module, [x] in cases_of(name):
        x = (x * size).half()
        with torch.no_grad():
            expected, found = module(x.float()), runner.apply(module, name).half()(x)
        torch.testing.assert_close(found.float(), expected, rtol=0.01, atol=0.02)

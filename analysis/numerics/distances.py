"""How far apart two tensors are."""

import math

import torch
from torch import Tensor

from .difference import Measurement

_CHUNK = 1 << 18


def distance(old: Tensor, new: Tensor) -> Tensor:
    """For each value: infinite where just one side is finite, and zero where neither is."""
    if not old.is_floating_point() and not new.is_floating_point():
        return torch.maximum((old.double() - new.double()).abs(), (old != new).double())
    finite = old.isfinite(), new.isfinite()
    gap = torch.where(finite[0] & finite[1], (old.double() - new.double()).abs(), 0)
    return gap.masked_fill(finite[0] != finite[1], math.inf)


def relative_error(old: Tensor, new: Tensor) -> float:
    return _errors(old, new)[1]


def measure(name: str, mode: str | None, old: Tensor, new: Tensor) -> Measurement:
    gap, relative, largest = _errors(old, new)
    unit = 1.0
    if old.is_floating_point():
        info = torch.finfo(old.dtype)
        unit = info.eps * 2.0 ** math.floor(math.log2(max(largest, info.tiny)))
    absolute, share, ulps = (e if math.isfinite(e) else None for e in (gap, relative, gap / unit))
    return Measurement(name, mode, dtype_name(old.dtype), absolute, share, ulps)


def _errors(old: Tensor, new: Tensor) -> tuple[float, float, float]:
    """The largest gap, the relative error and the largest value, with no large copies made."""
    if not old.numel():
        return 0.0, 0.0, 0.0
    parts = []
    for one, other in zip(
        old.reshape(-1).split(_CHUNK), new.reshape(-1).split(_CHUNK), strict=True
    ):
        wide = one.double()
        gaps = (wide - other.double()).abs_()
        if not (one.is_floating_point() and math.isfinite(gaps.sum())):
            gaps, wide = distance(one, other), wide.nan_to_num(0, 0, 0)
        size = float(wide.norm())
        others = size or float(other.double().nan_to_num(0, 0, 0).norm())
        parts.append((float(gaps.max()), float(gaps.norm()), size, others, float(wide.abs().max())))
    largest_gaps, norms, sizes, fallbacks, largest = zip(*parts, strict=True)
    size = math.hypot(*sizes) or math.hypot(*fallbacks) or 1
    return max(largest_gaps), math.hypot(*norms) / size, max(largest)


def typical(values: Tensor) -> float:
    """A size that a few huge values, such as a mask's, do not sway."""
    sizes = values.flatten()[:: values.numel() // 4093 + 1].double().nan_to_num(0, 0, 0).abs()
    sizes = sizes[sizes > 0]
    return float(sizes.quantile(0.75)) if len(sizes) else 0.0


def scale_of(values: Tensor) -> Tensor:
    return values.double().nan_to_num(0, 0, 0).abs() + typical(values)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")

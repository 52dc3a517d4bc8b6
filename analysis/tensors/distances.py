"""How far apart two tensors or arrays are. Imports no torch, since saved outputs need none."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from torch import Tensor

Array = NDArray[Any]
_MASKED = -1e4
_VALUES_AT_ONCE = 1 << 18


@dataclass
class ErrorSums:
    """Over the values that are finite on both sides, in float64 and with no large copies made."""

    skips_masked: bool = False
    """Leave out a logit that both sides mask, which would swamp the others."""
    largest: float = 0.0
    squares: float = 0.0
    """The sum of the squared errors."""
    norms: float = 0.0
    """The sum of the reference's squared values."""
    peak: float = 0.0
    """The size of the reference's largest value."""
    kl: float = 0.0
    kl_positions: int = 0
    finite_alike: bool = True
    """Each value that is not finite is the same on both sides."""

    @classmethod
    def of(cls, old: "Tensor | Array", new: "Tensor | Array") -> "ErrorSums":
        sums = cls()
        if math.prod(old.shape):
            sums.add(old.reshape(1, -1, 1), new.reshape(1, -1, 1))
        return sums

    @property
    def relative(self) -> float:
        """The norm of the error over the reference's norm, or 1 if only that is zero."""
        return math.sqrt(self.squares / self.norms) if self.norms else float(self.squares > 0)

    @np.errstate(all="ignore")
    def add(self, old: Any, new: Any, *, with_kl: bool = False) -> tuple[Array, Array, Array]:
        """Both are (items, positions, classes).

        Gives each item's largest error; whether `new` has a value that is not finite, where `old`
        has another; and whether `old` has one where `new` is finite.
        """
        items, positions, classes = old.shape
        largest, broken, mended = np.zeros(items), np.zeros(items, bool), np.zeros(items, bool)
        step = max(_VALUES_AT_ONCE // (items * classes), 1)
        for start in range(0, positions, step):
            one, other = (_wide(side[:, start : start + step]) for side in (old, new))
            errors, sizes = np.abs(other - one), np.abs(one)
            if not math.isfinite(errors.sum()) or (self.skips_masked and one.min() <= _MASKED):
                masked = (one <= _MASKED) & (other <= _MASKED) & (with_kl | (one == other))
                known = [np.isfinite(x) & ~(masked & self.skips_masked) for x in (one, other)]
                errors, sizes = (np.where(known[0] & known[1], x, 0) for x in (errors, sizes))
                other_kind = (one != other) & ~(np.isnan(one) & np.isnan(other))
                other_kind &= ~(masked & self.skips_masked)
                broken |= (other_kind & ~known[1]).any((1, 2))
                mended |= (~known[0] & known[1]).any((1, 2))
                self.finite_alike &= not (broken.any() or mended.any())
            largest = np.maximum(largest, errors.max((1, 2)))
            self.squares += float(np.square(errors).sum())
            self.norms += float(np.square(sizes).sum())
            self.peak = max(self.peak, float(sizes.max()))
            self.kl += _kl(one, other) if with_kl and errors.any() else 0
        self.kl_positions += items * positions * with_kl
        self.largest = max(self.largest, float(largest.max()))
        return largest, broken, mended


def relative_error(old: "Tensor | Array", new: "Tensor | Array") -> float:
    """Infinite if their shapes differ, or if a value is finite in just one."""
    if old.shape != new.shape:
        return math.inf
    sums = ErrorSums.of(old, new)
    return sums.relative if sums.finite_alike else math.inf


def finite(error: float) -> float | None:
    """As it is reported: JSON has no infinity."""
    return float(error) + 0.0 if math.isfinite(error) else None  # adding 0 turns -0.0 into 0.0


def distance(old: "Tensor", new: "Tensor") -> "Tensor":
    """For each value: infinite where just one side is finite, and zero where neither is."""
    gap = (old.double() - new.double()).abs()
    if not old.is_floating_point() and not new.is_floating_point():
        return gap.maximum((old != new).double())
    known = old.isfinite(), new.isfinite()
    return gap.where(known[0] & known[1], 0).masked_fill(known[0] != known[1], math.inf)


def of_other_kinds(old: "Tensor", new: "Tensor") -> "Tensor":
    """For each value: whether neither side is finite, and they differ, as -inf and NaN do."""
    return ~old.isfinite() & ~new.isfinite() & (old != new) & ~(old.isnan() & new.isnan())


def typical(values: "Tensor") -> float:
    """A size that a few huge values, such as a mask's, do not sway."""
    sizes = values.flatten()[:: values.numel() // 4093 + 1].double().nan_to_num(0, 0, 0).abs()
    sizes = sizes[sizes > 0]
    return float(sizes.quantile(0.75)) if len(sizes) else 0.0


def scale_of(values: "Tensor") -> "Tensor":
    """For each value, the size that its rounding error is in proportion to."""
    return values.double().nan_to_num(0, 0, 0).abs() + typical(values)


def _wide(values: Any) -> Array:
    is_array = isinstance(values, np.ndarray)
    return np.asarray(values if is_array else values.double().clone().numpy(force=True), np.float64)


def _kl(old: Array, new: Array) -> float:
    """Summed over the positions. The last axis holds logits, or probabilities."""
    if (old >= 0).all() and np.allclose(old.sum(-1), 1, atol=1e-2):
        old, new = np.log(old), np.log(new)
    shifted = (side - side.max(-1, keepdims=True) for side in (old, new))
    p, q = (side - np.log(np.exp(side).sum(-1, keepdims=True)) for side in shifted)
    terms = np.exp(p) * (p - q)
    return float(terms[np.isfinite(terms)].sum())

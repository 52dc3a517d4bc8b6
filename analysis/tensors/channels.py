"""The error of an array, such that one in a few columns or channels is not averaged away."""

import math
from dataclasses import dataclass

import numpy as np

from ..errors import listed
from .distances import Array

_MASKED = -1e4
_CLEAR_GAP = 10


@dataclass(frozen=True)
class Error:
    """All are relative, and infinite if a shape differs or a value is finite on one side only."""

    overall: float
    balanced: float = 0.0
    """The RMS of each channel's own relative error."""
    worst: float = 0.0
    """That of the channel where it is largest."""
    confined_to: str | None = None
    """As in "columns 2 to 4", where all others are far nearer."""

    @property
    def size(self) -> float:
        return max(self.overall, self.balanced)

    @property
    def own_size(self) -> float:
        """Where it lies."""
        return self.worst if self.confined_to else self.overall

    def beyond(self, tolerance: float) -> bool:
        """Rounding is larger in a channel whose terms cancel, so one channel may err by more."""
        return self.overall > tolerance or self.worst > math.sqrt(tolerance)


@np.errstate(all="ignore")
def error_of(old: Array, new: Array, eps: float = 1.2e-7) -> Error:
    """The channels lie along the second axis, or the last. `eps` is that of the coarser dtype."""
    if old.shape != new.shape:
        return Error(math.inf)
    old, new = np.asarray(old, np.float32), np.asarray(new, np.float32)
    if not old.size:
        return Error(0.0)
    if not (old.min() > _MASKED and old.max() < 1e15 and abs(new).max() < 1e15):
        alike = ((old <= _MASKED) & (new <= _MASKED)) | ((old == new) & np.isinf(old))
        alike |= np.isnan(old) & np.isnan(new)
        old, new = (np.where(alike, 0, side).astype(float) for side in (old, new))
    errors, norms = np.square(new - old), np.square(old)
    total, whole = float(errors.sum()), float(norms.sum())
    if not (total and whole and math.isfinite(total)):
        return Error(float(total > 0) if math.isfinite(total) else math.inf)
    found = overall = Error(math.sqrt(total / whole))
    for axis in sorted({1, old.ndim - 1}) if old.ndim > 1 else ():
        layout = math.prod(old.shape[:axis]), old.shape[axis], -1
        own, sizes = (np.einsum("ijk->j", one.reshape(layout)) for one in (errors, norms))
        each = np.sqrt(own / (sizes + 9 * eps * whole / len(sizes)))
        if each.max() > found.worst:
            noun = "column" if axis == old.ndim - 1 else "channel" if old.ndim > 3 else "row"
            balanced, where = math.sqrt(np.square(each).mean()), _confined(each, sizes, noun)
            found = Error(overall.overall, balanced, float(each.max()), where)
    return found


def _confined(errors: Array, sizes: Array, noun: str) -> str | None:
    order = np.argsort(-errors)
    gaps = np.flatnonzero(errors[order[:-1]] > _CLEAR_GAP * errors[order[1:]])
    if not len(gaps) or sizes[order[gaps[0] + 1 :]].sum() < 0.1 * sizes.sum():
        return None
    return numbered(noun, order[: gaps[0] + 1])


def numbered(noun: str, indices: Array) -> str:
    numbers = sorted(indices.tolist())
    if len(numbers) > 2 and numbers[-1] - numbers[0] == len(numbers) - 1:
        return f"{noun}s {numbers[0]} to {numbers[-1]}"
    return f"{noun}{'s' * (len(numbers) > 1)} {listed(list(map(str, numbers)), 4)}"

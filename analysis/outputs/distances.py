"""How far apart two outputs are, item by item."""

from dataclasses import dataclass

import numpy as np

from .predictions import Array

_MASKED = -1e4
_VALUES_AT_ONCE = 1 << 18


@dataclass
class Distances:
    """Each has a value for each item."""

    largest: Array
    squares: Array
    """The sum of the squared errors."""
    norms: Array
    """The sum of the baseline's squared values."""
    broken: Array
    kl: Array
    """The sum over its positions."""


@np.errstate(all="ignore")
def distances(old: Array, new: Array, *, with_kl: bool) -> Distances:
    """Both are (items, positions, classes)."""
    items, positions, classes = old.shape
    largest, squares, norms, kl = np.zeros((4, items))
    found = Distances(largest, squares, norms, np.zeros(items, bool), kl)
    step = max(_VALUES_AT_ONCE // (items * classes), 1)
    for start in range(0, positions, step):
        one, other = (side[:, start : start + step].astype(np.float64) for side in (old, new))
        # A logit that both arms mask would swamp the others.
        masked = (one <= _MASKED) & (other <= _MASKED) & (with_kl | (one == other))
        counted = np.isfinite(one) & np.isfinite(other) & ~masked
        errors = np.where(counted, np.abs(other - one), 0)
        found.largest = np.maximum(found.largest, errors.max((1, 2)))
        found.squares += np.square(errors).sum((1, 2))
        found.norms += np.square(np.where(counted, one, 0)).sum((1, 2))
        found.broken |= (np.isfinite(one) & ~np.isfinite(other) & ~masked).any((1, 2))
        if with_kl and errors.any():
            is_shares = (one >= 0).all() and np.allclose(one.sum(-1), 1, atol=1e-2)
            p, q = (_log_shares(np.log(side) if is_shares else side) for side in (one, other))
            terms = np.exp(p) * (p - q)
            found.kl += np.where(np.isfinite(terms), terms, 0).sum((1, 2))
    return found


def _log_shares(logits: Array) -> Array:
    shifted = logits - logits.max(-1, keepdims=True)
    shares: Array = shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))
    return shares

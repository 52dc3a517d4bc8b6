"""The sign-flip test of a weighted mean of paired gaps, and the interval that matches it.

Flipping the signs of a random half of the gaps gives as large a mean just when the mean of that
half is not above zero. So the test and its interval both come from the means of random halves
(Hartigan, 1969).
"""

import functools
import math

import numpy as np
from numpy.typing import NDArray

from .rows import Floats

_HALVES, _MOST_HALVES, _IN_A_TAIL = 10_000, 200_000, 20
_ONE_BY_ONE = 256
"""The items that weigh most are drawn one by one. The sum over the others is nearly normal."""


@np.errstate(invalid="ignore", divide="ignore")
def sign_flips(gaps: Floats, shares: Floats, level: float) -> tuple[Floats, Floats, Floats]:
    """The interval's two ends and the two-sided p-value. The arguments are (trials, items).

    An end is infinite where there are too few items for any gap to be called real.
    """
    count = min(max(_HALVES, math.ceil(2 * _IN_A_TAIL / level)), _MOST_HALVES)
    shares = np.broadcast_to(shares, gaps.shape)
    parts = shares * gaps
    order = np.lexsort((parts, shares, np.abs(parts)))[:, ::-1]
    parts, shares = (np.take_along_axis(values, order, 1) for values in (parts, shares))
    chosen, (first, second) = _draws(count)
    chosen = chosen[: gaps.shape[1]]
    sums, weights = (values[:, :_ONE_BY_ONE] @ chosen for values in (parts, shares))
    if gaps.shape[1] > _ONE_BY_ONE:
        parts, shares = parts[:, _ONE_BY_ONE:], shares[:, _ONE_BY_ONE:]
        spread = np.linalg.norm(parts, axis=1, keepdims=True)
        along = np.nan_to_num((parts * shares).sum(1, keepdims=True) / spread)
        across = np.sqrt(np.maximum((shares**2).sum(1, keepdims=True) - along**2, 0))
        sums += (parts.sum(1, keepdims=True) + spread * first) / 2
        weights += (shares.sum(1, keepdims=True) + along * first + across * second) / 2
    # Gaps that cancel must count as zero, whichever way their last bits fall.
    sums[np.abs(sums) < 1e-12 * np.abs(sums).max(1, keepdims=True)] = 0
    tail = np.minimum((sums <= 0).sum(1), (sums >= 0).sum(1))
    beyond = max(math.floor(level / 2 * (count + 1)) - 1, 0)
    low, high = (
        side
        * np.partition(np.where(weights > 0, side * sums / weights, -np.inf), beyond)[:, beyond]
        for side in (1, -1)
    )
    return low, high, np.minimum(2 * (tail + 1) / (count + 1), 1)


@functools.lru_cache(1)
def _draws(count: int) -> tuple[NDArray[np.bool_], Floats]:
    rng = np.random.default_rng(0)
    return rng.integers(2, size=(_ONE_BY_ONE, count), dtype=bool), rng.standard_normal((2, count))

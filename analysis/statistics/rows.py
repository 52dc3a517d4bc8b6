"""Figures of each row of an array with a row for each trial. NaN is left out of all of them."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]
Counts = NDArray[np.int64]
Statistic = Callable[[Floats], float]
"""The score of a whole set of items, from a row for each."""


@dataclass(frozen=True)
class Moments:
    count: Counts
    mean: Floats
    variance: Floats
    third_cumulant: Floats
    kurtosis: Floats
    """3 for normal values."""


@np.errstate(invalid="ignore", divide="ignore", over="ignore")
def moments(values: Floats) -> Moments:
    present = ~np.isnan(values)
    n = present.sum(1)
    # Measured from one of the values, equal values have a variance of exactly zero.
    origin = np.fmax.reduce(values, axis=1, keepdims=True, initial=np.nan)
    shifted = np.where(present, values - origin, 0)
    mean = shifted.sum(1) / n
    centred = np.where(present, shifted - mean[:, None], 0)
    squares = centred**2
    return Moments(
        count=n,
        mean=origin[:, 0] + mean,
        variance=np.where(n > 1, squares.sum(1) / (n - 1), np.nan),
        third_cumulant=np.where(n > 2, (squares * centred).sum(1) * n / ((n - 1) * (n - 2)), 0),
        kurtosis=n * (squares**2).sum(1) / squares.sum(1) ** 2,
    )


def median(values: Floats) -> Floats:
    count = (~np.isnan(values)).sum(1, keepdims=True)
    middle = np.hstack([np.maximum(count - 1, 0) // 2, count // 2])
    found: Floats = np.take_along_axis(np.sort(values, axis=1), middle, 1).mean(1)  # NaN sorts last
    return found


@np.errstate(over="ignore")
def rounding(values: Floats) -> Floats:
    """As a column, the relative difference that the order of a sum can make to such values."""
    single = ((values.astype(np.float32) == values) | np.isnan(values)).all(1, keepdims=True)
    return np.where(single, 2 * float(np.finfo(np.float32).eps), 64 * np.finfo(np.float64).eps)


def without_last_bits(values: Floats) -> Floats:
    """Values that differ only by rounding, made equal."""
    order = np.argsort(values, axis=1)
    ranked = np.take_along_axis(values, order, 1)
    repeats = np.diff(ranked, axis=1, prepend=np.nan) <= rounding(values) * np.abs(ranked)
    first = np.maximum.accumulate(np.where(repeats, 0, np.arange(values.shape[1])), axis=1)
    merged = np.empty_like(values)
    np.put_along_axis(merged, order, np.take_along_axis(ranked, first, 1), 1)
    return merged


def smallest_step(values: Floats, tolerance: Floats | float = 0.0) -> Floats:
    """The least distance between unequal values, or 0 when all are equal."""
    ranked = np.sort(values, axis=1)
    distances = np.diff(ranked, axis=1)
    unequal = distances > np.maximum(tolerance, 1e-12 * np.abs(ranked[:, 1:]))
    least = np.where(unequal, distances, np.inf).min(1, initial=np.inf)
    return np.where(np.isfinite(least), least, 0.0)


def often_tied(values: Floats, tolerance: Floats) -> Flags:
    """Whether a third or more of the values, and at least two, equal one another."""
    tie = np.diff(np.sort(values, axis=1), axis=1) <= tolerance
    so_far = tie.cumsum(1)
    run = so_far - np.maximum.accumulate(np.where(tie, 0, so_far), axis=1)
    largest = run.max(1, initial=0) + 1
    tied: Flags = (largest >= 2) & (3 * largest >= (~np.isnan(values)).sum(1))
    return tied


def mean_of(scores: Floats, weights: Floats | None) -> float:
    shares = np.isfinite(scores) * (1 if weights is None else weights)
    return (
        float(np.nan_to_num(scores, True, 0, 0, 0) @ shares / shares.sum())
        if shares.any()
        else math.nan
    )

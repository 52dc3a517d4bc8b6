"""The interval of the mean gap over seeds. Scores have shape (trials, seeds)."""

from dataclasses import dataclass, replace

import numpy as np
from scipy import special

from . import rows
from .rows import Counts, Flags, Floats

MIN_SEEDS = 5
_CLEARLY_NOISIER = 0.01  # the level of an F test


@dataclass(frozen=True)
class Estimate:
    """The mean gap and its t interval; NaN where there are too few scores."""

    gap: Floats
    standard_error: Floats
    degrees_of_freedom: Floats
    low: Floats
    high: Floats
    seeds: Counts
    """In the arm that has fewer."""
    tied: Flags
    tie_allowance: Floats
    """The part of the squared standard error that stands for steps which these seeds missed."""
    skew_allowance: Floats
    """How much further the interval reaches if skew is allowed for: up if positive, else down."""
    borrows_spread: Flags
    """One arm has too few runs to show its spread, and is taken to vary as the other does."""

    def allowing_for_skew(self) -> "Estimate":
        return replace(
            self,
            low=self.low + np.minimum(self.skew_allowance, 0),
            high=self.high + np.maximum(self.skew_allowance, 0),
        )


@dataclass(frozen=True)
class _Spread:
    moments: rows.Moments
    tied: Flags
    allowance: Floats
    variance: Floats
    """With the allowance for ties."""


@np.errstate(invalid="ignore", divide="ignore", over="ignore")
def estimate(
    baseline: Floats, variant: Floats, *, level: float, paired: bool, step: Floats
) -> Estimate:
    """`step` is the smallest change that each trial's score can make."""
    samples = [variant - baseline] if paired else [-baseline, variant]
    parts = [_spread(values, step) for values in samples]
    counts = np.stack([part.moments.count for part in parts])
    variances = np.stack([part.variance for part in parts])
    seeds, errors = counts.min(0), variances / counts
    squared_error, freedom, borrows = errors.sum(0), seeds - 1.0, np.zeros(len(seeds), bool)
    if not paired:
        welch = 1 / ((errors / squared_error) ** 2 / (counts - 1)).sum(0)
        freedom = np.where(squared_error > 0, welch, freedom)
        few, many = np.take_along_axis(variances, np.argsort(counts, axis=0), 0)
        most = counts.max(0)
        noisier = special.fdtrc(seeds - 1, most - 1, few / many) < _CLEARLY_NOISIER
        borrows = (seeds > 0) & (seeds < MIN_SEEDS) & (most >= MIN_SEEDS) & ~noisier
        squared_error = np.where(borrows, many * (1 / counts).sum(0), squared_error)
        freedom = np.where(borrows, most - 1.0, freedom)
    distinct, where = np.unique(freedom, return_inverse=True)
    quantile = -special.stdtrit(distinct, level / 2)[where]
    gap, error = np.sum([part.moments.mean for part in parts], axis=0), np.sqrt(squared_error)
    cumulant = np.sum([p.moments.third_cumulant / p.moments.count**2 for p in parts], axis=0)
    return Estimate(
        gap=gap,
        standard_error=error,
        degrees_of_freedom=freedom,
        low=gap - quantile * error,
        high=gap + quantile * error,
        seeds=seeds,
        tied=np.any([part.tied for part in parts], axis=0),
        tie_allowance=(np.stack([part.allowance for part in parts]) / counts).sum(0),
        skew_allowance=np.where(seeds >= MIN_SEEDS, johnson(cumulant, squared_error, quantile), 0),
        borrows_spread=borrows,
    )


@np.errstate(invalid="ignore", divide="ignore", over="ignore")
def johnson(third_cumulant: Floats, variance: Floats, quantile: Floats) -> Floats:
    """How far skew moves an end of a t interval (Johnson, 1978), from the mean's own cumulants."""
    return np.nan_to_num(third_cumulant / variance * (2 * quantile**2 + 1) / 6)


def _spread(values: Floats, step: Floats) -> _Spread:
    # 3/12 - 2/12 and 2/12 - 1/12 differ a little in floating point, and more once printed.
    tolerance = 2e-3 * step[:, None]
    moments, tied = rows.moments(values), rows.often_tied(values, tolerance)
    # By the rule of three, n seeds may miss a step that comes 3 times in n.
    jump = np.maximum(step, rows.smallest_step(values, tolerance))
    allowance = np.where(tied, 3 * jump**2 / moments.count, 0)
    return _Spread(moments, tied, allowance, moments.variance + allowance)

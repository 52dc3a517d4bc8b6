"""The decision rule, for many trials at once so that its error rates can be simulated.

Scores have shape (trials, seeds) and are oriented so that higher is better. A score that is not
finite is a diverged run. Every result has one entry a trial.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy  # scipy.stats takes a second to load, which it does when first used
from numpy.typing import NDArray
from scipy import special

Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]
Counts = NDArray[np.int64]

MIN_SEEDS = 5
MIN_SEEDS_DEFAULT_MARGIN = 10
MIN_SEEDS_COARSE = 20
MIN_SEEDS_COLLAPSE = 10
COLLAPSE_ROBUST_SDS = 10


@dataclass(frozen=True)
class Estimate:
    """The mean gap and its t interval; NaN where there are too few scores."""

    gap: Floats
    standard_error: Floats
    degrees_of_freedom: Floats
    low: Floats
    high: Floats
    seeds: Counts


@dataclass(frozen=True)
class Decision:
    estimate: Estimate
    without_collapses: Estimate
    margin: Floats
    """NaN where none was given and the baseline has no spread."""
    step: Floats
    baseline_collapsed: Flags
    variant_collapsed: Flags

    # The guards: each is true where it objects to "equivalent" and to "not worse".
    few_seeds: Flags
    rough_margin: Flags
    coarse: Flags
    fails_more: Flags
    margin_below_precision: Flags

    fails_beyond_noise: Flags
    beyond_noise: Flags
    equivalent: Flags
    not_worse: Flags
    worse: Flags
    better: Flags


def decide(
    baseline: Floats,
    variant: Floats,
    *,
    level: float,
    margin: float | None = None,
    paired: bool = True,
    step: float | None = None,
    precision: float = 0.0,
    complete: bool = True,
) -> Decision:
    """Apply the rule and its guards.

    `level` is this one interval's two-sided error rate, after any split between comparisons or
    looks. `step` is the smallest change that a score can make, where known; `precision` is the
    unit to which scores were rounded. `complete` is false when planned runs are missing.
    """
    baseline, variant = (np.where(np.isfinite(arm), arm, np.nan) for arm in (baseline, variant))
    steps = _smallest_step(baseline, variant) if step is None else np.full(len(baseline), step)
    collapsed = _collapsed(baseline, steps), _collapsed(variant, steps)
    healthy = np.where(collapsed[0], np.nan, baseline), np.where(collapsed[1], np.nan, variant)

    whole = estimate(baseline, variant, level, paired)
    robust = estimate(*healthy, level, paired)
    if margin is None:
        spread = np.sqrt(_moments(healthy[0])[1])
        margins = np.where(spread > 0, spread, np.nan)
    else:
        margins = np.full(len(baseline), margin)

    seeds = whole.seeds
    few_seeds = seeds < MIN_SEEDS
    rough_margin = (seeds < MIN_SEEDS_DEFAULT_MARGIN) & (margin is None)
    if paired:
        tied = _often_tied(variant - baseline, steps)
    else:
        tied = _often_tied(baseline, steps) | _often_tied(variant, steps)
    coarse = tied & (seeds < MIN_SEEDS_COARSE)
    fails_more, failure_pvalue = _failures(np.isnan(healthy[0]), np.isnan(healthy[1]), paired)
    fails_beyond_noise = fails_more & (failure_pvalue <= level)
    imprecise = precision > margins

    allowed = ~(few_seeds | rough_margin | coarse | fails_more | imprecise) & complete
    not_worse = allowed & (whole.low > -margins) & (robust.low > -margins)
    equivalent = not_worse & (whole.high < margins) & (robust.high < margins)
    below, above = ~few_seeds & (whole.high < 0), ~few_seeds & (whole.low > 0)
    return Decision(
        estimate=whole,
        without_collapses=robust,
        margin=margins,
        step=steps,
        baseline_collapsed=collapsed[0],
        variant_collapsed=collapsed[1],
        few_seeds=few_seeds,
        rough_margin=rough_margin,
        coarse=coarse,
        fails_more=fails_more,
        margin_below_precision=imprecise,
        fails_beyond_noise=fails_beyond_noise,
        beyond_noise=below | above,
        equivalent=equivalent,
        not_worse=not_worse,
        worse=~equivalent & (below | fails_beyond_noise),
        better=~equivalent & above & ~fails_more & complete,
    )


def _moments(values: Floats) -> tuple[Floats, Floats, Counts]:
    """Each row's mean, variance and count, leaving out NaN."""
    present = ~np.isnan(values)
    count = present.sum(1)
    # Measured from one of the values, equal values have a variance of exactly zero.
    origin = np.fmax.reduce(values, axis=1, keepdims=True, initial=np.nan)
    with np.errstate(invalid="ignore", divide="ignore", over="ignore"):
        shifted = np.where(present, values - origin, 0)
        mean = shifted.sum(1) / count
        squares = np.where(present, shifted - mean[:, None], 0) ** 2
        variance = np.where(count > 1, squares.sum(1) / (count - 1), np.nan)
    return origin[:, 0] + mean, variance, count


def estimate(baseline: Floats, variant: Floats, level: float, paired: bool) -> Estimate:
    with np.errstate(invalid="ignore", divide="ignore", over="ignore"):
        if paired:
            gap, variance, seeds = _moments(variant - baseline)
            squared_error, freedom = variance / seeds, seeds - 1.0
        else:  # Welch
            means, variances, counts = (
                np.stack(both) for both in zip(_moments(baseline), _moments(variant), strict=True)
            )
            gap, seeds, errors = means[1] - means[0], counts.min(0), variances / counts
            squared_error = errors.sum(0)
            freedom = 1 / ((errors / squared_error) ** 2 / (counts - 1)).sum(0)
            freedom = np.where(squared_error > 0, freedom, seeds - 1.0)
        distinct, where = np.unique(freedom, return_inverse=True)
        error = np.sqrt(squared_error)
        half = -special.stdtrit(distinct, level / 2)[where] * error
        return Estimate(gap, error, freedom.astype(np.float64), gap - half, gap + half, seeds)


def _smallest_step(baseline: Floats, variant: Floats) -> Floats:
    """The least distance between unequal scores, or 0 when all are equal."""
    scores = np.sort(np.concatenate([baseline, variant], axis=1), axis=1)
    distances = np.diff(scores, axis=1)
    unequal = distances > 1e-12 * np.abs(scores[:, 1:])
    least = np.where(unequal, distances, np.inf).min(1, initial=np.inf)
    return np.where(np.isfinite(least), least, 0.0)


def _median(values: Floats) -> Floats:
    """Each row's median, as a column, leaving out NaN (which sorts last)."""
    count = (~np.isnan(values)).sum(1, keepdims=True)
    middle = np.hstack([np.maximum(count - 1, 0) // 2, count // 2])
    median: Floats = np.take_along_axis(np.sort(values, axis=1), middle, 1).mean(1, keepdims=True)
    return median


def _collapsed(scores: Floats, step: Floats) -> Flags:
    if scores.shape[1] < MIN_SEEDS_COLLAPSE:
        return np.zeros(scores.shape, bool)
    median = _median(scores)
    robust_sd = np.maximum(1.4826 * _median(np.abs(scores - median)), step[:, None])
    collapsed: Flags = (median - scores > COLLAPSE_ROBUST_SDS * robust_sd) & (robust_sd > 0)
    return collapsed


def _often_tied(values: Floats, step: Floats) -> Flags:
    """Whether a third or more of each row's values, and at least two, equal one another."""
    # 3/12 - 2/12 and 2/12 - 1/12 differ a little in floating point, and more once printed.
    tie = np.diff(np.sort(values, axis=1), axis=1) <= 2e-3 * step[:, None]
    so_far = tie.cumsum(1)
    run = so_far - np.maximum.accumulate(np.where(tie, 0, so_far), axis=1)
    largest = run.max(1, initial=0) + 1
    tied: Flags = (largest >= 2) & (3 * largest >= (~np.isnan(values)).sum(1))
    return tied


def _failures(baseline: Flags, variant: Flags, paired: bool) -> tuple[Flags, NDArray[Any]]:
    """Whether the variant fails more often, and the two-sided exact p-value where it does."""
    counts = baseline.sum(1), variant.sum(1)
    sizes = baseline.shape[1], variant.shape[1]
    more = counts[1] * sizes[0] > counts[0] * sizes[1]
    tail = np.ones(len(more))
    if paired:  # McNemar's test, on the seeds where just one arm failed
        alone, discordant = (variant & ~baseline).sum(1), (variant ^ baseline).sum(1)
        tail[more] = special.bdtrc(alone[more] - 1, discordant[more], 0.5)
    elif more.any():  # Fisher's test
        total = counts[0] + counts[1]
        tail[more] = scipy.stats.hypergeom.sf(
            counts[1][more] - 1, sum(sizes), total[more], sizes[1]
        )
    return more, np.minimum(2 * tail, 1)

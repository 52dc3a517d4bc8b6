"""The decision rule over seeds, for many trials at once so that its error rates can be simulated.

Scores have shape (trials, seeds) and are oriented so that higher is better. A score that is not
finite is a diverged run. Every result has one entry a trial.
"""

from dataclasses import dataclass

import numpy as np
import scipy  # scipy.stats takes a second to load, which it does when first used
from scipy import special

from . import rows
from .interval import MIN_SEEDS, Estimate, estimate
from .rows import Flags, Floats

MIN_SEEDS_LARGE_GAP = 3
MIN_SEEDS_DEFAULT_MARGIN = 10
MIN_SEEDS_COARSE = 20
_KURTOSIS_FACTOR = 4  # a few dozen seeds show only part of a heavy tail; from simulation
MIN_SEEDS_COLLAPSE = 10
COLLAPSE_ROBUST_SDS = 10


@dataclass(frozen=True)
class Decision:
    estimate: Estimate
    without_collapses: Estimate
    margin: Floats
    """NaN where none was given and the baseline has no spread."""
    step: Floats
    identical: Flags
    baseline_collapsed: Flags
    variant_collapsed: Flags

    # The guards: each is true where it objects to "equivalent".
    few_seeds: Flags
    rough_margin: Flags
    coarse: Flags
    fails_more: Flags
    margin_below_precision: Flags
    skewed: Flags
    """Allowing for skew changes a conclusion."""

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
    doubted: bool = False,
) -> Decision:
    """Apply the rule and its guards.

    `level` is this one interval's two-sided error rate, after any split between comparisons or
    looks. `step` is the smallest change that a score can make, where known; `precision` is the
    unit to which scores were rounded. `complete` is false when planned runs are missing, and
    `doubted` is true when something outside the scores forbids calling the variant harmless.
    """
    scores = np.hstack([baseline, variant])
    scores = rows.without_last_bits(np.where(np.isfinite(scores), scores, np.nan))
    baseline, variant = np.hsplit(scores, [baseline.shape[1]])
    steps = rows.smallest_step(scores) if step is None else np.full(len(scores), step)

    thresholds = [_collapse_threshold(arm, steps) for arm in (baseline, variant)]
    collapsed = [arm < np.fmin(*thresholds) for arm in (baseline, variant)]
    healthy = np.where(collapsed[0], np.nan, baseline), np.where(collapsed[1], np.nan, variant)
    fails_more, pvalue = more_failures(*map(np.isnan, healthy), paired=paired)
    fails_beyond_noise = fails_more & (pvalue <= level)

    plain = robust = estimate(baseline, variant, level=level, paired=paired, step=steps)
    if collapsed[0].any() or collapsed[1].any():
        robust = estimate(*healthy, level=level, paired=paired, step=steps)
    whole, robust = plain.allowing_for_skew(), robust.allowing_for_skew()
    if margin is None:
        margins, slack = _default_margin(
            np.where(baseline < thresholds[0], np.nan, baseline), level
        )
    else:
        margins, slack = np.full(len(scores), margin), np.zeros(len(scores))

    seeds = whole.seeds
    few_seeds = seeds < MIN_SEEDS
    no_loss, no_gain = _clears(whole, margins, slack) & _clears(robust, margins, slack)
    too_near = _clears(whole, margins).all(0) & ~_clears(whole, margins, slack).all(0)
    too_rough = (seeds < MIN_SEEDS_DEFAULT_MARGIN) & (margin is None)
    coarse = whole.tied & (steps == 0) & (seeds < MIN_SEEDS_COARSE)
    imprecise = precision > margins
    objections = few_seeds | too_rough | coarse | fails_more | imprecise | doubted | (not complete)
    not_worse = no_loss & ~objections
    equivalent = not_worse & no_gain

    large = (whole.high < -margins) | (whole.low > margins)
    large &= (seeds >= MIN_SEEDS_LARGE_GAP) & (margin is not None)
    below, above = _sides(whole) & (~few_seeds | whole.borrows_spread | large)
    matters = ~_clears(plain, margins).all(0)  # a withheld "equivalent" is no finding of a gap
    skewed = (_sides(plain) != _sides(whole)) | (_clears(plain, margins) != _clears(whole, margins))
    return Decision(
        estimate=plain,
        without_collapses=robust,
        margin=margins,
        step=steps,
        identical=(np.abs(variant - baseline) > 0).sum(1) == 0 if paired else np.zeros_like(coarse),
        baseline_collapsed=collapsed[0],
        variant_collapsed=collapsed[1],
        few_seeds=few_seeds,
        rough_margin=too_rough | too_near,
        coarse=coarse,
        fails_more=fails_more,
        margin_below_precision=imprecise,
        skewed=skewed.any(0),
        fails_beyond_noise=fails_beyond_noise,
        beyond_noise=below | above,
        equivalent=equivalent,
        not_worse=not_worse,
        worse=(below & matters) | fails_beyond_noise,
        better=above & matters & ~fails_more & complete,
    )


@np.errstate(invalid="ignore", divide="ignore")
def sd_lower_limit(freedom: Floats, level: float) -> Floats:
    """The lower end of an SD's interval, as a share of the SD."""
    share: Floats = np.sqrt(freedom / special.chdtri(freedom, level / 2))
    return share


@np.errstate(invalid="ignore", divide="ignore")
def _default_margin(baseline: Floats, level: float) -> tuple[Floats, Floats]:
    """The baseline's SD, and how much smaller the true one may be."""
    found = rows.moments(baseline)
    n, sd = found.count, np.sqrt(np.where(found.variance > 0, found.variance, np.nan))
    # A variance's own relative variance is 2 / (n - 1) + excess kurtosis / n.
    freedom = 2 / (2 / (n - 1) + _KURTOSIS_FACTOR * np.maximum(found.kurtosis - 3, 0) / n)
    return sd, sd * (1 - sd_lower_limit(freedom, level))


def _sides(found: Estimate) -> Flags:
    """Whether the interval is below zero, and whether it is above."""
    return np.stack([found.high < 0, found.low > 0])


def _clears(found: Estimate, margins: Floats, slack: Floats | float = 0.0) -> Flags:
    """Whether a loss, and whether a gain, as large as the margin is ruled out.

    The doubt about the gap and the `slack` of an estimated margin add in quadrature (MOVER).
    """
    loss = np.hypot(found.gap - found.low, slack) - found.gap
    gain = np.hypot(found.high - found.gap, slack) + found.gap
    return np.stack([loss < margins, gain < margins])


def _collapse_threshold(scores: Floats, step: Floats) -> Floats:
    """As a column, the score below which this arm's spread calls a run collapsed, or NaN."""
    if scores.shape[1] < MIN_SEEDS_COLLAPSE:
        return np.full((len(scores), 1), np.nan)
    median = rows.median(scores)
    robust_sd = np.maximum(1.4826 * rows.median(np.abs(scores - median[:, None])), step)
    return np.where(robust_sd > 0, median - COLLAPSE_ROBUST_SDS * robust_sd, np.nan)[:, None]


def more_failures(baseline: Flags, variant: Flags, *, paired: bool) -> tuple[Flags, Floats]:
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

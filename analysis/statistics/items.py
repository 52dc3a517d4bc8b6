"""The decision rule over test items, where both arms were scored on the same ones.

The gap on this test set is a fact; the interval is about other items like them. As in `rule`,
scores have shape (trials, items) and higher is better. All of them are finite.
"""

import math
from dataclasses import dataclass

import numpy as np
import scipy
from scipy import special

from . import rows
from .interval import johnson
from .rows import Counts, Flags, Floats, Statistic
from .sign_flips import sign_flips

_RESAMPLES = 2000
_PROBES = 100
_ENOUGH_CHANGED = 50


@dataclass(frozen=True)
class ItemEstimate:
    gap: Floats
    low: Floats
    high: Floats
    """The interval that says whether the gap is real."""
    widest: tuple[Floats, Floats]
    """That interval, with room for rare items that this set lacks. It rules out the margin."""
    standard_error: Floats
    pvalue: Floats
    changed: Counts
    jump: Floats
    """How far one more changed item could move the gap, where `widest` allows for that."""
    test_agrees: Flags
    """False where the test finds no gap, whatever the interval says."""


@dataclass(frozen=True)
class ItemDecision:
    beyond_noise: Flags
    equivalent: Flags
    not_worse: Flags
    worse: Flags
    better: Flags


def decide_items(found: ItemEstimate, margin: float | None) -> ItemDecision:
    limit = np.nan if margin is None else margin
    below, above = (found.high < 0) & found.test_agrees, (found.low > 0) & found.test_agrees
    no_loss, no_gain = found.widest[0] > -limit, found.widest[1] < limit
    matters = ~((found.low > -limit) & (found.high < limit))
    return ItemDecision(
        beyond_noise=below | above,
        equivalent=no_loss & no_gain,
        not_worse=no_loss,
        worse=below & matters,
        better=above & matters,
    )


def right_or_wrong(lost: Counts, gained: Counts, items: Counts, level: float) -> ItemEstimate:
    """Tango's score interval (1998), and McNemar's exact test."""
    gap, changed = (gained - lost) / items, lost + gained
    pvalue = np.minimum(2 * special.bdtr(np.minimum(lost, gained), changed, 0.5), 1)
    low, high = -_tango_upper(gained, lost, items, level), _tango_upper(lost, gained, items, level)
    return ItemEstimate(
        gap=gap,
        low=low,
        high=high,
        widest=(low, high),
        standard_error=np.sqrt((changed / items - gap**2) / items),
        pvalue=pvalue,
        changed=changed,
        jump=1 / items,
        test_agrees=pvalue <= level,
    )


def _tango_upper(lost: Counts, gained: Counts, n: Counts, level: float) -> Floats:
    """By bisection, since the score statistic falls as the supposed gap rises."""
    inside, outside = (gained - lost) / n, np.ones(len(lost))
    for _ in range(55):
        gap = (inside + outside) / 2
        linear = -gained - lost + (2 * n - gained + lost) * gap
        root = np.sqrt(np.maximum(linear**2 + 8 * n * lost * gap * (1 - gap), 0))
        variance = np.maximum((root - linear) / 2 + n * gap * (1 - gap), 0)
        holds = gained - lost - n * gap >= special.ndtri(level / 2) * np.sqrt(variance)
        inside, outside = np.where(holds, gap, inside), np.where(holds, outside, gap)
    return inside


@np.errstate(invalid="ignore", divide="ignore", over="ignore")
def mean_of_items(
    baseline: Floats, variant: Floats, level: float, weights: Floats | None = None
) -> ItemEstimate:
    """A sign-flip test of the mean or weighted mean.

    The margin must also clear a paired t interval, which is widened for skew, or where few items
    carry the gap.
    """
    n = baseline.shape[1]
    shares = np.ones((1, n)) if weights is None else weights
    shares = shares / shares.sum(1, keepdims=True)
    differs = _differs(baseline, variant)
    gaps = np.where(differs, variant - baseline, 0)
    gap, effective = (shares * gaps).sum(1), 1 / (shares**2).sum(1)
    parts = shares * (gaps - gap[:, None])
    squares = parts**2
    variance = squares.sum(1) * effective / (effective - 1)
    error, quantile = np.sqrt(variance), -special.stdtrit(effective - 1, level / 2)

    # An item that has not changed yet may change by as much as the scores range.
    scale = np.maximum(baseline, variant).max(1, initial=0)
    scale -= np.minimum(baseline, variant).min(1, initial=0)
    carrying = squares.sum(1) ** 2 / (squares**2).sum(1)
    jump = np.where(carrying < min(_ENOUGH_CHANGED, n / 10), np.sqrt(squares.max(1)), 0)
    changed = differs.sum(1)
    jump = np.where(few_changed(changed, n), np.maximum(jump, scale / effective), jump)
    half = widened(quantile * error, jump, level)
    skew = np.where(jump, 0, johnson((squares * parts).sum(1), variance, quantile))
    wide = gap - half + np.minimum(skew, 0), gap + half + np.maximum(skew, 0)
    low, high, pvalue = sign_flips(gaps, shares, level)
    low, high = np.where(np.isinf(low), wide[0], low), np.where(np.isinf(high), wide[1], high)
    return ItemEstimate(
        gap=gap,
        low=low,
        high=high,
        widest=(np.minimum(low, wide[0]), np.maximum(high, wide[1])),
        standard_error=error,
        pvalue=pvalue,
        changed=changed,
        jump=jump,
        test_agrees=pvalue <= level,
    )


def statistic_of_items(
    baseline: Floats, variant: Floats, statistic: Statistic, level: float
) -> ItemEstimate:
    """A paired bootstrap of a score of the whole set, and a test that exchanges the arms' items.

    This takes one trial, with a row an item.
    """
    n, rng = len(baseline), np.random.default_rng(0)
    changed = np.flatnonzero(_differs(baseline.reshape(1, -1), variant.reshape(1, -1)))
    changed = np.unique(changed // baseline[0].size)
    score = statistic(baseline)
    gap = statistic(variant) - score if len(changed) else 0.0
    error, reach, pvalue = 0.0, np.zeros(2), 1.0
    if len(changed):
        pvalue = _exchanges(baseline, variant, changed, statistic, level)
        resampled = scipy.stats.bootstrap(
            (np.arange(n),),
            lambda picked: statistic(variant[picked]) - statistic(baseline[picked]),
            n_resamples=_RESAMPLES,
            batch=max(1, 1_000_000 // n),
            vectorized=False,
            confidence_level=1 - level,
            method="percentile",
            rng=rng,
        )
        # Percentiles are rough in a far tail, and too near with few items.
        error, ends = resampled.standard_error, np.array(resampled.confidence_interval)
        reach = np.maximum((ends - gap) * [-1, 1], -special.stdtrit(n - 1, level / 2) * error)

    def effect(item: int, scores: Floats) -> float:
        altered = baseline.copy()
        altered[item] = scores
        return abs(statistic(altered) - score)

    effects = [effect(item, variant[item]) for item in rng.permutation(changed)[:_PROBES]]
    if few_changed(np.array(len(changed)), n):  # any item may yet score as another does
        effects += [effect(i, baseline[j]) for i, j in rng.integers(n, size=(_PROBES, 2))]
        effects.append(abs(score) / n)
    jump = np.array([np.nanmax(effects)])
    below, above = widened(reach, jump, level)
    return ItemEstimate(
        gap=np.array([gap]),
        low=np.array([gap - reach[0]]),
        high=np.array([gap + reach[1]]),
        widest=(np.array([gap - below]), np.array([gap + above])),
        standard_error=np.array([error]),
        pvalue=np.array([pvalue]),
        changed=np.array([len(changed)]),
        jump=jump,
        test_agrees=np.array([pvalue <= level]),
    )


def _exchanges(
    baseline: Floats, variant: Floats, changed: Counts, statistic: Statistic, level: float
) -> float:
    """The sign-flip test for any score: each changed item trades arms with a chance of one half."""
    rng, count = np.random.default_rng(0), max(_RESAMPLES // 2, math.ceil(10 / level)) - 1
    size, as_large = abs(statistic(variant) - statistic(baseline)) * (1 - 1e-9), 1
    for _ in range(count):
        traded = changed[rng.random(len(changed)) < 0.5]
        old, new = baseline.copy(), variant.copy()
        old[traded], new[traded] = variant[traded], baseline[traded]
        as_large += abs(statistic(new) - statistic(old)) >= size
    return as_large / (count + 1)


def few_changed(changed: Counts, items: int) -> Flags:
    """Too few to show how large a change can be."""
    few: Flags = changed < max(10, min(_ENOUGH_CHANGED, 2 * items / 3))
    return few


def widened(half_width: Floats, jump: Floats, level: float) -> Floats:
    """As in Wilson's interval: a larger true gap means more jumps, and so a larger variance."""
    shift = special.ndtri(level / 2) ** 2 * jump / 2
    wider: Floats = shift + np.hypot(shift, half_width)
    return wider


def _differs(baseline: Floats, variant: Floats) -> Flags:
    tolerance = np.minimum(rows.rounding(baseline), rows.rounding(variant))
    differs: Flags = np.abs(variant - baseline) > tolerance * np.abs(baseline)
    return differs

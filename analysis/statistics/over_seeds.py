"""The rule over seeds, applied to one trial, with the figures that go beside its verdict."""

import math
from dataclasses import replace

import numpy as np
from scipy import special

from ..tensors.distances import finite
from . import rule
from .comparison import ArmSummary, Comparison, Labels, Support, Verdict, ordered
from .design import Design
from .interval import MIN_SEEDS, Estimate
from .rows import Floats
from .rule import Decision
from .stopping import anytime_multiplier
from .supporting import supporting_figures
from .warnings import warnings_for

_GUARDS = (
    "few_seeds",
    "rough_margin",
    "coarse",
    "fails_more",
    "fails_beyond_noise",
    "margin_below_precision",
    "skewed",
)


def judge_seeds(
    baseline: Floats, variant: Floats, design: Design, labels: Labels, support: Support | None
) -> Comparison:
    decision = rule.decide(
        design.sign * baseline[None],
        design.sign * variant[None],
        level=design.level,
        margin=design.margin,
        paired=design.paired,
        step=design.step,
        precision=design.precision,
        complete=not design.missing_runs,
        doubted=bool(design.doubt),
    )
    estimate = decision.estimate.allowing_for_skew() if decision.skewed[0] else decision.estimate
    verdict = Verdict.first_of(decision.worse[0], decision.better[0], decision.equivalent[0])
    arms = (
        ArmSummary.of(baseline, collapsed=int(decision.baseline_collapsed.sum())),
        ArmSummary.of(variant, collapsed=int(decision.variant_collapsed.sum())),
    )
    guards = [guard for guard in _GUARDS if getattr(decision, guard)[0]]
    method = "paired t interval" if design.paired else "Welch's t interval"
    if estimate.borrows_spread[0]:
        method, guards = "t interval from one arm's spread", [*guards, "borrows_spread"]
    method = f"group-sequential {method}" if design.look else method
    comparison = replace(
        Comparison.undecided(design, labels, method, int(estimate.seeds[0]), arms),
        verdict=verdict,
        beyond_noise=bool(decision.beyond_noise[0]),
        not_worse=bool(decision.not_worse[0]),
        gap=finite(design.sign * estimate.gap[0]),
        interval=_interval(estimate, design.sign),
        margin=finite(decision.margin[0]),
        pvalue=_pvalue(estimate),
        guards=tuple(guards),
        support=support or supporting_figures(baseline, variant, paired=design.paired),
        identical=bool(decision.identical[0]),
        step=design.step or (finite(decision.step[0]) or None if estimate.tied[0] else None),
        test_items=design.test_items,
        seeds_needed=_seeds_needed(decision, design) if verdict is Verdict.INCONCLUSIVE else None,
        interval_without_collapses=(
            _interval(decision.without_collapses, design.sign)
            if any(arm.collapsed for arm in arms)
            else None
        ),
        anytime_interval=_anytime(estimate, design) if design.extends_seeds else None,
        stopped_early=design.stopped_early,
        planned_seeds=design.max_seeds,
    )
    return replace(comparison, warnings=warnings_for(comparison, design, baseline, variant))


def _seeds_needed(decision: Decision, design: Design) -> int | None:
    """The seeds that would decide it four times in five, were the estimates true."""
    estimate, level = decision.estimate, design.alpha / design.comparisons
    seeds, gap, margin = int(estimate.seeds[0]), abs(estimate.gap[0]), decision.margin[0]
    if seeds < 2 or design.missing_runs or design.doubt or decision.fails_more[0]:
        return None
    sizes = np.unique(np.geomspace(max(seeds + 1, MIN_SEEDS), 1e7, 1500).round())
    shrink, ties = seeds / sizes, estimate.tie_allowance[0]
    error = np.sqrt(max(estimate.standard_error[0] ** 2 - ties, 0) * shrink + ties * shrink**2)
    quantile = -special.stdtrit(sizes - 1, level / 2)
    factor, slack, least = 1 + special.ndtri(0.8) / quantile, np.zeros_like(sizes), 0
    if design.margin is None:
        slack = margin * (1 - rule.sd_lower_limit(sizes - 1, level))
        least = rule.MIN_SEEDS_DEFAULT_MARGIN
    if decision.coarse[0]:
        least = max(least, rule.MIN_SEEDS_COARSE)
    inside = gap + factor * np.hypot(quantile * error, slack) < margin
    inside &= (sizes >= least) & ~decision.margin_below_precision[0]
    reach = factor * quantile * error
    enough = sizes[inside | ((reach < gap) & ~(gap + reach < margin))]
    return int(enough[0]) if len(enough) else None


def _anytime(estimate: Estimate, design: Design) -> tuple[float, float] | None:
    seeds, gap = max(int(estimate.seeds[0]), 1), estimate.gap[0]
    multiplier = anytime_multiplier(seeds, design.alpha / design.comparisons)
    if math.isinf(multiplier):
        return None
    half = multiplier * estimate.standard_error[0]
    return ordered(design.sign * (gap - half), design.sign * (gap + half))


def _interval(estimate: Estimate, sign: int) -> tuple[float, float] | None:
    return ordered(sign * estimate.low[0], sign * estimate.high[0])


def _pvalue(estimate: Estimate) -> float | None:
    gap, error = estimate.gap[0], estimate.standard_error[0]
    if error == 0:
        return float(gap == 0)
    return finite(2 * special.stdtr(estimate.degrees_of_freedom[0], -abs(gap) / error))

"""One comparison: check the scores, apply the rule, and gather the figures."""

import math
from collections.abc import Iterable
from dataclasses import replace

import numpy as np
from scipy import special

from ..errors import InputError
from . import rule
from .comparison import ArmSummary, Comparison, Labels, Support, Verdict
from .design import Design
from .rule import Decision, Estimate, Floats
from .stopping import anytime_multiplier
from .support import supporting_figures
from .unit import Unit
from .warnings import warnings_for

_GUARDS = (
    "few_seeds",
    "rough_margin",
    "coarse",
    "fails_more",
    "fails_beyond_noise",
    "margin_below_precision",
)


def compare(
    baseline_scores: Iterable[float],
    variant_scores: Iterable[float],
    *,
    margin: float | None = None,
    alpha: float = 0.05,
    paired: bool = True,
    lower_is_better: bool = False,
    comparisons: int = 1,
    metric: str = "score",
) -> Comparison:
    """Decide whether a variant's scores differ from the baseline's beyond seed noise.

    With `paired`, the two hold the same seeds in the same order; otherwise Welch's interval is
    used. NaN or infinity marks a run that diverged. `margin` is the gap that matters, in the
    metric's units, and defaults to one SD of the baseline's scores. `comparisons` is the number
    of comparisons that share `alpha`. Raises `ValueError` on bad input.
    """
    if not isinstance(comparisons, int) or comparisons < 1:
        raise InputError(f"comparisons={comparisons!r} must be a whole number, 1 or more.")
    baseline = _as_scores(baseline_scores, "baseline_scores")
    variant = _as_scores(variant_scores, "variant_scores")
    if paired and len(baseline) != len(variant):
        raise InputError(
            f"Paired scores need the same seeds in both arms, but there are {len(baseline)} and "
            f"{len(variant)}. Pass paired=False for unrelated runs."
        )
    design = Design(
        margin=margin, alpha=alpha, comparisons=comparisons, paired=paired,
        lower_is_better=lower_is_better,
    )  # fmt: skip
    return judge(baseline, variant, design, Labels(metric=metric))


def judge(
    baseline: Floats,
    variant: Floats,
    design: Design,
    labels: Labels,
    support: Support | None = None,
) -> Comparison:
    """`compare` for checked scores. `support` may be given if it is known for these very scores."""
    decision = rule.decide(
        design.sign * baseline[None],
        design.sign * variant[None],
        level=design.level,
        # The spread over test items is no yardstick: it is nearly 0.5 for any accuracy.
        margin=math.nan
        if design.margin is None and design.unit is not Unit.SEED
        else design.margin,
        paired=design.paired,
        step=design.step,
        precision=design.precision,
        complete=not design.missing_runs,
    )
    estimate = decision.estimate
    verdict = next(
        (v for v in Verdict if v is not Verdict.INCONCLUSIVE and getattr(decision, v.value)[0]),
        Verdict.INCONCLUSIVE,
    )
    arms = (
        _summary(baseline, decision.baseline_collapsed[0]),
        _summary(variant, decision.variant_collapsed[0]),
    )
    step_unknown = decision.coarse[0] and not design.test_items
    method = "paired t interval" if design.paired else "Welch's t interval"
    comparison = Comparison(
        labels=replace(labels, unit=design.unit.value),
        verdict=verdict,
        beyond_noise=bool(decision.beyond_noise[0]),
        not_worse=bool(decision.not_worse[0]),
        gap=_finite(design.sign * estimate.gap[0]),
        interval=_interval(estimate, design.sign),
        confidence_level=1 - design.alpha / design.comparisons,
        margin=_finite(decision.margin[0]),
        margin_is_default=design.margin is None,
        pvalue=_pvalue(estimate),
        seeds=int(estimate.seeds[0]),
        paired=design.paired,
        lower_is_better=design.lower_is_better,
        method=f"group-sequential {method}" if design.look else method,
        guards=tuple(guard for guard in _GUARDS if getattr(decision, guard)[0]),
        baseline_scores=arms[0],
        variant_scores=arms[1],
        support=support or supporting_figures(baseline, variant, paired=design.paired),
        step=design.step or (_finite(decision.step[0]) or None if step_unknown else None),
        test_items=design.test_items,
        seeds_needed=_seeds_needed(decision, design) if verdict is Verdict.INCONCLUSIVE else None,
        interval_without_collapses=(
            _interval(decision.without_collapses, design.sign)
            if any(arm.collapsed for arm in arms)
            else None
        ),
        anytime_interval=_anytime(estimate, design) if design.extends_seeds else None,
        stopped_early=design.stopped_early,
        missing_runs=design.missing_runs,
    )
    return replace(comparison, warnings=tuple(warnings_for(comparison, design)))


def _seeds_needed(decision: Decision, design: Design) -> int | None:
    """The seeds that would decide it four times in five, were the estimates true."""
    estimate = decision.estimate
    seeds, gap = int(estimate.seeds[0]), abs(estimate.gap[0])
    if seeds < 2 or design.missing_runs or decision.fails_more[0]:
        return None
    sd = estimate.standard_error[0] * math.sqrt(seeds)
    sizes = np.unique(np.geomspace(max(seeds + 1, rule.MIN_SEEDS), 1e7, 1500).round())
    quantile = -special.stdtrit(sizes - 1, design.alpha / design.comparisons / 2)
    reach = (quantile + special.ndtri(0.8)) * sd / np.sqrt(sizes)
    least = max(
        rule.MIN_SEEDS_COARSE * decision.coarse[0],
        rule.MIN_SEEDS_DEFAULT_MARGIN * decision.rough_margin[0],
    )
    inside = (gap + reach < decision.margin[0]) & ~decision.margin_below_precision[0]
    enough = sizes[(reach < gap) | (inside & (sizes >= least))]
    return int(enough[0]) if len(enough) else None


def _anytime(estimate: Estimate, design: Design) -> tuple[float, float] | None:
    multiplier = anytime_multiplier(
        max(int(estimate.seeds[0]), 1), design.alpha / design.comparisons
    )
    if math.isinf(multiplier):
        return None
    half = multiplier * estimate.standard_error
    return _interval(
        replace(estimate, low=estimate.gap - half, high=estimate.gap + half), design.sign
    )


def _interval(estimate: Estimate, sign: int) -> tuple[float, float] | None:
    low, high = _finite(sign * estimate.low[0]), _finite(sign * estimate.high[0])
    return None if low is None or high is None else (min(low, high), max(low, high))


def _pvalue(estimate: Estimate) -> float | None:
    gap, error = estimate.gap[0], estimate.standard_error[0]
    if error == 0:
        return float(gap == 0)
    return _finite(2 * special.stdtr(estimate.degrees_of_freedom[0], -abs(gap) / error))


def _summary(scores: Floats, collapsed: rule.Flags) -> ArmSummary:
    finite = scores[np.isfinite(scores)]
    with np.errstate(over="ignore", invalid="ignore"):
        return ArmSummary(
            runs=len(scores),
            mean=_finite(finite.mean()) if len(finite) else None,
            sd=_finite(finite.std(ddof=1)) if len(finite) > 1 else None,
            diverged=len(scores) - len(finite),
            collapsed=int(collapsed.sum()),
        )


def _finite(value: float) -> float | None:
    return float(value) + 0.0 if math.isfinite(value) else None  # adding 0 turns -0.0 into 0.0


def _as_scores(values: Iterable[float], name: str) -> Floats:
    problem = f"{name} must be a flat sequence of one or more numbers"
    if isinstance(values, str | bytes | dict | set):
        raise InputError(f"{problem}, not a {type(values).__name__}.")
    try:
        scores = np.array([float(value) for value in values])
    except (TypeError, ValueError) as error:
        raise InputError(f"{problem}: {error}") from None
    if not len(scores):
        raise InputError(f"{problem}, but it is empty.")
    return scores

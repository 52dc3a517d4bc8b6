"""The rule for one score of a whole test set in each arm. It has no interval."""

import math
from dataclasses import replace

from .comparison import ONE_SET, ArmSummary, Comparison, Labels, Support, Verdict, finite
from .design import Design
from .rows import Floats
from .warnings import warnings_for

_LAST_BITS = 1e-9


def judge_set(baseline: Floats, variant: Floats, design: Design, labels: Labels) -> Comparison:
    """Each arm has one score, or none. The gap is known to `design.precision`, either way."""
    old, new = ArmSummary.of(baseline), ArmSummary.of(variant)
    gap = None if old.mean is None or new.mean is None else finite(new.mean - old.mean)
    margin = math.nan if design.margin is None else design.margin
    gain = math.nan if gap is None else design.sign * gap
    # A loss of just the margin is no pass, whichever way its last bits fall.
    low, high = gain - design.precision, gain + design.precision
    edge = margin * (1 - _LAST_BITS)
    harmless = not (design.doubt or design.missing_runs)
    broke = bool(new.diverged and old.mean is not None)
    verdicts = {
        Verdict.WORSE: broke or high <= -edge,
        Verdict.BETTER: harmless and low >= edge,
        Verdict.EQUIVALENT: harmless and -edge < low and high < edge,
    }
    verdict = next((v for v in verdicts if verdicts[v]), Verdict.INCONCLUSIVE)
    too_coarse = abs(abs(gain) - margin) <= design.precision and verdict is Verdict.INCONCLUSIVE
    guards = {"fails_more": broke, "margin_below_precision": too_coarse}
    comparison = Comparison(
        labels=replace(labels, unit=design.unit.value),
        verdict=verdict,
        beyond_noise=False,
        not_worse=harmless and -edge < low,
        gap=gap,
        interval=None,
        confidence_level=1 - design.alpha / design.comparisons,
        margin=design.margin,
        margin_is_default=design.margin is None,
        pvalue=None,
        seeds=1,
        paired=True,
        lower_is_better=design.lower_is_better,
        method=ONE_SET,
        guards=tuple(guard for guard, acts in guards.items() if acts),
        baseline_scores=old,
        variant_scores=new,
        support=Support(),
        identical=gap == 0,
        missing_runs=design.missing_runs,
    )
    return replace(comparison, warnings=warnings_for(comparison, design, baseline, variant))

"""The rule for one score of a whole test set in each arm. It has no interval."""

import math
from dataclasses import replace

from .comparison import ONE_SET, ArmSummary, Comparison, Labels, Verdict
from .design import Design
from .rows import Floats
from .warnings import warnings_for

_LAST_BITS = 1e-9


def judge_set(baseline: Floats, variant: Floats, design: Design, labels: Labels) -> Comparison:
    """Each arm has one score, or none. The gap is known to `design.precision`, either way."""
    old, new = ArmSummary.of(baseline), ArmSummary.of(variant)
    known = Comparison.undecided(design, labels, ONE_SET, 1, (old, new))
    gap = known.gap
    margin = math.nan if design.margin is None else design.margin
    gain = math.nan if gap is None else design.sign * gap
    # A loss of just the margin is no pass, whichever way its last bits fall.
    low, high = gain - design.precision, gain + design.precision
    edge = margin * (1 - _LAST_BITS)
    harmless = not (design.doubt or design.missing_runs)
    broke = bool(new.diverged and old.mean is not None)
    verdict = Verdict.first_of(
        worse=broke or high <= -edge,
        better=harmless and low >= edge,
        equivalent=harmless and -edge < low and high < edge,
    )
    too_coarse = abs(abs(gain) - margin) <= design.precision and verdict is Verdict.INCONCLUSIVE
    guards = {"fails_more": broke, "margin_below_precision": too_coarse}
    comparison = replace(
        known,
        verdict=verdict,
        not_worse=harmless and -edge < low,
        guards=tuple(guard for guard, acts in guards.items() if acts),
        identical=gap == 0,
    )
    return replace(comparison, warnings=warnings_for(comparison, design, baseline, variant))

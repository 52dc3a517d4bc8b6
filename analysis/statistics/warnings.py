"""Each guard that acts on a comparison, and each other doubt about it, in words."""

import math
from collections.abc import Iterator

from . import rule, wording
from .comparison import Comparison
from .design import Design
from .unit import Unit


def warnings_for(c: Comparison, design: Design) -> Iterator[str]:
    unit, over_items = c.labels.unit, design.unit is Unit.TEST_ITEM
    if c.missing_runs:
        yield (
            f"Partial: {c.missing_runs} planned runs are missing, so it cannot be equivalent or "
            "better, and would fail a require check."
        )
    if "few_seeds" in c.guards:
        yield f"Few {unit}s: a verdict needs {rule.MIN_SEEDS} or more with finite scores."
    elif "rough_margin" in c.guards:
        yield (
            f"Few seeds: under {rule.MIN_SEEDS_DEFAULT_MARGIN}, the spread is too rough a margin "
            "to call anything equivalent."
        )
    if "coarse" in c.guards:
        yield (
            f"Coarse scores: a third or more of the {'gaps' if c.paired else 'scores'} are equal, "
            f"so equivalent and not_worse need {rule.MIN_SEEDS_COARSE} {unit}s."
        )
    if over_items:
        yield "The interval is over test items, not seeds: it is about these weights alone."
    if c.margin is None and over_items:
        yield f"Over {unit}s there is no default margin: set margin to the gap that matters."
    elif c.margin is None and c.seeds > 1:
        yield "The baseline's scores do not vary, so there is no default margin: set margin."
    if c.step and c.margin and c.step > c.margin:
        yield f"The score's step ({wording.number(c.step)}) is larger than the margin."
    if "margin_below_precision" in c.guards and over_items:
        yield (
            f"{c.seeds} {unit}s can hide a loss of {design.precision:.2g}, which is more than the "
            "margin, so it cannot be equivalent or not_worse."
        )
    elif "margin_below_precision" in c.guards:
        yield (
            f"The score is printed to {design.precision:g}, more coarsely than the margin, so it "
            "cannot be equivalent or not_worse. Print more digits."
        )
    old, new = c.baseline_scores, c.variant_scores
    if old.diverged or new.diverged:
        yield (
            f"Divergence: {new.diverged} of {new.runs} variant runs and {old.diverged} of "
            f"{old.runs} baseline runs were not finite. The interval leaves them out."
        )
    if old.collapsed or new.collapsed:
        without = c.interval_without_collapses
        yield (
            f"Collapses: {new.collapsed} variant and {old.collapsed} baseline runs scored far "
            "worse than the rest of their arm."
        ) + (
            f" Without them the interval is {wording.span(without)}; equivalent needs both "
            "intervals inside the margin."
            if without
            else ""
        )
    if "fails_more" in c.guards:
        yield (
            "The variant fails more often than the baseline, so it cannot be equivalent or better."
        )
    skew = c.support.skew
    if skew is not None and abs(skew) > max(1, 2 * math.sqrt(6 / c.seeds)):
        yield (
            f"The gaps are strongly skewed ({skew:+.1f}), so false alarms are likelier than alpha."
        )
    if design.extends_seeds:
        anytime = wording.span(c.anytime_interval) if c.anytime_interval else "still unbounded"
        yield (
            f"This trial extends one of {design.extends_seeds} seeds. If that verdict led you to "
            f"add seeds, go by the anytime-valid interval: {anytime}."
        )

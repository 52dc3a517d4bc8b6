"""Each guard that acts on a comparison, and each other doubt about it, in words."""

import math
from collections.abc import Iterator

import numpy as np

from . import rule, wording
from .comparison import Comparison
from .design import Design
from .interval import MIN_SEEDS
from .rows import Floats

DOUBTFUL_MARGIN = 0.1
"""From here on, a margin for scores between 0 and 1 was more likely meant in points."""


def warnings_for(
    c: Comparison, design: Design, baseline: Floats, variant: Floats
) -> tuple[str, ...]:
    scores = np.concatenate([baseline, variant])
    if design.statistic:
        scores = np.array([c.baseline_scores.mean, c.variant_scores.mean], float)
    scores = scores[np.isfinite(scores)]
    if c.is_of_one_set:
        return (*_in_any_unit(c, design, scores), *_over_a_set(c, design))
    own = _over_items(c) if c.items else _over_seeds(c, design, scores)
    return (*_in_any_unit(c, design, scores), *own)


def _in_any_unit(c: Comparison, design: Design, scores: Floats) -> Iterator[str]:
    margin = 0 if design.converted_margin else design.margin or 0
    if margin >= DOUBTFUL_MARGIN and len(scores) and 0 <= scores.min() <= scores.max() <= 1:
        yield (
            f"The scores are fractions, so the margin of {margin:g} is {100 * margin:g} percentage "
            f"points. If you meant {margin:g} points, the margin is {margin / 100:g}."
        )
    if c.missing_runs:
        what = "scores of items" if c.items else "planned runs"
        yield (
            f"Partial: {c.missing_runs} {what} are missing, so it cannot be equivalent or "
            "better, and would fail a require check."
        )
    if design.doubt and c.verdict != "worse":
        yield design.doubt
    if "skewed" in c.guards:
        yield "Skewed gaps: the interval is widened on their long side, which decides the result."
    if "fails_more" in c.guards and not c.is_of_one_set:
        yield (
            "The variant fails more often than the baseline, so it cannot be equivalent or better."
        )


def _over_a_set(c: Comparison, design: Design) -> Iterator[str]:
    if c.margin is None and c.gap is not None:
        yield "An evaluation has no default margin: set margin to the gap that matters."
    if "margin_below_precision" in c.guards:
        yield (
            f"The score is printed to {design.precision:g}, too coarsely to tell on which side of "
            "the margin the gap lies. Print more digits."
        )


def _over_items(c: Comparison) -> Iterator[str]:
    yield "The interval is over test items, so it is about these weights alone, not retraining."
    if c.margin is None:
        yield "Over test items there is no default margin: set margin to the gap that matters."
    if c.margin and c.interval and c.margin_interval:
        if max(map(abs, c.interval)) < c.margin <= max(map(abs, c.margin_interval)):
            yield (
                "Few items carry the gap, and another test set may have more like them. Allowing "
                f"for those, the gap is {wording.span(c.margin_interval)}, which does not "
                "rule out the margin."
            )
    if "exact_test" in c.guards:
        yield (
            f"The interval excludes zero, but an exact test (p = {c.pvalue:.3g}) finds too few "
            "changed items to call the gap real."
        )
    old, new = c.baseline_scores, c.variant_scores
    if old.diverged or new.diverged:
        yield (
            f"The variant's score is not finite on {new.diverged} of {new.runs} items, and the "
            f"baseline's on {old.diverged}. The interval leaves those items out."
        )


def _over_seeds(c: Comparison, design: Design, scores: Floats) -> Iterator[str]:
    is_too_rough = "rough_margin" in c.guards and c.verdict == "inconclusive"
    if "borrows_spread" in c.guards:
        yield (
            f"Few runs: the arm with only {c.seeds} is taken to vary as the other does. That can "
            f"show a large gap, but equivalent needs {MIN_SEEDS} or more runs of each."
        )
    elif "few_seeds" in c.guards:
        yield (
            f"Few seeds: a verdict needs {MIN_SEEDS} with finite scores. If you set margin, "
            f"{rule.MIN_SEEDS_LARGE_GAP} can show a gap that is far larger than it."
        )
    elif is_too_rough and c.seeds < rule.MIN_SEEDS_DEFAULT_MARGIN:
        yield (
            f"Few seeds: equivalent needs {rule.MIN_SEEDS_DEFAULT_MARGIN} seeds, or {MIN_SEEDS} "
            "if you set margin."
        )
    elif is_too_rough:
        yield (
            "The default margin is itself an estimate, and the interval comes too near it to be "
            "called equivalent. Set margin."
        )
    if "coarse" in c.guards or (len(scores) > 2 and not np.ptp(scores)):
        needs = f" With such scores, equivalent and not_worse need {rule.MIN_SEEDS_COARSE} seeds."
        yield (
            f"Every run scored {scores[0]:.6g}. The model may not have learnt anything, or the "
            f"score may be too coarse to show a gap.{needs * ('coarse' in c.guards)}"
        )
    if len(scores) >= 100 and np.isin(scores, (0, 1)).all():
        yield (
            "Every score is 0 or 1. If these are test items and not runs, pass --items, or "
            "items=True in Python."
        )
    if c.margin is None and c.seeds > 1:
        yield "The baseline's scores do not vary, so there is no default margin: set margin."
    if c.step and c.margin and c.step > c.margin:
        yield f"The score's step ({wording.number(c.step)}) is larger than the margin."
    if "margin_below_precision" in c.guards:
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
            "worse than the rest of both arms."
        ) + (
            f" Without them the interval is {wording.span(without)}; equivalent needs both "
            "intervals inside the margin."
            if without
            else ""
        )
    skew = c.support.skew
    is_clear = c.not_worse and c.interval and 4 * max(map(abs, c.interval)) < (c.margin or 0)
    if skew is not None and not is_clear and abs(skew) > max(1, 2 * math.sqrt(6 / c.seeds)):
        yield (
            f"The gaps are strongly skewed ({skew:+.1f}): a few seeds differ far more than the "
            "rest. The verdict allows for that, but is a little less sure than its interval says."
        )
    if design.extends_seeds:
        anytime = wording.span(c.anytime_interval) if c.anytime_interval else "still unbounded"
        yield (
            f"This trial extends one of {design.extends_seeds} seeds. Adding seeds until a verdict "
            "appears makes a false one likelier. If you did so, go by the anytime-valid interval, "
            f"which allows for it: {anytime}."
        )

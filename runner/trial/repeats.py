"""Running an evaluation's baseline on other seeds, and withholding a verdict that those move."""

import math
import re
from collections.abc import Sequence
from dataclasses import replace

from runner.analysis.outputs.figures import ROUNDING
from runner.analysis.statistics.comparison import Comparison, Verdict
from runner.instrument.spec import SAMPLES
from runner.store.results import Result
from runner.tasks.interface import PairedRuns, Review

MOST_REPEATS = 3
OF_CLASSES = re.compile(
    r"acc|top.?\d|f1|iou|dice|perplexity|ppl|auc|precision|recall|entropy", re.I
)
_MATERIAL = 0.25
"""The share of the margin by which another seed may move the baseline's score."""


def why_repeat(runs: PairedRuns, found: Review) -> str | None:
    """It completes "because ..."."""
    if not runs.baseline or runs.baseline[0].score is None:
        return None
    if found.draws:
        return f"the code draws random numbers ({found.draws})"
    outputs = runs.variant[0].outputs
    if outputs and (outputs.reordered or outputs.unmatched):
        return "the arms did not get the same inputs in the same order"
    return None


def needs_another(old: Result, repeats: Sequence[Result], why: str, margin: float | None) -> bool:
    """Where the seed changes anything, one score near the first may be luck."""
    if not repeats:
        return True
    moved, outputs = max(_moved(old, repeat) for repeat in repeats), repeats[0].outputs
    if len(repeats) == MOST_REPEATS or not margin or moved > _MATERIAL * margin:
        return False
    differs = outputs and (
        outputs.unmatched or (outputs.error and outputs.error.relative > ROUNDING)
    )
    return bool(moved or differs or SAMPLES in why)


def after_the_repeats(
    c: Comparison, why: str, old: Result, new: Result, repeats: Sequence[Result]
) -> Comparison:
    opening = f"{why[0].upper()}{why[1:]}"
    furthest = max(repeats, key=lambda repeat: _moved(old, repeat), default=None)
    if furthest is None or furthest.score is None:
        return withheld(c, f"{opening}, and the baseline gave no score on another seed.")
    again = furthest.outputs
    score = "the same" if furthest.score == old.score else f"{furthest.score:g}, not {old.score:g}"
    finding = f"{opening}, and on another seed the baseline scored {score}"
    if again and again.changed and not again.assumed:
        finding += f", with {again.changed} predictions changed"
    gap = abs(c.gap or 0)
    limit = _MATERIAL * (c.margin or gap)
    if c.margin and not c.interval:
        limit = min(limit, abs(gap - c.margin) / 2)
    unseeded = new.outputs and new.outputs.unmatched and again and again.unmatched
    if unseeded or _moved(old, furthest) > limit:
        return withheld(c, f"{finding}. Turn dropout and sampling off, and fix the test items.")
    if c.margin and needs_another(old, repeats, why, c.margin):
        return withheld(c, f"{opening}, and the baseline's runs on other seeds are not all there.")
    return replace(c, warnings=(*c.warnings, f"{finding}. So the verdict stands."))


def withheld(c: Comparison, why: str) -> Comparison:
    return replace(
        c,
        verdict=Verdict.INCONCLUSIVE,
        beyond_noise=False,
        not_worse=False,
        seeds_needed=None,
        guards=(*c.guards, "withheld"),
        caveats=(why, *c.caveats),
    )


def _moved(old: Result, repeat: Result) -> float:
    """Equal scores may be luck: each changed prediction could be a step up or down."""
    if old.score is None or repeat.score is None:
        return math.inf
    moved, outputs = abs(repeat.score - old.score), repeat.outputs
    if outputs and outputs.changed and outputs.predictions and OF_CLASSES.search(old.metric):
        steps = math.sqrt(outputs.changed) / outputs.predictions
        moved = max(moved, steps * (100 if old.score > 1 else 1))
    return moved if moved > 1e-6 * abs(old.score) else 0

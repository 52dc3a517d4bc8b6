"""The verdict on a pair whose arms were each evaluated once, on fixed weights.

Where the code is random the baseline is repeated on other seeds, and a verdict that those move is
withheld.
"""

import math
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from runner.analysis.numerics.steps import StepDifference
from runner.analysis.outputs.changes import ROUNDING, OutputChanges
from runner.analysis.outputs.stages import with_scores
from runner.analysis.statistics.compare import judge, with_outputs
from runner.analysis.statistics.comparison import Comparison, Labels, Verdict
from runner.analysis.statistics.design import Design, Unit
from runner.analysis.statistics.same_items import ItemMatch, Sameness
from runner.store.results import Result, Status
from runner.tasks.interface import PairedRuns, Review
from runner.trial.item_scores import Judged, PairedScores, by_item_scores, by_statistic, by_top1

if TYPE_CHECKING:
    from runner.analysis.items.reading import ItemSet

_MOST_REPEATS = 3
_OF_CLASSES = re.compile(
    r"acc|top.?\d|f1|iou|dice|perplexity|ppl|auc|precision|recall|entropy", re.I
)
_OF_A_LOSS = re.compile(r"loss|perplexity|ppl|entropy|nll|bits|bpb", re.I)
_MATERIAL = 0.25
"""The share of the margin by which another seed may move the baseline's score."""
_PLAIN_ACCURACY = re.compile(r"((test|val\w*|eval|dev|top.?1)\W?_?)?acc(uracy)?|top.?1", re.I)


def judge_evaluation(
    runs: PairedRuns,
    found: Review,
    design: Design,
    labels: Labels,
    repeats: Sequence[Result],
    whole_set: "ItemSet | None",
    match: ItemMatch | None,
) -> Judged:
    """Raises `InputError` if the scores by item cannot be used.

    `whole_set` has both arms' items, if the score is a statistic of them.
    """
    if not runs.baseline:
        return _as_a_set([], design, labels)
    [old], [new] = runs.baseline, runs.variant
    outputs = _credible_outputs(old, new, found)
    differences: Sequence[StepDifference] = ()
    is_paired = not match or match.kind is not Sameness.OTHERS
    if outputs and outputs.by_order and match and match.kind is not Sameness.UNKNOWN:
        if not match.in_order:  # each item would be held against another
            differences, outputs = outputs.deployed.differences if outputs.deployed else (), None
        is_paired = is_paired and (match.in_order or not found.top1)
    if outputs and outputs.deployed and outputs.unseen:
        found = replace(found, top1=None)  # its predictions are not the largest outputs
    if outputs and outputs.broken:
        doubt = (
            f"On {outputs.broken} items the variant's outputs are not finite, or have another "
            "shape, so it is not called harmless."
        )
        design = replace(design, doubt=doubt)
    diverged = Status.DIVERGED in (old.status, new.status)
    judged = _over_items(old, new, found, whole_set, design, labels) if is_paired else None
    if judged:
        comparison, scores = judged
    else:
        same = outputs and outputs.identical and old.score == new.score
        precision = 0 if same else min(old.score_precision, new.score_precision)
        comparison, scores = _as_a_set([old, new], replace(design, precision=precision), labels)
        if is_paired and (whole_set or (old.item_scores and new.item_scores)):
            comparison = comparison.warned(
                f"The items do not give the reported {old.metric}, so it has no interval. Name the "
                "function that computes it from them with task.statistic, or their column with "
                "task.item_score."
            )
    comparison = comparison.warned(*(one.cause for one in differences))
    if diverged:
        errors = (f"{r.identity.variant}: {r.error}" for r in (old, new) if r.error)
        comparison = comparison.warned(*errors)
    if diverged and comparison.verdict is not Verdict.WORSE:
        comparison = comparison.withheld("An arm's outputs are not finite.")
    elif not diverged and (why := why_repeat(runs, found)):
        comparison = _after_the_repeats(comparison, why, found, old, new, repeats)
    return with_outputs(comparison, outputs) if outputs else comparison, scores


def _over_items(
    old: Result,
    new: Result,
    found: Review,
    whole_set: "ItemSet | None",
    design: Design,
    labels: Labels,
) -> Judged | None:
    """None if nothing gives the reported score item by item."""
    design = replace(design, unit=Unit.TEST_ITEM)
    if whole_set:
        return by_statistic(old, new, whole_set, design, labels)
    if old.item_scores and (new.item_scores or not found.draws):
        labels = replace(labels, metric=found.item_metric or labels.metric)
        reported = old.model_copy(update={"score": None}) if found.item_metric else old
        return by_item_scores(reported, new, design, labels)
    if found.top1 and Status.DIVERGED not in (old.status, new.status):
        return by_top1(old, new, found.top1, design, labels)
    return None


def _as_a_set(results: list[Result], design: Design, labels: Labels) -> Judged:
    old, new = (
        np.array(
            [r.score for r in arm if r.score is not None or r.status is Status.DIVERGED], float
        )
        for arm in (results[:1], results[1:])
    )
    return judge(old, new, replace(design, unit=Unit.TEST_SET), labels), PairedScores([], old, new)


def _credible_outputs(old: Result, new: Result, found: Review) -> OutputChanges | None:
    """The outputs' changes, less predictions that are a guess or that the scores contradict."""
    unit = max(old.score_precision, new.score_precision)
    outputs = new.outputs and with_scores(new.outputs, old.metric, old.score, new.score, unit)
    if outputs and _OF_A_LOSS.search(old.metric):  # the code makes no predictions of its own
        outputs = replace(outputs, may_have_changed=0)
    if (
        outputs is None
        or not outputs.predictions
        or found.top1
        or (outputs.deployed and outputs.unseen)
    ):
        return outputs
    note = "If the output holds scores of classes, set task.class_axis."
    if _is_more_than_they_explain(old, new, outputs) and not found.draws:
        note = (
            f"The {old.metric} moved by more than the {outputs.changed} changes of the largest "
            "output explain, so the code predicts in some other way."
        )
    elif not outputs.assumed or _OF_CLASSES.search(old.metric):
        return outputs
    errors = {name: replace(error, kl=None) for name, error in outputs.by_output.items()}
    worst = (replace(item, changed=None, baseline=None, variant=None) for item in outputs.worst)
    return replace(
        outputs,
        predictions=None,
        changed=0,
        may_have_changed=0,
        error=outputs.error and replace(outputs.error, kl=None),
        by_output=errors,
        worst=tuple(worst),
        notes=(note, *outputs.notes),
    )


def _is_more_than_they_explain(old: Result, new: Result, outputs: OutputChanges) -> bool:
    if old.score is None or new.score is None or not _PLAIN_ACCURACY.fullmatch(old.metric):
        return False
    if outputs.per != "item" or outputs.reordered or outputs.unmatched:
        return False
    gap = abs(new.score - old.score)
    if outputs.changed:
        gap -= max(old.score_precision, new.score_precision, 1e-6)
    return (
        gap / (100 if old.score > 1 else 1)
        > 2 * outputs.changed / (outputs.predictions or 1) + 1e-6
    )


def why_repeat(runs: PairedRuns, found: Review) -> str | None:
    """Why the baseline must run on another seed, if it must. It completes "because ..."."""
    if not runs.baseline or runs.baseline[0].score is None:
        return None
    if found.draws:
        return f"the code draws random numbers ({found.draws})"
    outputs = runs.variant[0].outputs
    if outputs and (outputs.reordered or outputs.unmatched):
        return "the arms did not get the same inputs in the same order"
    return None


def needs_another(
    old: Result, repeats: Sequence[Result], found: Review, margin: float | None
) -> bool:
    """Where the seed changes anything, one score near the first may be luck."""
    if not repeats:
        return True
    moved, outputs = max(_moved(old, repeat) for repeat in repeats), repeats[0].outputs
    if len(repeats) == _MOST_REPEATS or not margin or moved > _MATERIAL * margin:
        return False
    differs = outputs and (
        outputs.unmatched or (outputs.error and outputs.error.relative > ROUNDING)
    )
    return bool(moved or differs or found.samples)


def _after_the_repeats(
    c: Comparison, why: str, found: Review, old: Result, new: Result, repeats: Sequence[Result]
) -> Comparison:
    opening = f"{why[0].upper()}{why[1:]}"
    furthest = max(repeats, key=lambda repeat: _moved(old, repeat), default=None)
    if furthest is None or furthest.score is None:
        return c.withheld(f"{opening}, and the baseline gave no score on another seed.")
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
        return c.withheld(f"{finding}. Turn dropout and sampling off, and fix the test items.")
    if c.margin and needs_another(old, repeats, found, c.margin):
        return c.withheld(f"{opening}, and the baseline's runs on other seeds are not all there.")
    return c.warned(f"{finding}. So the verdict stands.")


def _moved(old: Result, repeat: Result) -> float:
    """Equal scores may be luck: each changed prediction could be a step up or down."""
    if old.score is None or repeat.score is None:
        return math.inf
    moved, outputs = abs(repeat.score - old.score), repeat.outputs
    if outputs and outputs.changed and outputs.predictions and _OF_CLASSES.search(old.metric):
        steps = math.sqrt(outputs.changed) / outputs.predictions
        moved = max(moved, steps * (100 if old.score > 1 else 1))
    return moved if moved > 1e-6 * abs(old.score) else 0

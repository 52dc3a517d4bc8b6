"""The verdict on a pair whose arms were each evaluated once, on fixed weights."""

import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from runner.analysis.outputs.figures import OutputChanges
from runner.analysis.statistics.compare import judge
from runner.analysis.statistics.comparison import Labels, Verdict
from runner.analysis.statistics.design import Design
from runner.analysis.statistics.unit import Unit
from runner.analysis.statistics.with_outputs import with_outputs
from runner.modes import PairedScores
from runner.store.results import Result, Status
from runner.tasks.interface import PairedRuns, Review
from runner.trial.item_scores import Judged, by_item_scores, by_top1
from runner.trial.repeats import OF_CLASSES, after_the_repeats, why_repeat, withheld

_PLAIN_ACCURACY = re.compile(r"((test|val\w*|eval|dev|top.?1)\W?_?)?acc(uracy)?|top.?1", re.I)


def judge_evaluation(
    runs: PairedRuns, found: Review, design: Design, labels: Labels, repeats: Sequence[Result]
) -> Judged:
    """Raises `InputError` if the scores by item cannot be used."""
    if not runs.baseline:
        return _as_a_set([], design, labels)
    [old], [new] = runs.baseline, runs.variant
    outputs = _known(old, new, found)
    if outputs and outputs.broken:
        doubt = (
            f"On {outputs.broken} items the variant's outputs are not finite, or have another "
            "shape, so it is not called harmless."
        )
        design = replace(design, doubt=doubt)
    over_items = replace(design, unit=Unit.TEST_ITEM)
    diverged = Status.DIVERGED in (old.status, new.status)
    if old.item_scores and (new.item_scores or not found.draws):
        labels = replace(labels, metric=found.item_metric or labels.metric)
        reported = old.model_copy(update={"score": None}) if found.item_metric else old
        judged = by_item_scores(reported, new, over_items, labels)
    elif found.top1 and not diverged:
        judged = by_top1(old, new, found.top1, over_items, labels)
    else:
        same = outputs and outputs.identical and old.score == new.score
        precision = 0 if same else min(old.score_precision, new.score_precision)
        judged = _as_a_set([old, new], replace(design, precision=precision), labels)
    comparison, scores = judged
    if diverged:
        errors = (f"{r.identity.variant}: {r.error}" for r in (old, new) if r.error)
        comparison = replace(comparison, warnings=(*comparison.warnings, *errors))
    if diverged and comparison.verdict is not Verdict.WORSE:
        comparison = withheld(comparison, "An arm's outputs are not finite.")
    elif not diverged and (why := why_repeat(runs, found)):
        comparison = after_the_repeats(comparison, why, old, new, repeats)
    return with_outputs(comparison, outputs) if outputs else comparison, scores


def _as_a_set(results: list[Result], design: Design, labels: Labels) -> Judged:
    old, new = (
        np.array(
            [r.score for r in arm if r.score is not None or r.status is Status.DIVERGED], float
        )
        for arm in (results[:1], results[1:])
    )
    return judge(old, new, replace(design, unit=Unit.TEST_SET), labels), PairedScores([], old, new)


def _known(old: Result, new: Result, found: Review) -> OutputChanges | None:
    """Without predictions, if only the output's shape suggests them, or the scores belie them."""
    outputs = new.outputs
    if outputs is None or outputs.share_changed is None or found.top1:
        return outputs
    note = "If the output holds scores of classes, set task.class_axis."
    if _is_more_than_they_explain(old, new, outputs) and not found.draws:
        note = (
            f"The {old.metric} moved by more than the {outputs.changed} changes of the largest "
            "output explain, so the code predicts in some other way."
        )
    elif not outputs.assumed or OF_CLASSES.search(old.metric):
        return outputs
    errors = {name: replace(error, kl=None) for name, error in outputs.by_output.items()}
    worst = (replace(item, changed=None, baseline=None, variant=None) for item in outputs.worst)
    return replace(
        outputs,
        predictions=None,
        changed=0,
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
    return gap / (100 if old.score > 1 else 1) > 2 * (outputs.share_changed or 0) + 1e-6

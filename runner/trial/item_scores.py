"""An evaluation's verdict over test items, from scores by item or from changed predictions."""

import math
import re
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from runner.analysis.errors import InputError
from runner.analysis.outputs.changes import OutputChanges
from runner.analysis.statistics.comparison import Comparison, Labels, Verdict
from runner.analysis.statistics.derived import FORMULAS, MEAN, PERCENTAGE, Formula, judge_derived
from runner.analysis.statistics.design import Design
from runner.analysis.statistics.lost_and_gained import shares
from runner.analysis.statistics.rows import Floats, mean_of
from runner.store.results import Result
from runner.tasks.interface import Top1

if TYPE_CHECKING:
    from runner.analysis.items.reading import ItemSet

_A_MEAN = re.compile(r"loss|acc|err|perplexity|ppl|top.?\d|nll|mse|mae|entropy", re.I)
_NEARLY = 0.05
"""As near as a mean of batches' means may be expected to come to the mean of the items."""


@dataclass(frozen=True)
class PairedScores:
    """A score in each arm for each seed or test item. NaN is one that is not finite."""

    names: list[str]
    baseline: Floats
    variant: Floats


Judged = tuple[Comparison, PairedScores]


def by_item_scores(old: Result, new: Result, design: Design, labels: Labels) -> Judged | None:
    """None if the reported score does not follow from the items' mean."""
    ids, baseline, variant, weights = _paired(old, new)
    if not (way := _formula(old, new, (baseline, variant), weights)):
        return None
    formula, weights = way
    found = judge_derived(baseline, variant, formula, replace(design, weights=weights), labels)
    for result, scores in ((old, baseline), (new, variant)):
        own = formula.score(mean_of(scores, weights))
        if old.score is not None and not _agrees(own, result):
            found = found.warned(
                f"{result.identity.variant} reported {result.score:g}, but its items give "
                f"{own:.6g}. The verdict is on the items."
            )
    return found, PairedScores(ids, baseline, variant)


def by_statistic(
    old: Result, new: Result, items: "ItemSet", design: Design, labels: Labels
) -> Judged | None:
    """None if the reported score is not that statistic, as a fraction or as a percentage."""
    from runner.analysis.items.verdicts import evidence_for

    statistic, arms = items.statistic, (labels.baseline, labels.variant)
    assert statistic
    values = [statistic(items.arms[arm].scores) for arm in arms]
    for scale in (1, 100):
        if all(map(_agrees, (scale * value for value in values), (old, new))):
            scaled = replace(design, statistic=lambda rows, by=scale: by * statistic(rows))  # type: ignore[misc]
            found = evidence_for(items, scaled, labels)
            return found.comparison, PairedScores(list(found.seeds), found.baseline, found.variant)
    return None


def by_top1(old: Result, new: Result, top1: Top1, design: Design, labels: Labels) -> Judged:
    from runner.analysis.items.whole_set import is_of_a_whole_set

    assert old.score is not None and new.score is not None
    if is_of_a_whole_set(old.metric):
        raise _refusal(f"{old.metric} is not the share of items that are right")
    outputs = _one_class_an_item(new.outputs)
    counts = outputs.counts
    if top1.out_of:
        most = max(changed for _, changed in counts)
        counts = (
            ((top1.out_of, min(most, top1.out_of)),) if top1.out_of <= counts[-1][0] else counts
        )
    formula = PERCENTAGE if max(old.score, new.score) > 1 or top1.is_percentage else MEAN
    scores = formula.mean(old.score), formula.mean(new.score)
    try:
        found = shares(*scores, formula.mean(min(old.score_precision, new.score_precision)), counts)
        exact = all(math.isclose(s * found.items, round(s * found.items)) for s in scores)
        if len(found.pairs) > 1 and not (top1.may_be_exact and exact):
            raise InputError(
                f"they are too coarse to tell how many of {found.items} items each arm got right; "
                f"print {math.ceil(math.log10(found.items)) + 1} significant digits or more"
            )
    except InputError as error:
        raise _refusal(f"the scores are {old.score:g} and {new.score:g}, and {error}") from None
    each = [judge_derived(*found.scores(*pair), formula, design, labels) for pair in found.pairs]
    pair, comparison = found.pairs[0], each[0]
    if len(each) > 1:
        pair = round(scores[0] * found.items), round(scores[1] * found.items)
        comparison = _covering(judge_derived(*found.scores(*pair), formula, design, labels), each)
    assert comparison.items
    comparison = replace(comparison, items=replace(comparison.items, inferred=True))
    return comparison, PairedScores(list(map(str, range(found.items))), *found.scores(*pair))


def _covering(middle: Comparison, ends: list[Comparison]) -> Comparison:
    """The verdict that holds for all counts between the two `ends`, which rounding leaves open."""
    bounds = [bound for end in ends for bound in end.interval or ()]
    agreed = all(end.verdict is middle.verdict for end in ends)
    warning = "The scores may have been rounded, so the interval is widened. Print fixed decimals."
    return replace(
        middle,
        verdict=middle.verdict if agreed else Verdict.INCONCLUSIVE,
        interval=(min(bounds), max(bounds)) if bounds else None,
        margin_interval=(min(bounds), max(bounds)) if bounds else None,
        beyond_noise=all(one.beyond_noise for one in (middle, *ends)),
        not_worse=all(end.not_worse for end in ends),
        identical=False,
        warnings=(*middle.warnings, warning),
    )


def _one_class_an_item(outputs: OutputChanges | None) -> OutputChanges:
    if outputs is None:
        raise _refusal("the code called no torch module, or replayed it in a CUDA graph")
    if outputs.per != "item":
        raise _refusal("the model predicts tokens or pixels, which are not separate items")
    if not outputs.is_one_class or outputs.predictions is None:
        why = "the model's output is a single column, or the code does not take each row's largest"
        raise _refusal(why)
    if outputs.unmatched:
        raise _refusal(f"{outputs.unmatched} inputs were given to one arm only")
    return outputs


def _refusal(why: str) -> InputError:
    return InputError(
        f"task.items=top1 will not work: {why}. Have the code write a score for each item, and "
        "name that file with task.items. Or leave task.items out, for a verdict on this test set."
    )


def _paired(old: Result, new: Result) -> tuple[list[str], Floats, Floats, Floats | None]:
    """An arm that diverged may have no items."""
    known = old if old.item_scores else new
    assert known.item_scores
    count = len(known.item_scores)
    baseline, variant = (np.array(r.item_scores or [None] * count, float) for r in (old, new))
    weights = [None if r.item_weights is None else np.array(r.item_weights) for r in (old, new)]
    ids = known.item_ids or list(map(str, range(count)))
    if len(baseline) != len(variant):
        raise InputError(
            f"{old.identity.variant} scored {len(baseline)} items and {new.identity.variant} "
            f"{len(variant)}. Score both arms on the same items."
        )
    if old.item_ids and new.item_ids and old.item_ids != new.item_ids:
        places = {item: place for place, item in enumerate(new.item_ids)}
        for item in (item for item in ids if item not in places):
            raise InputError(f"Only {old.identity.variant} scored the item {item}. Both arms must.")
        order = [places[item] for item in ids]
        variant, weights[1] = variant[order], None if weights[1] is None else weights[1][order]
    elif new.outputs and new.outputs.reordered and _counts_up(old.item_ids):
        if not (new.outputs.identical and np.array_equal(baseline, variant, equal_nan=True)):
            raise InputError(
                "The arms met the items in different orders, and their scores have no ids but "
                "their places. Give each item its own id, or turn the shuffling off."
            )
    own, others = weights
    if own is not None and others is not None and not np.array_equal(own, others):
        raise InputError(
            "The items have other weights in the variant. Use the reference's in both."
        )
    return ids, baseline, variant, own


def _counts_up(ids: list[str] | None) -> bool:
    return ids is None or any(ids == [str(n + a) for n in range(len(ids))] for a in (0, 1))


def _formula(
    old: Result, new: Result, arms: tuple[Floats, Floats], weights: Floats | None
) -> tuple[Formula, Floats | None] | None:
    """How both arms' reported scores follow from their items, if they do."""
    if old.score is None:
        return MEAN, weights
    ways = [(f, w) for f in FORMULAS for w in ([weights, None] if weights is not None else [None])]
    is_a_mean = old.metric == old.item_metric or (
        _A_MEAN.search(old.metric) and "balanced" not in old.metric.lower()
    )
    for slack in (0, _NEARLY) if is_a_mean else (0,):
        for formula, own in ways:
            values = (formula.score(mean_of(scores, own)) for scores in arms)
            fits = (_agrees(v, result, slack) for v, result in zip(values, (old, new), strict=True))
            if all(fits) and (formula.rises or not slack):
                return formula, own
    return None


def _agrees(value: float, result: Result, slack: float = 0.0) -> bool:
    """A run that diverged has no score to disagree with."""
    if result.score is None or math.isnan(value):
        return True
    reach = 0.51 * result.score_precision + (1e-5 + slack) * abs(result.score)
    return abs(value - result.score) <= reach

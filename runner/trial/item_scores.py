"""An evaluation's verdict over test items, from scores by item or from changed predictions."""

import math
from dataclasses import dataclass, replace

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

_NEARLY = 0.05
"""As near as a mean of batches' means may be expected to come to the mean of the items."""


@dataclass(frozen=True)
class PairedScores:
    """A score in each arm for each seed or test item. NaN is one that is not finite."""

    names: list[str]
    baseline: Floats
    variant: Floats


Judged = tuple[Comparison, PairedScores]


def by_item_scores(old: Result, new: Result, design: Design, labels: Labels) -> Judged:
    ids, baseline, variant, weights = _paired(old, new)
    formula, weights, caveat = _formula(old, baseline, weights)
    design = replace(design, weights=weights)
    if caveat:
        labels = replace(labels, metric=f"mean of {old.item_metric or 'the items'}")
    found = judge_derived(baseline, variant, formula, design, labels)
    warnings = []
    for result, scores in ((old, baseline), (new, variant)) if not caveat else ():
        own = formula.score(mean_of(scores, weights))
        if result.score is not None and not _agrees(own, result.score, old.score_precision):
            warnings.append(
                f"{result.identity.variant} reported {result.score:g}, but its items give "
                f"{own:.6g}. The verdict is on the items."
            )
    found = replace(found.warned(*warnings), caveats=(caveat,) if caveat else ())
    return found, PairedScores(ids, baseline, variant)


def by_top1(old: Result, new: Result, top1: Top1, design: Design, labels: Labels) -> Judged:
    assert old.score is not None and new.score is not None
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
    baseline: Result, scores: Floats, weights: Floats | None
) -> tuple[Formula, Floats | None, str | None]:
    """How the reported score follows from the items, and a caveat if it does not."""
    score = baseline.score
    if score is None:
        return MEAN, weights, None
    ways = [(f, w) for f in FORMULAS for w in ([weights, None] if weights is not None else [None])]
    values = [formula.score(mean_of(scores, own)) for formula, own in ways]
    for way, value in zip(ways, values, strict=True):
        if _agrees(value, score, baseline.score_precision):
            return *way, None
    for way, value in zip(ways, values, strict=True):
        if abs(value - score) <= _NEARLY * abs(score) and way[0].rises:
            return *way, None
    if not 1 / 2 < values[0] / (score or math.inf) < 2:
        raise InputError(
            f"The items' mean is {values[0]:.6g}, which does not give the reported "
            f"{baseline.metric} of {score:g}, so the margin's units are unknown. Name the right "
            "column with task.item_score, or report the mean of the items."
        )
    caveat = (
        f"The reported {baseline.metric} ({score:g}) is no mean of the items, and the verdict is "
        "not about it."
    )
    return MEAN, weights, caveat


def _agrees(value: float, score: float, precision: float) -> bool:
    return abs(value - score) <= 0.51 * precision + 1e-5 * abs(score)

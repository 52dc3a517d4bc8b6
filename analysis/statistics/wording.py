"""A comparison in plain words."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

from ..coverage import Coverage, other_packages
from ..errors import counted
from ..outputs import wording as output_wording

if TYPE_CHECKING:
    from .comparison import Comparison

HOW_TO_GET_AN_INTERVAL = (
    "For a confidence interval, add task.items=top1 if the score is top-1 accuracy, or "
    "task.items=FILE if the code writes a score for each item."
)
_USUAL_ALPHA = 0.05
_METRICS = {"miou": "mIoU"}
TRAINED_ALIKE = "the same weights and scores, bit for bit"


def metric_name(metric: str) -> str:
    return _METRICS.get(metric, metric)


def number(value: float, *, signed: bool = False, beside: float | None = None) -> str:
    """Two significant digits, or as many as tell it from a value `beside` away."""
    sign = "+" if signed and value else ""
    if value == 0:
        return "0"
    scale = min(abs(value), 10 * beside) if beside else abs(value)
    decimals = 1 - math.floor(math.log10(scale))
    if abs(value) < 1e-6 or abs(value) >= 1e9:
        return f"{value:{sign}.1e}"
    return f"{value:{sign}.{min(max(decimals, 0), 8)}f}"


def span(interval: tuple[float, float]) -> str:
    width = interval[1] - interval[0]
    return " to ".join(number(end, signed=True, beside=width) for end in interval)


def title(comparison: Comparison) -> str:
    labels = comparison.labels
    task = f" on {labels.task}" if labels.task else ""
    return labels.title or f"{labels.variant} against {labels.baseline}{task}"


def sentence(c: Comparison) -> str:
    """Answers the noise question first, then whether the gap matters."""
    text = _finding(c) + (f", {guess(c)}" if c.guessed_direction else "")
    text = (
        f"On {c.labels.subject}, {text}." if c.labels.subject else f"{text[0].upper()}{text[1:]}."
    )
    return " ".join([text, *c.caveats])


def guess(c: Comparison) -> str:
    return (
        f"on the guess that {'lower' if c.lower_is_better else 'higher'} is better for "
        f"{metric_name(c.labels.metric)} ({c.guessed_direction}; set task.direction)"
    )


def _finding(c: Comparison) -> str:
    unit, metric = c.labels.unit, metric_name(c.labels.metric)
    old, new = c.baseline_scores, c.variant_scores
    noise = "the noise of the test items" if c.items else f"{unit} noise"
    spread = "the seed-to-seed spread"
    if "withheld" in c.guards:
        gap = "" if c.gap is None else f" on the gap ({number(c.gap, signed=True)} {metric})"
        return f"the verdict{gap} is withheld"
    if c.method == TRAINED_ALIKE:
        return (
            f"the changed code or packages ran, and on {c.seeds} seeds the trained weights and "
            "the scores are the same, bit for bit"
        )
    if c.is_of_one_set:
        return _finding_on_a_set(c)
    if "mixed_settings" in c.guards:
        noise, spread = "the spread of the runs", "the baseline's spread"
    if "fails_beyond_noise" in c.guards and c.items:
        return (
            f"the variant is worse: its score is not finite on {new.diverged} of {new.runs} items, "
            f"and the baseline's on {old.diverged}"
        )
    if "fails_beyond_noise" in c.guards:
        return (
            f"the variant is worse: it diverged or collapsed in {new.diverged + new.collapsed} of "
            f"{new.runs} runs and the baseline in {old.diverged + old.collapsed} of {old.runs}, "
            f"which is beyond {noise}"
        )
    if c.gap is None:
        return "there are no finite scores to compare"
    if c.identical:
        where = f"the one {unit}" if c.seeds == 1 else f"all {c.seeds} {unit}s"
        return f"the scores were identical on {where}"
    if old.runs == new.runs == 1 and not c.items:
        return (
            f"the baseline scored {old.mean:.6g} and the variant {new.mean:.6g}, but one run of "
            f"each is too few to tell that gap ({number(c.gap, signed=True)} {metric}) from noise"
        )
    has_spread = c.beyond_noise or "borrows_spread" in c.guards
    if c.interval is None or ("few_seeds" in c.guards and not has_spread):
        return (
            f"there are too few {unit}s ({c.seeds}) to tell the gap "
            f"({number(c.gap, signed=True)} {metric}) from noise"
        )
    low, high = c.interval
    count = f"{c.seeds} paired {unit}s"
    if not c.paired:
        count = f"{old.runs} and {new.runs} unpaired runs"
    figures = (
        f"{number(c.gap, signed=True, beside=high - low)} {metric}, "
        f"{100 * c.confidence_level:.4g}% interval {span(c.interval)}, {count}"
    )
    opening = f"the gap is {'real' if c.beyond_noise else f'within {noise}'} ({figures})"
    if not c.beyond_noise and low * high > 0:  # an exact test does not agree with the interval
        opening = f"the gap may or may not be real ({figures})"
    side = "worse" if (c.gap < 0) != c.lower_is_better else "better"
    if c.margin is None:
        return f"{opening}: the variant scores {side}" if c.beyond_noise else opening
    margin = f"the margin ({c.margin:g})"
    if c.margin_is_default:
        margin = f"{spread} ({number(c.margin)})"
    if c.verdict == "equivalent" and c.stopped_early and not c.beyond_noise:
        return f"the gap ({figures}) is smaller than {margin}"  # more seeds may find it real
    if c.verdict == "equivalent":
        return f"{opening} {'but' if c.beyond_noise else 'and'} smaller than {margin}"
    if -c.margin < low and high < c.margin:
        return (
            f"{opening}; it looks smaller than {margin}, but that is not settled: see the warning"
        )
    if not c.beyond_noise:
        return f"{opening}, but a gap as large as {margin} is not ruled out"
    if c.verdict == "inconclusive":
        return f"{opening}, but that gives no verdict: see the warning"
    if low > c.margin or high < -c.margin:
        return f"{opening}: the variant is {side} by more than {margin}"
    return f"{opening}: the variant is {side}, by an amount that may or may not exceed {margin}"


def _finding_on_a_set(c: Comparison) -> str:
    if "fails_more" in c.guards:
        return "the variant is worse: its outputs or its score are not finite"
    if c.gap is None:
        return "there are no scores to compare"
    gap = f"the gap is {number(c.gap, signed=True)} {metric_name(c.labels.metric)}"
    text = f"{gap} (for this test set alone, with no interval)"
    if c.margin is None:
        return text
    margin = f"the margin ({c.margin:g})"
    if c.verdict == "equivalent":
        return f"{text}, which is smaller than {margin}"
    if c.verdict == "inconclusive":
        return f"{text}, but that gives no verdict: see the warning"
    return f"{text}: the variant is {c.verdict} by {margin} or more"


def coverage(c: Comparison) -> Coverage:
    """What the scores alone cover."""
    unit = c.labels.unit
    scores = f"{metric_name(c.labels.metric)} on {c.seeds} {unit}{'s' * (c.seeds != 1)}"
    others = {"seed": "other data and recipes", "test item": "other weights"}
    missing = (f"{c.missing_runs} missing scores",) if c.missing_runs else ()
    left_out = others.get(unit, "other weights and other test items")
    return Coverage((scores,) if c.gap is not None else (), (left_out,), missing)


def notes(c: Comparison) -> Iterator[str]:
    yield from (*_on_the_scores(c), *fine_print(c)) if c.method != TRAINED_ALIKE else ()
    yield from filter(None, [other_packages(c.packages)])
    if c.coverage.left_out:
        yield f"Not covered: {'; '.join(c.coverage.left_out)}."


def _on_the_scores(c: Comparison) -> Iterator[str]:
    unit, old, new = c.labels.unit, c.baseline_scores, c.variant_scores
    if c.is_of_one_set:
        if c.gap is not None:
            yield f"Scores: baseline {old.mean:.6g}, variant {new.mean:.6g}."
        yield from output_wording.sentences(c.outputs) if c.outputs else ()
        yield from [HOW_TO_GET_AN_INTERVAL] if c.gap is not None else []
        return
    if c.gap is not None and old.runs == new.runs == 1 and not c.items:
        yield (
            "If only inference changed, the cheapest answer is to score both arms item by item on "
            "the same weights (compare --items). If training changed, it takes three runs of each "
            "arm and a margin to show a large gap, and five of each to show equivalent. In "
            "compare, five runs of the baseline against this one can show a large gap too."
        )
    elif c.gap is not None:
        title = "Scores on these items" if c.items else "Mean scores"
        yield f"{title}: baseline {old.mean:.6g}, variant {new.mean:.6g}."
    yield from output_wording.sentences(c.outputs) if c.outputs else ()
    if c.items and c.items.inferred and c.items.changed:
        yield (
            f"Of {c.seeds} items, at most {c.items.lost} went from right to wrong and "
            f"{c.items.gained} from wrong to right."
        )
    elif c.items and c.items.changed:
        ways = "" if c.items.lost is None else f": {c.items.lost} lost and {c.items.gained} gained"
        yield f"The score changed on {c.items.changed} of {c.seeds} items{ways}."
        if c.verdict == "equivalent" and not c.outputs:
            yield "So the variant scores as well, but is not the same model."
    if c.predictions_changed is not None and not c.outputs:
        yield f"The rewrite changed {100 * c.predictions_changed:.3g}% of the predictions."
    if c.stopped_early:
        yield _early_stop(c)
    if c.seeds_needed:
        yield f"About {c.seeds_needed} {unit}s in all should decide it, if the gap stays as it is."
    if c.verdict == "equivalent":
        yield (
            f"{c.seeds} {unit}s cannot rule out a rare failure that hits up to "
            f"{100 * (1 - 0.05 ** (1 / c.seeds)):.2g}% of {unit}s."
        )
    if c.margin_is_default and c.margin is not None and "mixed_settings" not in c.guards:
        yield (
            "No margin was given, so it is the SD of the baseline's scores. Set margin to the "
            "smallest gap that matters to you."
        )


def _early_stop(c: Comparison) -> str:
    stop = f"Stopped early, at {c.seeds} of {c.planned_seeds} seeds."
    if c.verdict == "inconclusive":
        return stop
    decided = "the gap is smaller than the margin"
    if c.verdict != "equivalent":
        decided = f"the variant is {c.verdict}"
    left_open = "whether there is any gap at all"
    if c.beyond_noise or c.verdict != "equivalent":
        left_open = "its exact size, which an early stop tends to overstate"
    return f"{stop} Decided: {decided}. Not decided: {left_open}."


def fine_print(c: Comparison) -> Iterator[str]:
    """The notes that a terminal leaves to the report."""
    if c.step and c.test_items:
        yield f"The score moves in steps of {number(c.step)}, on {c.test_items} test items."
    elif c.step:
        yield f"Scores often tie. The smallest step seen between two is {number(c.step)}."
    elif c.test_items:
        yield f"Each score comes from {counted(c.test_items, 'test item')}."
    yield from filter(None, [why_the_pvalue_misleads(c)])


def why_the_pvalue_misleads(c: Comparison) -> str | None:
    """Where it looks significant, and yet the gap is not called real."""
    if c.pvalue is None or c.beyond_noise or c.pvalue >= max(c.pvalue_threshold, _USUAL_ALPHA):
        return None
    opening = f"The p-value, {c.pvalue:.2g}, does not make the gap real"
    if c.pvalue < c.pvalue_threshold:
        return f"{opening}: it does not allow for the warnings on this verdict."
    why = "at this alpha and number of comparisons"
    if c.planned_seeds:
        why = "since checking the scores every few seeds gives chance several tries"
    return f"{opening}: here that takes p < {c.pvalue_threshold:.2g}, {why}."

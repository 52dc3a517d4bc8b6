"""One comparison: check the scores, and hand them to the rule for their unit."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from ..coverage import Coverage
from ..errors import InputError
from ..outputs import wording
from ..outputs.changes import OutputChanges
from .comparison import Comparison, Labels, Support, Verdict
from .design import Design, Unit
from .direction import usual_direction
from .over_a_set import judge_set
from .over_items import judge_items
from .over_seeds import judge_seeds
from .rows import Floats, Statistic


def compare(
    baseline_scores: Iterable[Any],
    variant_scores: Iterable[Any],
    *,
    margin: float | None = None,
    alpha: float = 0.05,
    paired: bool = True,
    lower_is_better: bool | None = None,
    comparisons: int = 1,
    metric: str = "score",
    items: bool = False,
    weights: Iterable[float] | None = None,
    statistic: Statistic | None = None,
) -> Comparison:
    """Decide whether a variant's scores differ from the baseline's beyond noise.

    With `paired`, the two hold the same seeds in the same order; otherwise Welch's interval is
    used. NaN or infinity marks a run that diverged. `margin` is the gap that matters, in the
    metric's units, and defaults to one SD of the baseline's scores. `comparisons` is the number
    of comparisons that share `alpha`. Unless `lower_is_better` is given, it is true of a `metric`
    that is named like a loss or an error. Raises `ValueError` on bad input.

    With `items`, the scores are those of two fixed models on the same test items, and there is no
    default margin. Mappings and pandas Series are matched by id; sequences are taken to be in the
    same order. The score is the items' mean, weighted by `weights` if given. For a score of the
    whole set, give a row of numbers an item, and a `statistic` that scores an array of such rows.
    """
    if not isinstance(comparisons, int) or comparisons < 1:
        raise InputError(f"comparisons={comparisons!r} must be a whole number, 1 or more.")
    if not items and (weights is not None or statistic):
        raise InputError("weights and statistic are for scores by test item. Pass items=True.")
    if items and not paired:
        raise InputError("items=True compares the same items in both arms. Leave paired=False out.")
    if weights is not None and statistic:
        raise InputError("Give weights or statistic, not both. A weight can be part of a row.")
    if items:
        ids = _ids(baseline_scores)
        baseline_scores = _in_order(baseline_scores, ids, "baseline_scores")
        variant_scores = _in_order(variant_scores, ids, "variant_scores")
        weights = None if weights is None else _in_order(weights, ids, "weights")
    baseline = _as_scores(baseline_scores, "baseline_scores", rows=bool(statistic))
    variant = _as_scores(variant_scores, "variant_scores", rows=bool(statistic))
    if paired and baseline.shape != variant.shape:
        sizes = " and ".join(" by ".join(map(str, arm.shape)) for arm in (baseline, variant))
        raise InputError(
            f"Both arms need the same items, but there are {sizes}."
            if items
            else f"Paired scores need the same seeds in both arms, but there are {sizes}. Pass "
            "paired=False for unrelated runs."
        )
    if lower_is_better is None:
        lower_is_better = usual_direction(metric) == "min"
    design = Design(
        margin=margin, alpha=alpha, comparisons=comparisons, paired=paired,
        lower_is_better=lower_is_better, unit=Unit.TEST_ITEM if items else Unit.SEED,
        weights=None if weights is None else _as_scores(weights, "weights"), statistic=statistic,
    )  # fmt: skip
    return judge(baseline, variant, design, Labels(metric=metric))


def judge(
    baseline: Floats,
    variant: Floats,
    design: Design,
    labels: Labels,
    support: Support | None = None,
) -> Comparison:
    """`compare` for checked scores. `support` may be given if it is known for these very scores."""
    if design.unit is Unit.TEST_ITEM:
        return judge_items(baseline, variant, design, labels)
    if design.unit is Unit.TEST_SET:
        return judge_set(baseline, variant, design, labels)
    return judge_seeds(baseline, variant, design, labels, support)


def _ids(values: Any) -> list[Any] | None:
    if hasattr(values, "iloc"):  # pandas
        return list(values.index)
    return list(values) if isinstance(values, Mapping) else None


def _in_order(values: Any, ids: list[Any] | None, name: str) -> Any:
    own = _ids(values)
    if own is None and (ids is None or name == "weights"):
        return values
    if own is None or ids is None:
        raise InputError(f"Only one of baseline_scores and {name} has ids. Give them to both.")
    by_id = (
        values if isinstance(values, Mapping) else dict(zip(own, values.to_numpy(), strict=True))
    )
    if len(by_id) < len(own):
        raise InputError(f"{name} has an id twice. Give each item its own.")
    if alone := by_id.keys() ^ set(ids):
        raise InputError(
            f"{len(alone)} ids, such as {min(alone, key=str)!r}, are in only one of "
            f"baseline_scores and {name}."
        )
    return [by_id[key] for key in ids]


def _as_scores(values: Iterable[Any], name: str, *, rows: bool = False) -> Floats:
    shape = "sequence of one or more rows of" if rows else "flat sequence of one or more"
    problem = f"{name} must be a {shape} numbers"
    if isinstance(values, str | bytes | dict | set):
        raise InputError(f"{problem}, not a {type(values).__name__}.")
    try:
        scores = np.array([np.asarray(v, float) if rows else float(v) for v in values])
    except (TypeError, ValueError) as error:
        raise InputError(f"{problem}: {error}") from None
    if not scores.size:
        raise InputError(f"{problem}, but it is empty.")
    return scores


def with_outputs(c: Comparison, outputs: OutputChanges) -> Comparison:
    """A verdict on scores, together with how the outputs behind them differ."""
    if c.verdict is Verdict.EQUIVALENT and (caveat := wording.not_the_same(outputs)):
        c = replace(c, caveats=(*c.caveats, caveat))
    if (inside := outputs.inside) and inside.faults and not inside.is_quantized:
        fault = f"The file differs from the PyTorch model at the node {inside.faults[0].node}."
        c = replace(c, caveats=(*c.caveats, fault))
    if count := outputs.unmatched:
        c = c.warned(
            f"{count} inputs were given to one arm only, so their outputs are not compared."
        )
    covered = (
        f"the outputs of {', '.join(outputs.models) or 'the model'} on {outputs.items:,} items",
    )
    unsure = ("the predictions that the code itself makes",) if outputs.may_have_changed else ()
    alone = (f"{count} inputs that only one arm was given",) if count else ()
    # These keep max_changed from being met. The scores are compared all the same.
    coverage = Coverage(covered, (*outputs.unseen, *alone, *unsure))
    return replace(c.covering(coverage), outputs=outputs, predictions_changed=outputs.share_changed)

"""A score that is a function of its items' mean, as a percentage or a perplexity is."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from ..tensors.distances import finite
from .compare import judge
from .comparison import ArmSummary, Comparison, Labels, ordered
from .design import Design
from .rows import Floats, mean_of


@dataclass(frozen=True)
class Formula:
    score: Callable[[float], float]
    mean: Callable[[float], float]
    """The inverse."""

    @property
    def rises(self) -> bool:
        return self.score(2) > self.score(1)


def _log(value: float) -> float:
    return math.log(value) if value > 0 else -math.inf


MEAN = Formula(float, float)
PERCENTAGE = Formula(lambda x: 100 * x, lambda y: y / 100)
FORMULAS = (
    MEAN,
    PERCENTAGE,
    Formula(lambda x: math.exp(min(x, 700)), _log),  # a perplexity, from nats
    Formula(lambda x: 2 ** min(x, 1000), lambda y: _log(y) / math.log(2)),  # or from bits
    Formula(lambda x: math.sqrt(max(x, 0)), lambda y: y * abs(y)),  # RMSE
    Formula(lambda x: 1 - x, lambda y: 1 - y),  # an error rate
    Formula(lambda x: 100 - 100 * x, lambda y: 1 - y / 100),
)


def judge_derived(
    baseline: Floats, variant: Floats, formula: Formula, design: Design, labels: Labels
) -> Comparison:
    """The margin, the gap and the interval are in the score's units, and the rule in the items'."""
    start = mean_of(baseline, design.weights)
    if formula is MEAN or math.isnan(start):
        return judge(baseline, variant, design, labels)
    score, margin = formula.score(start), design.margin
    nearer = margin and min(abs(formula.mean(score + side * margin) - start) for side in (-1, 1))
    lower = design.lower_is_better == formula.rises
    of_items = replace(design, margin=nearer, converted_margin=True, lower_is_better=lower)
    found = judge(baseline, variant, of_items, labels)
    start = start if found.baseline_scores.mean is None else found.baseline_scores.mean

    def gap(of_means: float) -> float:
        return formula.score(start + of_means) - formula.score(start)

    def summary(arm: ArmSummary) -> ArmSummary:
        return replace(
            arm, mean=None if arm.mean is None else finite(formula.score(arm.mean)), sd=None
        )

    return replace(
        found,
        margin=margin,
        lower_is_better=design.lower_is_better,
        gap=None if found.gap is None else finite(gap(found.gap)),
        interval=found.interval and ordered(*map(gap, found.interval)),
        margin_interval=found.margin_interval and ordered(*map(gap, found.margin_interval)),
        baseline_scores=summary(found.baseline_scores),
        variant_scores=summary(found.variant_scores),
    )

"""Items lost and gained, from two accuracies and the number of predictions that changed.

The accuracies give gained minus lost. Taking as many of both as the changes allow is conservative,
and exact for two classes.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..errors import InputError
from .rows import Floats

_FLOAT32 = 2e-7


@dataclass(frozen=True)
class Shares:
    """How many of the items each arm may have counted in its score."""

    items: int
    changed: int
    pairs: Sequence[tuple[int, int]]
    """The baseline's count and the variant's, for the least gap and for the largest."""

    def scores(self, old: int, new: int) -> tuple[Floats, Floats]:
        """A 0 or 1 for each item, in no particular order."""
        net = new - old
        rises = min((self.changed + net) // 2, new, self.items - old)
        baseline = (np.arange(self.items) < old).astype(float)
        variant = baseline.copy()
        variant[: rises - net], variant[old : old + rises] = 0, 1
        return baseline, variant


def shares(old: float, new: float, precision: float, counts: Sequence[tuple[int, int]]) -> Shares:
    """By the first of the `counts`, of items and changed items, that the two fractions fit."""
    problem = None
    for items, changed in counts:
        reach = precision / 2 + _FLOAT32
        ends = [
            (max(math.ceil((s - reach) * items), 0), min(math.floor((s + reach) * items), items))
            for s in (old, new)
        ]
        if any(low > high for low, high in ends):
            continue
        (old_low, old_high), (new_low, new_high) = ends
        nets = max(new_low - old_high, -changed), min(new_high - old_low, changed)
        if nets[0] > nets[1]:
            problem = (
                f"they differ by more than the {changed} of {items} predictions that changed, so "
                "the score is not that of the largest output"
            )
            continue
        counted = (
            min(max(round(old * items), old_low, new_low - net), old_high, new_high - net)
            for net in nets
        )
        pairs = ((count, count + net) for count, net in zip(counted, nets, strict=True))
        return Shares(items, changed, list(dict.fromkeys(pairs)))
    raise InputError(
        problem
        or f"they cannot both be shares of the {counts[0][0]} items that the model was given"
    )

"""The question that is put to a set of scores."""

import math
from dataclasses import dataclass
from enum import Enum
from numbers import Real

from ..errors import InputError
from .rows import Floats, Statistic
from .stopping import Look


class Unit(Enum):
    """What each pair of scores belongs to."""

    SEED = "seed"
    TEST_ITEM = "test item"
    TEST_SET = "test set"


@dataclass(frozen=True, kw_only=True)
class Design:
    """How the scores were collected, and what is asked of them."""

    margin: float | None = None
    alpha: float = 0.05
    comparisons: int = 1
    """How many comparisons share `alpha`."""
    unit: Unit = Unit.SEED
    paired: bool = True
    lower_is_better: bool = False
    look: Look | None = None
    """The look at which these scores end, in a trial that may stop early."""
    max_seeds: int | None = None
    """The seeds that such a trial planned."""
    stopped_early: bool = False
    extends_seeds: int = 0
    """How many of these seeds had already given a verdict."""
    missing_runs: int = 0
    step: float | None = None
    precision: float = 0.0
    test_items: int | None = None
    doubt: str | None = None
    """Why the variant must not be called harmless, though a gap would be real."""
    converted_margin: bool = False
    """The margin is not the one given, but what that comes to in the units of the items."""
    weights: Floats | None = None
    """Of the items."""
    statistic: Statistic | None = None
    """The score of a set of items, where that is not their mean."""

    def __post_init__(self) -> None:
        if self.margin is not None and not (_is_number(self.margin) and 0 < self.margin < math.inf):
            raise InputError(
                f"margin={self.margin!r} must be a number above 0, in the metric's own units."
            )
        if not (_is_number(self.alpha) and 1e-6 <= self.alpha < 0.5):
            raise InputError(
                f"alpha={self.alpha!r} must be at least 0.000001 and below 0.5; 0.05 is usual."
            )

    @property
    def sign(self) -> int:
        return -1 if self.lower_is_better else 1

    @property
    def level(self) -> float:
        return self.look.level if self.look else self.alpha / self.comparisons


def _is_number(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)

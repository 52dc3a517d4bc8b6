"""What only the built-in loop reports about its data and its runs."""

from dataclasses import dataclass

from runner.store.files import Stored
from runner.tasks.interface import Preview


@dataclass(frozen=True, kw_only=True)
class DataPreview(Preview):
    chance: float
    """The score of always predicting the commonest held-out class."""
    examples: str | None
    """The first few held-out images, then their masks, packed."""


class LoopDetails(Stored):
    test_items: int | None = None
    step: float | None = None
    predictions: str | None = None
    """Packed class maps for the first few held-out images."""

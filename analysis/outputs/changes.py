"""The result of comparing two models' outputs."""

from dataclasses import dataclass, field

from ..numerics.difference import Layer
from ..numerics.steps import ShownItem, Stage, StepDifference
from .inside import Inside

ROUNDING = 1e-4
"""A relative error of outputs that float32's rounding seldom exceeds, in a deep model too."""


@dataclass(frozen=True)
class OutputError:
    """Over the values that are finite in both arms."""

    largest: float
    relative: float
    """The RMS of the error over that of the baseline's values."""
    kl: float | None = None
    """The mean KL(baseline || variant) of a prediction, in nats."""


@dataclass(frozen=True)
class MovedItem:
    item: str
    """Its number, from 0, in the order in which the baseline's model got the items; or its file."""
    largest: float | None
    """None if the variant's output is not finite, or has another shape."""
    changed: int | None
    """How many of its predictions."""
    baseline: int | None = None
    """The predicted class, where an item has one."""
    variant: int | None = None


@dataclass(frozen=True)
class Deployed:
    """Where two scripts part, when one of them calls another runtime itself."""

    runtime: str
    differences: tuple[StepDifference, ...] = ()
    """At the stage `batch` for the inputs, `forward` for the model, `evaluation` for the rest."""
    same_items: bool = False
    """The inputs are known to be of the same items, in the same order."""
    shown: tuple[ShownItem, ShownItem] | None = None
    """The first item that differs."""
    file: str | None = None
    """The variant's, if only that arm runs one and it is ONNX."""

    @property
    def is_in_the_file(self) -> bool:
        """The last thing that differs is that file, so `blame` can look for its node."""
        return bool(self.file) and [one.stage for one in self.differences[-1:]] == [Stage.FORWARD]


@dataclass(frozen=True)
class OutputChanges:
    items: int
    """Distinct inputs that both arms were given."""
    error: OutputError | None
    by_output: dict[str, OutputError] = field(default_factory=dict)
    predictions: int | None = None
    """How many there are. None where the outputs define none."""
    changed: int = 0
    per: str = "item"
    """What has one prediction: an item, a position (a token or a pixel), or a sequence."""
    is_one_class: bool = False
    """Each item's prediction is the largest of its scores."""
    assumed: bool = False
    """Only its shape suggests that the output holds scores of classes."""
    counts: tuple[tuple[int, int], ...] = ()
    """Items and changed items, by each way in which a script may count duplicates."""
    broken: int = 0
    """Items on which only the variant's output is not finite, or has another shape."""
    mended: int = 0
    """Items on which only the baseline's output is not finite."""
    unmatched: int = 0
    """Inputs that only one arm was given."""
    reordered: bool = False
    worst: tuple[MovedItem, ...] = ()
    layers: tuple[Layer, ...] = ()
    notes: tuple[str, ...] = ()

    may_have_changed: int = 0
    """Where the code was not seen to predict: at how many predictions the order of the classes
    changed, if that is more than `changed`."""
    by_order: bool = False
    """Some items were matched by their order, since the arms' inputs differ."""
    models: tuple[str, ...] = ()
    """All that were compared. The figures are for the first."""
    unseen: tuple[str, ...] = ()
    """What else may have changed the predictions, and was not compared."""
    inside: Inside | None = None
    """What the first batch showed in another runtime, against PyTorch. Its layers are above."""
    worst_channel: float | None = None
    """For a deployed script: the largest relative error of one column or channel in a batch."""
    deployed: Deployed | None = None

    @property
    def agree(self) -> bool:
        """To within rounding, on every item and in every column."""
        errors = [own.relative for own in self.by_output.values()]
        is_near = max(errors, default=1) <= ROUNDING and (self.worst_channel or 0) <= ROUNDING**0.5
        return is_near and not (self.broken or self.mended or self.unmatched)

    @property
    def share_at_most(self) -> float | None:
        """Of all the predictions that the code makes. None if some were not compared."""
        if not self.predictions or self.unmatched or self.unseen or self.broken:
            return None
        return max(self.changed, self.may_have_changed) / self.predictions

    @property
    def share_changed(self) -> float | None:
        is_known = self.predictions and not (self.may_have_changed or self.unseen)
        return self.changed / self.predictions if self.predictions and is_known else None

    @property
    def identical(self) -> bool:
        same = all(error.largest == 0 for error in self.by_output.values())
        return (
            bool(self.by_output)
            and same
            and not (self.changed or self.broken or self.unmatched or self.unseen or self.mended)
        )

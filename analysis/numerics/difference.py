"""The result of comparing a candidate computation with a reference. Imports no torch."""

import dataclasses
import re
from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum
from typing import Any

from ..coverage import Coverage
from . import wording
from .steps import StepDifference

FORMAT = 1
ROOT = "(model)"
"""The name shown for the outermost module, whose own is empty."""
MODES = ("train", "eval")


class Kind(str, Enum):
    """From the least difference to the greatest."""

    IDENTICAL = "identical"
    ROUNDING = "rounding"
    EDGE = "edge"
    DIFFERENT = "different"

    @property
    def rank(self) -> int:
        return list(Kind).index(self)

    def __str__(self) -> str:
        return self.value


@dataclass(frozen=True)
class Measurement:
    """How far apart one quantity is. None stands for an error that is not finite."""

    quantity: str
    mode: str | None
    dtype: str
    absolute: float | None
    relative: float | None
    """The norm of the difference over the reference's norm."""
    ulps: float | None
    """The largest difference, in units in the last place of the reference's largest value."""
    place: str | None = None


@dataclass(frozen=True)
class Trigger:
    """An input on which an `edge` pair disagrees."""

    probe: str
    inputs: tuple[str, ...]
    quantity: str
    reference: str
    candidate: str
    reached: bool
    """The given inputs are at or near it."""
    is_given: bool = False
    """It is the given input itself, and no probe."""


@dataclass(frozen=True)
class Place:
    name: str
    rewrite: str
    kind: Kind
    cause: str
    probed: bool = True
    """If not, it was compared on its real inputs alone, where no edge need show."""
    relative: float | None = 0.0
    """The largest relative error there, in what differs. None if it is not finite."""
    calls: int = 1
    """How many of its calls were compared."""
    same_as: str | None = None
    """Another place with the same arguments and no smaller errors, whose class it takes."""

    @property
    def shown_kind(self) -> str:
        sure = self.probed or self.kind in (Kind.EDGE, Kind.DIFFERENT)
        return self.kind.value if sure else f"{self.kind} on this batch"


@dataclass(frozen=True)
class Layer:
    name: str
    relative: float | None


@dataclass(frozen=True)
class Timing:
    """Median seconds, of the reference and then of the candidate."""

    forward: tuple[float, float]
    backward: tuple[float, float] | None
    device: str
    threads: int
    place: str | None = None


@dataclass(frozen=True)
class WholeRun:
    """What a whole run of the baseline showed. A step is a call of a model."""

    steps: int
    compared_steps: int
    last_compared_step: int
    reached_at: int | None = None
    """The first compared step at which the sides were further apart than rounding."""
    steps_apart: int = 0
    metric: str | None = None
    score: float | None = None


@dataclass(frozen=True)
class Difference:
    """Prints as a short account. `kind` is what `to_dict` calls `class`."""

    kind: Kind
    cause: str
    measurements: tuple[Measurement, ...] = ()
    nearer: str | None = None
    """The side nearer the reference's float64 result: reference, candidate or neither."""
    trigger: Trigger | None = None
    hazards: tuple[str, ...] = ()
    """What goes wrong in lower precision, or at float32's limits, or at shapes that a model does
    not see. It does not change the class."""
    notes: tuple[str, ...] = ()
    replacement: str | None = None
    """A built-in variant that does the same job exactly."""
    places: tuple[Place, ...] = ()
    """The worst first."""
    layers: tuple[Layer, ...] = ()
    """From the first that differs."""
    equal_layers: tuple[str, ...] = ()
    """Those before it."""
    covered: tuple[str, ...] = ()
    not_covered: tuple[str, ...] = ()
    provisos: tuple[str, ...] = ()
    """Sentences that advice to do nothing must not be read without."""
    also_changes: tuple[str, ...] = ()
    """What else differs between the arms, which only a trial can judge."""
    timings: tuple[Timing, ...] = ()
    trains: bool = False
    """It is in a model that trains, so a whole run can be watched."""
    whole_run: WholeRun | None = None
    unseen: tuple[str, ...] = ()
    """Those of `not_covered` that the class would have to be about. Any one fails `--require`."""
    scope: str = ""
    """The sample that was compared. It completes "That is for ..."."""
    steps_compared: int | None = None
    """Optimizer steps, where two runs were compared in lockstep."""
    differences: tuple[StepDifference, ...] = ()
    """Those beyond rounding, the earliest first."""
    floors: dict[str, float] = dataclasses.field(default_factory=dict)
    """By stage: the relative error that one unit in the last place was measured to make."""
    packages: dict[str, tuple[str, str]] = dataclasses.field(default_factory=dict)
    """The baseline's and the variant's version of each loaded package in which they differ."""
    next_step: str | None = None
    """In place of the advice on a rewrite, where the arms differ by a runtime."""
    metric: str | None = None
    """The name of the score that both runs printed."""
    model_file: str | None = None
    """The ONNX file that a deployed script runs, if the difference lies in it."""
    picture: dict[str, Any] | None = dataclasses.field(default=None, repr=False)

    @property
    def advice(self) -> str:
        return wording.advice(self)

    def within(self, kind: Kind | str) -> bool:
        return self.kind.rank <= Kind(kind).rank

    def meets(self, kind: Kind | str) -> bool:
        return self.within(kind) and not self.unseen

    def covering(self, more: Coverage) -> "Difference":
        own = Coverage(self.covered, self.not_covered, self.unseen) + more
        not_covered = tuple(dict.fromkeys(own.not_covered))
        return dataclasses.replace(
            self, covered=own.covered, not_covered=not_covered, unseen=own.unseen
        )

    def to_dict(self) -> dict[str, Any]:
        fields = dataclasses.asdict(self, dict_factory=_with_class)
        return {"format": FORMAT, **fields, "advice": self.advice, "text": str(self)}

    def __str__(self) -> str:
        return wording.text(self)


EQUAL = Difference(Kind.IDENTICAL, "Every value compared is equal, bit for bit.")


def after_comma(sentence: str) -> str:
    return sentence[0].lower() + sentence[1:]


def without_repeats(texts: Iterable[str]) -> tuple[str, ...]:
    """The first of those that differ only in their figures."""
    found: dict[str, str] = {}
    for text in texts:
        found.setdefault(re.sub(r"(?<![a-z\d])-?\d[-+.\de]*", "", text), text)
    return tuple(found.values())


def _with_class(items: list[tuple[str, Any]]) -> dict[str, Any]:
    return dict(
        ("class", value.value) if name == "kind" else (name, value) for name, value in items
    )

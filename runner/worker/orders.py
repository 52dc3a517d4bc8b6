"""What the driver asks of a worker, and the answers that are not results. Imports no torch."""

from dataclasses import dataclass, field
from typing import Any, Literal

from runner.config.plan import Pair
from runner.config.schema import Arm
from runner.inspection.inquiry import Inquiry
from runner.record.results import Identity


@dataclass(frozen=True)
class KeyedArm:
    """An arm, and the identity under which its results are stored."""

    arm: Arm
    identity: Identity

    @property
    def key(self) -> str:
        return self.identity.key

    def __str__(self) -> str:
        return f"{self.identity.variant} on {self.identity.task}"


@dataclass(frozen=True)
class Training:
    """Train an arm on one seed, or on one stack of them."""

    keyed: KeyedArm
    seeds: tuple[int, ...]
    """Those whose results are wanted."""
    stack: tuple[int, ...] = ()
    evaluated: tuple[KeyedArm, ...] = ()
    """With `apply=inference`, the arms that are then scored on the trained weights."""
    source: str | None = None
    """A stored result whose weights stand in for the training."""

    @property
    def runs(self) -> list[tuple[KeyedArm, int]]:
        keyed_arms = self.evaluated if self.source else (self.keyed, *self.evaluated)
        return [(keyed, seed) for seed in self.seeds for keyed in keyed_arms]


@dataclass(frozen=True)
class Check:
    """Identify an arm where it will run, and try one step of it."""

    arm: Arm
    probe: bool = True


@dataclass(frozen=True)
class Checked:
    identity: Identity
    data: str | None = None
    """A description of the data that was found."""
    chance: float | None = None
    """The score of always predicting the commonest held-out class."""
    examples: str | None = None
    """The first few held-out images, then their masks, packed."""
    fired: dict[str, dict[str, int]] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    gpu_workers: int | None = None
    """How many workers the visible GPUs have the memory for."""


@dataclass(frozen=True)
class Inspection:
    """Compare two arms on one batch, without training."""

    inquiry: Inquiry
    baseline: Arm
    variant: Arm
    seed: int

    @classmethod
    def of(cls, pair: Pair, kind: Literal["diff", "ops"], seed: int, **asked: Any) -> "Inspection":
        inquiry = Inquiry(
            kind=kind,
            baseline=pair.baseline.variant.rewrites,
            variant=pair.variant.variant.rewrites,
            modes=("eval",) if pair.inference else ("train", "eval"),
            **asked,
        )
        return cls(inquiry, pair.baseline, pair.variant, seed)


@dataclass(frozen=True)
class Failure:
    message: str
    refused: bool
    """It is bad input, not a crash."""


Order = Training | Check | Inspection
Answer = Any

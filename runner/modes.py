"""What runs a comparison has, and its unit of evidence: the Mode interface, and its kinds."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal

import numpy as np
from numpy.typing import NDArray

from runner.analysis.errors import InputError, NotApplicableError
from runner.analysis.statistics.unit import Unit
from runner.settings import Section, Text
from runner.store.results import Result


@dataclass(frozen=True)
class PairedScores:
    """A score in each arm for each unit of evidence. NaN is a run that diverged."""

    names: list[str]
    baseline: NDArray[np.float64]
    variant: NDArray[np.float64]


class Mode(Section):
    apply: Literal["training", "inference", "evaluation"] = "training"
    weights: Text | None = None

    unit: ClassVar[Unit] = Unit.SEED
    trains_baseline: ClassVar[bool] = True
    """If not, the baseline is evaluated on `weights`, or on those that its code loads."""
    trains_variant: ClassVar[bool] = True
    """If not, the variant is evaluated on the baseline's weights."""

    @property
    def is_evaluation(self) -> bool:
        """Nothing is trained, and each run's outputs are recorded."""
        return not self.trains_baseline

    def check_variant(self, name: str, changed: Collection[str]) -> None:
        """Raise if a variant that changes these settings cannot be judged in this mode."""

    def scores(self, baseline: Sequence[Result], variant: Sequence[Result]) -> PairedScores:
        """From the two arms' results on the same seeds."""
        old, new = (
            np.array([math.nan if result.score is None else result.score for result in arm])
            for arm in (baseline, variant)
        )
        return PairedScores([str(result.seed) for result in baseline], old, new)


class TrainBoth(Mode):
    """Each arm is trained on each seed."""


class TrainBaseline(Mode):
    """The baseline is trained on each seed, and both arms are evaluated on its weights."""

    trains_variant = False

    def check_variant(self, name: str, changed: Collection[str]) -> None:
        if all(key.startswith(("train.", "data.")) for key in changed):
            raise NotApplicableError(
                f"variant={name} changes only the training, which apply=inference leaves to the "
                "baseline."
            )
        if any(key.startswith(("train.crop", "data.")) for key in changed):
            raise InputError(
                f"variant={name} changes the data, but apply=inference scores both arms on the "
                "same items."
            )


class EvaluateOnly(TrainBaseline):
    """Both arms are evaluated once on fixed weights, and compared item by item."""

    unit = Unit.TEST_ITEM
    trains_baseline = False


def mode_for(given: Mode) -> Mode:
    if given.weights is not None:
        return EvaluateOnly(apply="inference", weights=given.weights)
    if given.apply == "evaluation":
        return EvaluateOnly(apply="evaluation")
    return TrainBaseline(apply="inference") if given.apply == "inference" else TrainBoth()

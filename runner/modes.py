"""Which arms of a comparison are trained. `trial/procedures.py` has what each mode then does."""

from collections.abc import Collection
from typing import Any, Literal

from pydantic import model_validator

from runner.analysis.errors import InputError, NotApplicableError
from runner.settings import Section, Text


class Mode(Section):
    apply: Literal["training", "inference", "evaluation"] = "training"
    weights: Text | None = None

    @model_validator(mode="before")
    @classmethod
    def _weights_mean_inference(cls, given: dict[str, Any]) -> dict[str, Any]:
        valid = given.get("apply", "training") in ("training", "evaluation")
        return (
            given | {"apply": "inference"} if valid and given.get("weights") is not None else given
        )

    @property
    def is_evaluation(self) -> bool:
        """Nothing is trained: both arms run once on `weights`, or on those that the code loads."""
        return self.apply == "evaluation" or self.weights is not None

    @property
    def trains_variant(self) -> bool:
        """If not, the variant is evaluated on the baseline's weights."""
        return self.apply == "training"

    def check_variant(self, name: str, changed: Collection[str]) -> None:
        """Raise if a variant that changes these settings cannot be judged in this mode."""
        if self.trains_variant:
            return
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

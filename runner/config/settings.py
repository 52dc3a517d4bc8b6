"""The settings of a whole trial."""

from typing import Annotated, Literal

from pydantic import Field, model_validator

from runner.settings import Count, Positive, Section, Text


class Settings(Section):
    """What holds for a whole trial, and cannot change a score."""

    baseline: Text
    margin: Positive | None
    alpha: Annotated[float, Field(ge=1e-6, lt=0.5)]
    stop: Literal["all", "early"]
    require: Literal["equivalent", "not_worse"] | None
    workers: Annotated[Count, Field(le=4096)] | Literal["auto"]
    fresh: bool
    out: Text | None
    results: Text
    experiment: Annotated[Text, Field(max_length=200)]

    @model_validator(mode="after")
    def _require_has_a_margin(self) -> "Settings":
        if self.require and self.margin is None:
            raise ValueError(
                f"require={self.require} needs an explicit margin: the gap that matters to you, "
                "in the metric's units, such as margin=0.01"
            )
        return self

"""The settings of a whole trial."""

import re
from typing import Annotated, Literal

from pydantic import Field, field_validator, model_validator

from runner.settings import Count, Positive, Section, Text

_SECONDS = {"d": 86400, "h": 3600, "m": 60, "s": 1}


class Settings(Section):
    """What holds for a whole trial, and cannot change a score."""

    baseline: Text
    margin: Positive | None
    alpha: Annotated[float, Field(ge=1e-6, lt=0.5)]
    stop: Literal["all", "early"]
    require: Literal["equivalent", "not_worse"] | None
    max_changed: Annotated[float, Field(ge=0, lt=1)] | None = None
    workers: Annotated[Count, Field(le=4096)] | Literal["auto"]
    budget: Positive | None = None
    """In seconds."""
    fresh: bool
    out: Text | None
    results: Text
    experiment: Annotated[Text, Field(max_length=200)]

    @field_validator("budget", mode="before")
    @classmethod
    def _in_seconds(cls, budget: object) -> float | None:
        if budget is None:
            return None
        part = r"(\d+\.?\d*|\.\d+) ?(d|h|min|m|s) ?"
        if not re.fullmatch(f"({part})+", str(budget)):
            raise ValueError("give a time with its unit, such as 8h, 90m, 1h30m or 2d")
        return sum(float(n) * _SECONDS[unit[0]] for n, unit in re.findall(part, str(budget)))

    @model_validator(mode="after")
    def _require_has_a_margin(self) -> "Settings":
        if self.require and self.margin is None:
            raise ValueError(
                f"require={self.require} needs an explicit margin: the gap that matters to you, "
                "in the metric's units, such as margin=0.01"
            )
        return self

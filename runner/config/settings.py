"""The settings of a whole trial, and its seeds."""

import math
import re
from collections import Counter
from itertools import islice
from typing import Annotated, Any, Literal

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, RangeSweep
from pydantic import Field, field_validator, model_validator

from runner.analysis.errors import InputError
from runner.settings import Count, Positive, Section, Text

_SECONDS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
MAX_SEEDS = 10_000
_EXAMPLE = "such as seed='range(50)' or seed=0,1,2"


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


def read_seeds(value: Any) -> tuple[int, ...]:
    """The seeds of an override, or of a config value: a number, a list, or text like range(50)."""
    if isinstance(value, str):
        value = OverridesParser.create().parse_override(f"seed={value}")
        if not value.is_sweep_override():
            return _checked_seeds(value.value())
    if not isinstance(value, Override):
        return _checked_seeds(value)
    if not value.is_sweep_override():
        return read_seeds(value.value())
    return _checked_seeds(sweep_values(value, MAX_SEEDS))


def sweep_values(override: Override, limit: int) -> list[Any]:
    """A sweep's values, refusing more than `limit` before any are listed."""
    sweep = override.value()
    if not override.is_discrete_sweep():
        raise InputError(f"{override.input_line} has no list of values; use a,b,c or range(n).")
    vast = False
    if isinstance(sweep, RangeSweep):
        span, step = (sweep.stop or 0) - (sweep.start or 0), sweep.step
        if not (step and abs(span) < math.inf and abs(step) < math.inf):
            raise InputError(f"{override.input_line} needs finite ends, and a step other than 0.")
        vast = (span if step > 0 else -span) > limit * abs(step)
    values = [] if vast else list(islice(override.sweep_iterator(), limit + 1))
    if vast or len(values) > limit:
        raise InputError(f"{override.input_line} has too many values; the limit is {limit:,}.")
    return values


def _checked_seeds(value: Any) -> tuple[int, ...]:
    seeds = value if isinstance(value, list) else [value]
    if not 0 < len(seeds) <= MAX_SEEDS:
        raise InputError(f"seed names {len(seeds)} seeds. Give 1 to {MAX_SEEDS:,}, {_EXAMPLE}.")
    for seed in seeds:
        if type(seed) is not int or not 0 <= seed < 2**32:
            raise InputError(
                f"seed={seed} will not work: seeds are whole numbers from 0 to {2**32 - 1}, "
                f"{_EXAMPLE}."
            )
    [(seed, count)] = Counter(seeds).most_common(1)
    if count > 1:
        raise InputError(f"seed={seed} is given {count} times; a repeat is no new evidence.")
    return tuple(seeds)

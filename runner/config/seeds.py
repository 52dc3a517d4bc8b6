"""Reading and checking the planned seeds."""

import math
from collections import Counter
from itertools import islice
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, RangeSweep

from runner.analysis.errors import InputError

MAX_SEEDS = 10_000
_EXAMPLE = "such as seed='range(50)' or seed=0,1,2"


def read_seeds(value: Any) -> tuple[int, ...]:
    """The seeds of an override, or of a config value: a number, a list, or text like range(50)."""
    if isinstance(value, str):
        value = OverridesParser.create().parse_override(f"seed={value}")
        if not value.is_sweep_override():
            return _checked(value.value())
    if not isinstance(value, Override):
        return _checked(value)
    if not value.is_sweep_override():
        return read_seeds(value.value())
    return _checked(sweep_values(value, MAX_SEEDS))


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


def _checked(value: Any) -> tuple[int, ...]:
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

"""Choosing the last or the best of the values that a run reported under one name."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

from ..errors import InputError, listed
from ..statistics.direction import usual_direction

UNITS = ("epoch", "step", "iter", "iteration")
Moment = tuple[str, float] | None
"""When a value was reported, such as ("epoch", 3)."""

_MOMENTS = [re.compile(rf"(?<![a-z_]){unit}[\s:=#\['\"]{{0,4}}(\d+)", re.I) for unit in UNITS]


@dataclass(frozen=True)
class ScoreQuery:
    """Which of the reported numbers is the score. The fields are the settings under `task.`."""

    metric: str | None = None
    pattern: str | None = None
    pick: Literal["last", "best"] | None = None
    in_line: Literal["first", "last"] | None = None
    """Which value counts, where one line has several under the name."""
    direction: Literal["max", "min"] | None = None


def moment_in(line: str) -> Moment:
    matches = ((unit, pattern.search(line)) for unit, pattern in zip(UNITS, _MOMENTS, strict=True))
    return next(((unit, float(match[1])) for unit, match in matches if match), None)


def position_of_score(
    values: Sequence[float], moments: Sequence[Moment], query: ScoreQuery, name: str
) -> int:
    """A run that ends on a value that is not finite has diverged, whatever came before."""
    last, times = len(values) - 1, _last_phase(moments)
    if not is_history(moments):
        if not query.pick:
            raise InputError(
                f"The values of {name} are not listed in the order of training "
                f"({listed([f'{time:g}' for time in times[-8:]], 8)}), so the last one printed is "
                "not the final one. Choose with task.pick=best or task.pick=last."
            )
        last -= times[::-1].index(max(times))
    if query.pick != "best" or not math.isfinite(values[last]):
        return last
    if not (direction := query.direction or usual_direction(name)):
        raise InputError(f"Is a higher or a lower {name} best? Add task.direction=max or min.")
    finite = (position for position, value in enumerate(values) if math.isfinite(value))
    return (max if direction == "max" else min)(finite, key=values.__getitem__)


def is_history(moments: Sequence[Moment]) -> bool:
    """False for a list that is sorted by something else, such as the score.

    A history may start again, go back to a checkpoint, or close by repeating one earlier epoch.
    """
    times = _last_phase(moments)
    falls = [n for n, (before, now) in enumerate(pairwise(times), 1) if now < before]
    if not all(times[n] in times[:n] for n in falls):
        return False
    return not falls or times[-1] == max(times) or falls == [len(times) - 1]


def _last_phase(moments: Sequence[Moment]) -> list[float]:
    """The epochs or steps since their count last began again, as it does for a second fold."""
    times: list[float] = []
    for before, now in pairwise([None, *moments]):
        if not (before and now and before[0] == now[0]) or now[1] == times[0] < times[-1]:
            times = []
        times += [now[1]] if now else []
    return times

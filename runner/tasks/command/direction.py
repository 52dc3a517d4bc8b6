"""Which way is better for the metric of a user's command."""

from collections.abc import Sequence
from dataclasses import dataclass

from runner.analysis.report import task_notes
from runner.analysis.statistics.direction import usual_direction
from runner.store.results import Outcome
from runner.tasks.command.details import observed

_RUNS_FOR_A_TREND = 2  # always the first, so that later runs cannot turn a verdict round


@dataclass(frozen=True)
class Direction:
    lower_is_better: bool
    guessed: str | None = None
    """The grounds, if it is not known."""


def direction_of(stated: str | None, metric: str, baseline: Sequence[Outcome]) -> Direction:
    label = next(filter(None, (observed(run).label for run in baseline)), None)
    if known := stated or usual_direction(metric) or usual_direction(label or ""):
        return Direction(known == "min")
    curves = [run.score_curve for run in baseline[:_RUNS_FOR_A_TREND]]
    trends = {_trend(curve) for curve in curves}
    if trends == {"falls"} or trends == {"rises"}:
        return Direction("falls" in trends, task_notes.grounds_for_direction(trends.pop()))
    return Direction(False, task_notes.grounds_for_direction(None))


def _trend(curve: Sequence[float]) -> str | None:
    part = max(len(curve) // 3, 1)
    change = sum(curve[-part:]) - sum(curve[:part])
    return None if not change else "falls" if change < 0 else "rises"

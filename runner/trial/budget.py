"""How long a plan will take, and how many of its seeds fit in a given time."""

import itertools
import statistics
from collections.abc import Iterator

from runner.analysis.statistics.interval import MIN_SEEDS
from runner.trial.runs import RunTable


def seconds_by_seed(table: RunTable, workers: int) -> list[float]:
    """The time until the missing runs of each planned seed, and of those before it, have ended."""
    each = {
        key: statistics.median(times)
        for key in table.arms
        if (times := [r.wall_seconds for (own, _), r in table.results.items() if own == key])
    }
    missing = (
        [each.get(key, 0.0) for key, arm in table.arms.items() if not table.has_ended(arm, seed)]
        for seed in table.seeds
    )
    return list(_with_workers(missing, workers))


def _with_workers(seeds: Iterator[list[float]], workers: int) -> Iterator[float]:
    free_at = [0.0] * workers
    for runs in seeds:
        for seconds in runs:
            free_at[free_at.index(min(free_at))] += seconds
        yield max(free_at)


def seeds_that_fit(table: RunTable, workers: int, seconds: float) -> int:
    """Only times go into this, and no score, so the plan is as good as one made beforehand."""
    ends = seconds_by_seed(table, workers)
    return max(sum(1 for _ in itertools.takewhile(lambda end: end <= max(seconds, 0), ends)), 1)


def fit_note(seeds: int, budget: float) -> str:
    few = (
        f" That is too few for any but a large gap: a verdict takes {MIN_SEEDS}."
        if seeds < MIN_SEEDS
        else ""
    )
    return f"A budget of {duration(budget)} fits {seeds} seed{'s' if seeds > 1 else ''}.{few}"


def duration(seconds: float) -> str:
    for unit, size in (("h", 3600), ("min", 60)):
        if seconds >= 1.5 * size:
            return (
                f"{seconds / size:.3g} {unit}"
                if seconds < 999 * size
                else f"{seconds / size:.0f} {unit}"
            )
    return f"{seconds:.2g} s"

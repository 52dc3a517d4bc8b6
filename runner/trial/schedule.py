"""What to run next, how long that will take, and when a variant has had enough seeds."""

import heapq
import math
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import islice

from runner.analysis.statistics.stopping import Look, looks, stops_at
from runner.config.settings import Settings
from runner.execution.requests import RunSeeds
from runner.trial.pairs import CheckedPair
from runner.trial.procedures import procedure_for
from runner.trial.runs import RunId, RunTable


class Schedule:
    def __init__(self, table: RunTable, settings: Settings) -> None:
        self._table, self._settings, self._margin = table, settings, settings.margin
        self.plan_looks()

    def plan_looks(self) -> None:
        """Decide after how many of the table's seeds a variant may stop early."""
        table, settings = self._table, self._settings
        level = settings.alpha / len(table.pairs)
        early = settings.stop == "early" and not table.pairs[0].planned.mode.is_evaluation
        self._looks = looks(len(table.seeds), level) if early else ()
        self._passed = {pair.keys: 0 for pair in table.pairs}
        self._stopped: set[tuple[str, str]] = set()
        self._alike: dict[tuple[str, str], int] = {}
        """The pairs that train alike bit for bit, with the seeds that showed it."""

    def look(self, pair: CheckedPair) -> Look | None:
        """The look at which the pair stopped, or else its next one."""
        has_looks = self._looks and pair.keys not in self._alike
        return self._looks[self._passed[pair.keys]] if has_looks else None

    def stopped(self, pair: CheckedPair) -> bool:
        return pair.keys in self._stopped

    def seeds(self, pair: CheckedPair) -> Sequence[int]:
        """The seeds that the pair's verdict rests on."""
        if pair.keys in self._alike:
            return self._table.seeds[: self._alike[pair.keys]]
        look = self.look(pair)
        return self._table.seeds[: look.seeds if look and self.stopped(pair) else None]

    def take_looks(self) -> Iterator[CheckedPair]:
        """Gives each pair that stops. Looks go by planned order, so workers cannot sway them."""
        for pair in self._undecided():
            opening = pair.variant.arm.needs.opening_seeds
            runs, missing = self._table.paired(pair, self._table.seeds[:opening])
            if opening > 1 and not missing and pair.baseline.arm.task.review(runs).trains_alike:
                self._alike[pair.keys] = opening
                yield pair
                continue
            for look in self._looks[self._passed[pair.keys] : -1]:
                runs, missing = self._table.paired(pair, self._table.seeds[: look.seeds])
                if missing:
                    break
                review = pair.baseline.arm.task.review(runs)
                scores = procedure_for(pair.planned.mode, self._table).scores(runs)
                sign = -1 if review.lower_is_better else 1
                if not review.doubt and stops_at(
                    sign * scores.baseline,
                    sign * scores.variant,
                    look,
                    margin=self._margin,
                    step=review.step,
                    precision=review.precision,
                ):
                    self._stopped.add(pair.keys)
                    yield pair
                    break
                self._passed[pair.keys] += 1

    def runs_left(self) -> int:
        arms = {checked.key: checked for pair in self._undecided() for checked in pair.arms}
        table = self._table
        return sum(not table.has_ended(arm, seed) for arm in arms.values() for seed in table.seeds)

    def requests(self, seeds: int | None = None) -> list[RunSeeds]:
        """All that is left to run for the first so many seeds."""
        return list(self._requests(self._table.seeds[:seeds]))

    def wave(self, workers: int) -> list[RunSeeds]:
        """Up to the next look that can be taken, and on until every worker has as much to do."""
        for seeds in sorted({look.seeds for p in self._undecided() if (look := self.look(p))}):
            if needed := len(self.requests(seeds)):
                filled = math.ceil(needed / workers) * workers
                return list(islice(self._requests(self._table.seeds), filled))
        return self.requests()

    def _undecided(self) -> list[CheckedPair]:
        return [
            pair
            for pair in self._table.pairs
            if not (
                self.stopped(pair)
                or pair.keys in self._alike
                or any(map(self._table.always_crashes, pair.keys))
            )
        ]

    def _requests(self, seeds: Sequence[int]) -> Iterator[RunSeeds]:
        by_mode = defaultdict(list)
        for pair in self._undecided():
            by_mode[pair.planned.mode].append(pair)
        requested: set[RunId] = set()
        for seed in seeds:
            for mode, pairs in by_mode.items():
                for request in procedure_for(mode, self._table).requests(pairs, seed):
                    if (request.checked.key, seed) not in requested:  # as part of a stack
                        requested.update((request.checked.key, s) for s in request.seeds)
                        yield request


def seconds_by_seed(table: RunTable, workers: int) -> list[float]:
    """The time until the missing runs of each planned seed, and of those before it, have ended."""
    each = {
        key: statistics.median(times)
        for key in table.arms
        if (times := [r.wall_seconds for (own, _), r in table.results.items() if own == key])
    }
    free_at, ends = [0.0] * workers, []
    for seed in table.seeds:
        for key, arm in table.arms.items():
            if not table.has_ended(arm, seed):
                heapq.heapreplace(free_at, free_at[0] + each.get(key, 0.0))
        ends.append(max(free_at))
    return ends


def duration(seconds: float) -> str:
    for unit, size in (("h", 3600), ("min", 60)):
        if (count := seconds / size) >= 1.5:
            return f"{count:{'.3g' if count < 999 else '.0f'}} {unit}"
    return f"{seconds:.2g} s"

"""What to train next, and when a variant has had enough seeds."""

import math
from collections.abc import Iterator, Sequence
from itertools import islice

from runner.analysis.statistics.stopping import Look, looks, stops_at
from runner.config.schema import LoopArm, Settings
from runner.trial.contests import Contest
from runner.trial.ledger import Ledger, Run
from runner.trial.scores import Scores
from runner.worker.orders import Subject, Training


class Schedule:
    def __init__(self, ledger: Ledger, settings: Settings) -> None:
        self._ledger, self._margin = ledger, settings.margin
        level = settings.alpha / len(ledger.contests)
        early = settings.stop == "early" and not ledger.contests[0].pair.checkpoint
        self._looks = looks(len(ledger.seeds), level) if early else ()
        self._passed = {contest.keys: 0 for contest in ledger.contests}
        self._stopped: set[tuple[str, str]] = set()

    def look(self, contest: Contest) -> Look | None:
        """The look at which the contest stopped, or else its next one."""
        return self._looks[self._passed[contest.keys]] if self._looks else None

    def stopped(self, contest: Contest) -> bool:
        return contest.keys in self._stopped

    def seeds(self, contest: Contest) -> Sequence[int]:
        """Those that its verdict rests on."""
        look = self.look(contest)
        return self._ledger.seeds[: look.seeds if look and self.stopped(contest) else None]

    def take_looks(self) -> Iterator[Contest]:
        """Gives each contest that stops. Looks go by planned order, so workers cannot sway them."""
        for contest in self._open():
            for look in self._looks[self._passed[contest.keys] : -1]:
                scores = Scores.of(contest, self._ledger, self._ledger.seeds[: look.seeds])
                if scores.missing_runs:
                    break
                sign = -1 if scores.lower_is_better else 1
                baseline, variant = scores.arrays
                if stops_at(
                    sign * baseline,
                    sign * variant,
                    look,
                    margin=self._margin,
                    step=scores.step,
                    precision=scores.precision,
                ):
                    self._stopped.add(contest.keys)
                    yield contest
                    break
                self._passed[contest.keys] += 1

    def runs_left(self) -> int:
        subjects = {s.key: s for contest in self._open() for s in contest.subjects}.values()
        return sum(
            not self._ledger.settled(s, seed) for s in subjects for seed in self._ledger.seeds
        )

    def orders(self, seeds: int | None = None) -> list[Training]:
        """All that is left to train for the first so many seeds."""
        return list(self._orders(self._ledger.seeds[:seeds]))

    def wave(self, workers: int) -> list[Training]:
        """Up to the next look that can be taken, and on until every worker has as much to do."""
        for seeds in sorted({look.seeds for c in self._open() if (look := self.look(c))}):
            if needed := len(self.orders(seeds)):
                filled = math.ceil(needed / workers) * workers
                return list(islice(self._orders(self._ledger.seeds), filled))
        return self.orders()

    def _open(self) -> list[Contest]:
        hopeless = self._ledger.tally.hopeless
        return [
            c for c in self._ledger.contests if not (self.stopped(c) or any(map(hopeless, c.keys)))
        ]

    def _orders(self, seeds: Sequence[int]) -> Iterator[Training]:
        ledger = self._ledger
        trained: dict[str, tuple[Subject, dict[str, Subject]]] = {}
        for contest in self._open():
            _, evaluated = trained.setdefault(contest.baseline.key, (contest.baseline, {}))
            if contest.pair.inference:
                evaluated[contest.variant.key] = contest.variant
            else:
                trained[contest.variant.key] = contest.variant, {}
        ordered: set[Run] = set()
        for seed in seeds:
            for subject, evaluated in trained.values():
                if (subject.key, seed) in ordered:
                    continue
                others = dict(evaluated)
                wanted = tuple(s for s in others.values() if not ledger.settled(s, seed))
                if wanted and (stored := ledger.get(subject, seed)):
                    assert isinstance(subject.arm, LoopArm)
                    if subject.arm.weights or ledger.has_weights(stored):
                        yield Training(subject, (seed,), evaluated=wanted, source=stored.id)
                    else:
                        others |= {follower.key: follower for follower in ledger.drop(stored)}
                if not ledger.settled(subject, seed):
                    stack = ledger.stack(subject, seed)
                    block = dict.fromkeys(stack or (seed,))
                    missing = tuple(s for s in block if not ledger.settled(subject, s))
                    ordered.update((subject.key, s) for s in missing)
                    yield Training(subject, missing, stack, tuple(others.values()))

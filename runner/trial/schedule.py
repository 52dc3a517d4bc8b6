"""What to train next, and when a variant has had enough seeds."""

import math
from collections.abc import Iterator, Sequence
from itertools import islice

from runner.analysis.statistics.stopping import Look, looks, stops_at
from runner.config.schema import LoopArm, Settings
from runner.trial.ledger import Ledger, Run
from runner.trial.pairs import KeyedPair
from runner.trial.scores import Scores
from runner.worker.orders import KeyedArm, Training


class Schedule:
    def __init__(self, ledger: Ledger, settings: Settings) -> None:
        self._ledger, self._margin = ledger, settings.margin
        level = settings.alpha / len(ledger.pairs)
        early = settings.stop == "early" and not ledger.pairs[0].planned.checkpoint
        self._looks = looks(len(ledger.seeds), level) if early else ()
        self._passed = {pair.keys: 0 for pair in ledger.pairs}
        self._stopped: set[tuple[str, str]] = set()

    def look(self, pair: KeyedPair) -> Look | None:
        """The look at which the pair stopped, or else its next one."""
        return self._looks[self._passed[pair.keys]] if self._looks else None

    def stopped(self, pair: KeyedPair) -> bool:
        return pair.keys in self._stopped

    def seeds(self, pair: KeyedPair) -> Sequence[int]:
        """Those that its verdict rests on."""
        look = self.look(pair)
        return self._ledger.seeds[: look.seeds if look and self.stopped(pair) else None]

    def take_looks(self) -> Iterator[KeyedPair]:
        """Gives each pair that stops. Looks go by planned order, so workers cannot sway them."""
        for pair in self._open():
            for look in self._looks[self._passed[pair.keys] : -1]:
                scores = Scores.of(pair, self._ledger, self._ledger.seeds[: look.seeds])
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
                    self._stopped.add(pair.keys)
                    yield pair
                    break
                self._passed[pair.keys] += 1

    def runs_left(self) -> int:
        keyed_arms = {s.key: s for pair in self._open() for s in pair.keyed_arms}.values()
        return sum(
            not self._ledger.settled(s, seed) for s in keyed_arms for seed in self._ledger.seeds
        )

    def orders(self, seeds: int | None = None) -> list[Training]:
        """All that is left to train for the first so many seeds."""
        return list(self._orders(self._ledger.seeds[:seeds]))

    def wave(self, workers: int) -> list[Training]:
        """Up to the next look that can be taken, and on until every worker has as much to do."""
        for seeds in sorted({look.seeds for pair in self._open() if (look := self.look(pair))}):
            if needed := len(self.orders(seeds)):
                filled = math.ceil(needed / workers) * workers
                return list(islice(self._orders(self._ledger.seeds), filled))
        return self.orders()

    def _open(self) -> list[KeyedPair]:
        hopeless = self._ledger.tally.hopeless
        return [
            pair
            for pair in self._ledger.pairs
            if not (self.stopped(pair) or any(map(hopeless, pair.keys)))
        ]

    def _orders(self, seeds: Sequence[int]) -> Iterator[Training]:
        ledger = self._ledger
        trained: dict[str, tuple[KeyedArm, dict[str, KeyedArm]]] = {}
        for pair in self._open():
            _, evaluated = trained.setdefault(pair.baseline.key, (pair.baseline, {}))
            if pair.planned.inference:
                evaluated[pair.variant.key] = pair.variant
            else:
                trained[pair.variant.key] = pair.variant, {}
        ordered: set[Run] = set()
        for seed in seeds:
            for keyed, evaluated in trained.values():
                if (keyed.key, seed) in ordered:
                    continue
                others = dict(evaluated)
                wanted = tuple(s for s in others.values() if not ledger.settled(s, seed))
                if wanted and (stored := ledger.get(keyed, seed)):
                    assert isinstance(keyed.arm, LoopArm)
                    if keyed.arm.weights or ledger.has_weights(stored):
                        yield Training(keyed, (seed,), evaluated=wanted, source=stored.id)
                    else:
                        others |= {follower.key: follower for follower in ledger.drop(stored)}
                if not ledger.settled(keyed, seed):
                    stack = ledger.stack(keyed, seed)
                    block = dict.fromkeys(stack or (seed,))
                    missing = tuple(s for s in block if not ledger.settled(keyed, s))
                    ordered.update((keyed.key, s) for s in missing)
                    yield Training(keyed, missing, stack, tuple(others.values()))

"""Evaluations in which one arm calls its whole model, and the other one part after another."""

from dataclasses import replace

from runner.instrument.lockstep.items import Match, Pool
from runner.instrument.lockstep.paired_call import PairedCall
from runner.instrument.lockstep.records import CallRecord


class CallsInParts:
    """Without gradients, only its weights show that a call goes on from the one before.

    Weights are given in the baseline's numbers. `begin` and `add_next` return the variant's calls
    once they have run the same weights as the baseline's, with the last one compared.
    """

    def __init__(self, pool: Pool) -> None:
        self._pool, self._has_left_some = pool, False
        self._chain: list[PairedCall] = []
        self._to_come: frozenset[int] = frozenset()
        self.of_the_baseline: set[CallRecord] = set()
        """Its calls that go on from another, and so hold no items of their own."""

    @property
    def are_left_over(self) -> bool:
        return self._has_left_some or bool(self._chain)

    def begin(self, call: PairedCall, weights: frozenset[int]) -> list[PairedCall]:
        assert call.match
        self._has_left_some, self._chain = self.are_left_over, []
        theirs = call.match.first.weights & set(call.numbers.values())
        if weights < theirs:
            self._chain, self._to_come = [call], theirs - weights
        elif weights > theirs and (last := self._last_of(call.match, weights - theirs)):
            return [_joined(call, last, call)]
        else:
            self._has_left_some = True
        return []

    def is_next(self, call: PairedCall, weights: frozenset[int]) -> bool:
        return bool(self._chain and not call.match and weights and weights <= self._to_come)

    def add_next(self, call: PairedCall, weights: frozenset[int]) -> list[PairedCall]:
        self._to_come -= weights
        if self._to_come:
            self._chain.append(call)
            return []
        chain, self._chain = self._chain, []
        assert chain[0].match
        return [*chain, _joined(call, chain[0].match, chain[0])]

    def _last_of(self, match: Match, weights: frozenset[int]) -> Match | None:
        """The same items, in the baseline's call that runs the last of these weights."""
        parts, counts = [], {}
        for part in match.parts:
            to_come, last = weights, part.call
            for call in self._pool.after(part.call):
                if not (to_come and call.weights & to_come):
                    break
                to_come, last = to_come - call.weights, call
                self.of_the_baseline.add(call)
            if to_come:
                return None
            parts.append(part._replace(call=last))
            counts[last] = match.counts[part.call]
        return replace(match, parts=parts, counts=counts)


def _joined(last: PairedCall, match: Match, first: PairedCall) -> PairedCall:
    call = PairedCall(last.watcher, last.live, replace(match, names={}), last.numbers)
    call.is_split_otherwise, call.is_joined, call.not_compared = False, True, first.not_compared
    call.compare_as_it_was()
    return call

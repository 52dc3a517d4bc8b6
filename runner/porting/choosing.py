"""Which replacement goes where: an exact one if any fits, and else the one with the least error."""

import glob
import itertools
import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

from runner.analysis.errors import listed
from runner.analysis.numerics import progress
from runner.analysis.numerics.difference import Kind
from runner.analysis.numerics.target import OpCall, Target, is_named
from runner.analysis.tensors.distances import finite
from runner.inspection.replaying import Replay
from runner.instrument.model_calls import ModelCall
from runner.porting.question import Leftover, Replacement
from runner.rewriting.catalogue import Catalogue, CatalogueEntry
from runner.rewriting.rewrite import Rewrite

Chain = tuple[CatalogueEntry, ...]
"""A replacement, and those that replace what it needs."""
_MOST_CHAINS = 8
_EXACT_ERROR = 1e-3
"""A replacement that is exact by its class and errs by more than this here is not used as such."""


@dataclass(frozen=True)
class _Choice:
    op: str
    chain: Chain
    places: frozenset[str]
    error: float


class Chooser:
    def __init__(
        self, call: ModelCall, fixed: Sequence[Rewrite], target: Target, catalogue: Catalogue
    ) -> None:
        self._catalogue = catalogue
        self._call, self._fixed, self._target = call, tuple(fixed), target
        self._choices: list[_Choice] = []
        self._given_up: dict[str, str] = {}
        """The replacements that were tried, each with the op that it could not do without."""
        self.rewrites = self._fixed

    def answer(self, offenders: Sequence[OpCall]) -> bool:
        """Choose for these, or take back a choice that led to them. False if it can do neither."""
        places: dict[str, set[str]] = defaultdict(set)
        for call in offenders:
            places[call.source].add(call.place)
        before = len(self._choices)
        for op in progress.over(list(places), "Choosing replacements"):
            if choice := self._best(op, places[op]):
                self._choices.append(choice)
                self.rewrites = self._restricted()
        return len(self._choices) > before or self._take_back(offenders)

    @property
    def replaced(self) -> list[Replacement]:
        used = {rewrite.replacement for rewrite in self.rewrites}
        chains = ([e for e in c.chain if e.rewrites[-1].replacement in used] for c in self._choices)
        return [
            Replacement(
                _short(choice.op),
                [entry.name for entry in chain],
                max((entry.kind for entry in chain), key=lambda kind: Kind(kind).rank)
                if choice.error <= _EXACT_ERROR
                else "different",
                _is_exact(chain) and choice.error <= _EXACT_ERROR,
                sorted(choice.places),
                finite(choice.error),
            )
            for choice, chain in zip(self._choices, chains, strict=True)
            if chain
        ]

    @property
    def cautions(self) -> list[str]:
        return [
            f"{name} holds for finite inputs. An infinite one can spread as NaN."
            for name in dict.fromkeys(name for one in self.replaced for name in one.variants)
            if self._catalogue[name].finite_only
        ]

    def leftovers(self, offenders: Sequence[OpCall]) -> list[Leftover]:
        places: dict[tuple[str, str], dict[str, None]] = defaultdict(dict)
        for call in offenders:
            places[call.op, call.source][call.place] = None
        return [
            Leftover(op, list(own), self._why(op, source)) for (op, source), own in places.items()
        ]

    def _why(self, op: str, source: str) -> str:
        origin = "" if _short(op) == _short(source) else f"it comes from {_short(source)}, and "
        names = [entry.name for entry in self._removing(source)]
        if not names:
            return f"{origin}the catalogue has no replacement for that"
        needs = [f"{n} needs {self._given_up[n]}" for n in names if n in self._given_up]
        return origin + (listed(needs, 3) or f"this call is beyond {listed(names, 3)}")

    def _best(self, op: str, places: Collection[str]) -> _Choice | None:
        def order(chain: Chain) -> tuple[object, ...]:
            return self._lacks(chain), not _is_exact(chain), chain[0].fallback, len(chain)

        chains = sorted(
            (c for entry in self._usable(op) for c in self._chains((entry,))), key=order
        )
        if not chains:
            return None
        replay, tried = Replay([self._call], self.rewrites), list[_Choice]()
        for chain in chains:
            if tried and self._lacks(chain) > self._lacks(tried[0].chain):
                break
            found = replay.under(_rewrites([chain]))
            own = found.fired[: len(chain[0].rewrites)]
            reached = frozenset(own[-1]).intersection(places) if all(own) else frozenset()
            if reached and not found.raised and math.isfinite(found.error):
                tried.append(_Choice(op, chain, reached, found.error))
                if _is_exact(chain) and found.error <= _EXACT_ERROR:
                    return tried[-1]
        return min(tried, key=lambda choice: choice.error, default=None)

    def _removing(self, op: str) -> Iterator[CatalogueEntry]:
        entries = self._catalogue.values()
        return (e for e in entries if any(is_named(op, f"aten.{name}") for name in e.removes))

    def _usable(self, op: str) -> list[CatalogueEntry]:
        return [entry for entry in self._removing(op) if entry.name not in self._given_up]

    def _chains(self, start: Chain) -> list[Chain]:
        """Each way to go on from the last entry of `start`."""
        lacking = [f"aten.{op}" for op in start[-1].needs if self._target.lacks(f"aten.{op}")]
        ways = [
            [
                c[len(start) :]
                for e in self._usable(op)
                if e not in start
                for c in self._chains((*start, e))
            ]
            for op in lacking
        ]
        combined = itertools.islice(itertools.product(*filter(None, ways)), _MOST_CHAINS)
        return [tuple(dict.fromkeys(itertools.chain(start, *rest))) for rest in combined]

    def _lacks(self, chain: Chain) -> bool:
        removed = {op for entry in chain[1:] for op in entry.removes}
        needs = {op for entry in chain for op in entry.needs} - removed
        return any(self._target.lacks(f"aten.{op}") for op in needs)

    def _restricted(self) -> tuple[Rewrite, ...]:
        """The chosen rewrites, each left out of the call sites that the target supports."""
        wanted: dict[str, set[str]] = defaultdict(set)
        for choice in self._choices:
            for entry in choice.chain:
                wanted[entry.rewrites[-1].replacement] |= choice.places
        rewrites, replay = (
            _rewrites([c.chain for c in self._choices]),
            Replay([self._call], self._fixed),
        )
        for number, fired in enumerate(replay.under(rewrites).fired):
            own = wanted.get(rewrites[number].replacement, fired.keys())
            if others := tuple(map(glob.escape, sorted(fired.keys() - own))):
                rewrites[number] = replace(rewrites[number], excepting=others)
        counts = replay.under(rewrites).fired
        return (*self._fixed, *(one for one, fired in zip(rewrites, counts, strict=True) if fired))

    def _take_back(self, offenders: Sequence[OpCall]) -> bool:
        for choice, call in itertools.product(self._choices[::-1], offenders):
            for entry in choice.chain[::-1] if call.place in choice.places else ():
                names = (call.op, call.source, *call.aliases)
                if any(is_named(name, f"aten.{op}") for name in names for op in entry.needs):
                    self._given_up[entry.name] = _short(call.op)
                    self._choices.remove(choice)
                    self.rewrites = self._restricted()
                    return True
        return False


def _rewrites(chains: Sequence[Chain]) -> list[Rewrite]:
    own = (rewrite for chain in chains for entry in chain for rewrite in entry.rewrites)
    return [replace(rewrite, in_replacements=True) for rewrite in dict.fromkeys(own)]


def _is_exact(chain: Sequence[CatalogueEntry]) -> bool:
    return all(entry.is_exact for entry in chain)


def _short(op: str) -> str:
    return op.split(".")[1] if op.startswith("aten.") else op

"""The smallest set of sites whose removal restores a model's outputs."""

import bisect
import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from runner.analysis.numerics import progress

S = TypeVar("S", bound=Hashable)


@dataclass(frozen=True)
class Culprits(Generic[S]):
    remove: Sequence[S]
    together: Sequence[S] = ()
    saved: Mapping[S, float] = field(default_factory=dict)
    """By how much removing each site alone lowers the error, where that was measured."""


def find_culprits(
    alone: Mapping[S, float], without: Callable[[frozenset[S]], float], tolerance: float
) -> Culprits[S]:
    """`alone` is each site's error by itself, and `without` measures the error of all the others.

    No site of the answer can be put back. Trying every set would be the only proof of more.
    """
    without = functools.cache(without)
    whole, by_own_error = without(frozenset()), sorted(alone, key=lambda site: -alone[site])

    def restores(sites: Sequence[S]) -> bool:
        return len(sites) == len(alone) or without(frozenset(sites)) <= tolerance

    if alone[by_own_error[0]] >= whole / 2 and restores(by_own_error[:1]):
        return Culprits(by_own_error[:1])
    left = {s: without(frozenset([s])) for s in progress.over(by_own_error, "Without each site")}
    by_what_is_left = sorted(by_own_error, key=left.__getitem__)
    if enough := [site for site in by_what_is_left if left[site] <= tolerance]:
        together = enough if len(enough) > 1 and all(alone[s] < whole / 2 for s in enough) else []
        return Culprits(enough[:1], together, {site: whole - left[site] for site in enough})
    found = []
    for order in dict.fromkeys(map(tuple, (by_own_error, by_what_is_left))):
        sizes = range(len(order) + 1)
        removed = list(order[: bisect.bisect_left(sizes, True, key=lambda n: restores(order[:n]))])
        for site in progress.over(removed[::-1], "Putting sites back"):
            if restores(fewer := [other for other in removed if other != site]):
                removed = fewer
        found.append(removed)
    return Culprits(min(found, key=len))

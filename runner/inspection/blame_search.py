"""Finding which call sites to remove, from the outputs' error with some of them switched on."""

import bisect
import functools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field

from runner.analysis.numerics import progress

CallSite = tuple[int, str]
"""A rewrite's number, and the module in which it fires."""
Group = tuple[CallSite, ...]
"""Sites that are switched on and off together. In all but a huge model, each is a group."""
_ONE_BY_ONE, _FIRST_GROUPS, _MOST_GROUPS, _FEW = 256, 8, 48, 3


def most_passes(sites: int) -> int:
    """That `effects_alone` makes."""
    return sites if sites <= _ONE_BY_ONE else 2 * _MOST_GROUPS - _FIRST_GROUPS


def effects_alone(
    sites: Sequence[CallSite], only: Callable[[Group], float], tolerance: float
) -> dict[Group, float]:
    """Each group's error by itself. The worst group is halved for as long as it matters."""
    size = 1 if len(sites) <= _ONE_BY_ONE else math.ceil(len(sites) / _FIRST_GROUPS)
    groups = [tuple(sites[start : start + size]) for start in range(0, len(sites), size)]
    found = {group: only(group) for group in progress.over(groups, "Each site or group alone")}
    while len(found) < _MOST_GROUPS:
        large = [group for group in found if len(group) > 1 and found[group] > tolerance / 2]
        if not large:
            break
        del found[worst := max(large, key=found.__getitem__)]
        progress.doing(f"Halving a group of {len(worst)} sites")
        found |= {half: only(half) for half in _halves(worst)}
    return found


def narrowed(remove: Sequence[Group], restores: Callable[[Collection[Group]], bool]) -> list[Group]:
    """Where a few groups must go, the part of each that must."""
    kept = list(remove)
    for number in range(len(kept)) if len(kept) <= _FEW else ():
        while len(kept[number]) > 1:
            others = kept[:number] + kept[number + 1 :]
            enough = (half for half in _halves(kept[number]) if restores([*others, half]))
            if (half := next(enough, None)) is None:
                break
            kept[number] = half
    return kept


def _halves(group: Group) -> tuple[Group, Group]:
    return group[: len(group) // 2], group[len(group) // 2 :]


@dataclass(frozen=True)
class Culprits:
    remove: Sequence[Group]
    together: Sequence[Group] = ()
    saved: Mapping[Group, float] = field(default_factory=dict)
    """By how much removing each site alone lowers the error, where that was measured."""


def find_culprits(
    alone: Mapping[Group, float],
    without: Callable[[frozenset[Group]], float],
    tolerance: float,
) -> Culprits:
    """The smallest set of sites found whose removal restores the outputs.

    `alone` is each site's error by itself, and `without` measures the error of all the others. No
    site of the answer can be put back. Trying every set would be the only proof of more.
    """
    without = functools.cache(without)
    whole, by_own_error = without(frozenset()), sorted(alone, key=lambda site: -alone[site])

    def restores(sites: Sequence[Group]) -> bool:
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

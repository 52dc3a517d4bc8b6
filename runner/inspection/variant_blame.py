"""`blame`: each rewrite's and each call site's effect on the outputs, and which to remove."""

import bisect
import functools
import glob
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from runner.analysis.errors import InputError, NotApplicableError, listed
from runner.analysis.numerics import progress
from runner.analysis.numerics.classification import leaving_no_trace
from runner.analysis.outputs.changes import ROUNDING
from runner.analysis.outputs.wording import percent
from runner.analysis.tensors.distances import finite
from runner.inspection.questions import (
    Blame,
    BlameQuestion,
    ErrorLeft,
    RewriteEffect,
    SiteEffect,
    only_rank_0,
    other_ranks,
)
from runner.inspection.replaying import Replay, ReplayResult, lowest_precision, some_items
from runner.instrument.model_calls import ModelCall, Sample
from runner.rewriting.rewrite import Rewrite, never_fired

CallSite = tuple[int, str]
"""A rewrite's number, and the module in which it fires."""
_ITEMS_TO_RANK, _PASSES_TO_RANK = 4, 128
_RESTORED, _SHARE_LEFT = 0.01, 0.1
_FEW = 3


@leaving_no_trace()
def variant_blame(sample: Sample, question: BlameQuestion) -> Blame:
    rewrites = question.rewrites
    progress.doing("Running both arms on the captured items", now=True)
    everything = _replay([sample.first, *sample.later], question)
    whole = everything.under(rewrites, predictions=True)
    if whole.raised:
        raise InputError(f"The variant raises {whole.raised}. See seedtrial diff.")
    if not any(whole.fired):
        raise NotApplicableError(never_fired({rewrites[0].label: {}}, whole.missed))
    floor = max(ROUNDING, 4 * lowest_precision(everything.calls))
    tolerance = question.tolerance or max(min(_RESTORED, _SHARE_LEFT * whole.error), floor)

    affordable = _PASSES_TO_RANK // sum(map(len, whole.fired))
    few = everything.worst_part(whole, rewrites, max(1, min(_ITEMS_TO_RANK, affordable)))
    each = [few.under([one]) for one in progress.over(rewrites, "Each rewrite alone")]
    # A rewrite may take calls that another removes, so each has its own places too.
    places = [
        [*together | alone.fired[0]] for together, alone in zip(whole.fired, each, strict=True)
    ]
    calls = {(n, place): count for n, own in enumerate(whole.fired) for place, count in own.items()}

    def without(removed: Collection[CallSite]) -> list[Rewrite]:
        return list(_without(rewrites, places, removed))

    known = [(n, place) for n, own in enumerate(places) for place in own]
    alone = {
        site: few.under(without([other for other in known if other != site])).error
        for site in progress.over(list(calls), "Each site alone")
    }
    culprits, after = Culprits([]), whole
    if whole.error > tolerance:
        scale = few.under(rewrites).error / whole.error if math.isfinite(whole.error) else 1
        for replay, limit in ((few, tolerance * min(scale, 3)), (everything, tolerance)):
            culprits = find_culprits(alone, lambda s, r=replay: r.under(without(s)).error, limit)  # type: ignore[misc]
            after = everything.under(without(culprits.remove), predictions=True)
            if after.error <= tolerance:
                break
    effects = {site: max(alone[site], culprits.saved.get(site, 0)) for site in alone}
    at_fault = {*culprits.remove, *culprits.together}
    sites = {
        site: SiteEffect(site[1], rewrites[site[0]].label, finite(effects[site]), calls[site])
        for site in sorted(effects, key=lambda site: (site not in at_fault, -effects[site]))
    }
    remove, together = (
        [sites[s] for s in sites if s in own] for own in (culprits.remove, culprits.together)
    )
    ranked = sorted(zip(rewrites, each, strict=True), key=lambda pair: -pair[1].error)
    gone = {
        n
        for n, own in enumerate(whole.fired)
        if own and all((n, p) in culprits.remove for p in own)
    }
    left = [(n, place) for n in gone for place in places[n]]
    finding = _finding(whole, after, tolerance, remove, together)
    return Blame(
        finding=f"{only_rank_0(sample.ranks)}. {finding}" if sample.ranks > 1 else finding,
        items=everything.items,
        tolerance=tolerance,
        sites=list(sites.values()),
        rewrites=[RewriteEffect(one.label, finite(found.error)) for one, found in ranked],
        remove=remove,
        together=together,
        before=ErrorLeft(finite(whole.error), whole.predictions_changed),
        after=ErrorLeft(finite(after.error), after.predictions_changed),
        repaired=(*question.baseline, *without([*culprits.remove, *left])),
        trains=not sample.never_trained,
        notes=list(_notes(sample, rewrites, whole, few)),
        not_covered=other_ranks(sample.ranks),
    )


def _replay(calls: Sequence[ModelCall], question: BlameQuestion) -> Replay:
    """One huge batch is cut down."""
    found, most = Replay(calls, question.baseline), 2 * question.items
    if len(calls) == 1 and found.items > most:
        rows = range(0, found.items, found.items // most)
        return some_items(calls[0], found.items, rows, question.baseline) or found
    return found


def _without(
    rewrites: Sequence[Rewrite], places: Sequence[Sequence[str]], removed: Collection[CallSite]
) -> Iterator[Rewrite]:
    for number, (rewrite, own) in enumerate(zip(rewrites, places, strict=True)):
        off = [place for place in own if (number, place) in removed]
        if len(off) < len(own) or not own:
            left_out = (*rewrite.left_out, *map(glob.escape, off))
            yield replace(rewrite, excepting=left_out or None)


def _finding(
    whole: ReplayResult,
    after: ReplayResult,
    tolerance: float,
    remove: Sequence[SiteEffect],
    together: Sequence[SiteEffect],
) -> str:
    size = f"differ by {percent(whole.error)}" if math.isfinite(whole.error) else "are not finite"
    if not remove:
        return (
            f"No site is at fault on these items: the outputs {size}, which is within the "
            f"tolerance ({percent(tolerance)})."
        )
    verb = "" if math.isfinite(whole.error) else " they differ"
    checked = f"The outputs {size}, and without {'it' if len(remove) == 1 else 'those'}{verb} by "
    checked += f"{percent(after.error)}." if math.isfinite(after.error) else "as much."
    if after.error > tolerance:
        return f"No set of sites was found whose removal restores the outputs. {checked}"
    if together:
        names = " and ".join(site.place for site in together)
        return (
            f"The sites {names} only matter together: each does little alone, and removing "
            f"{remove[0].place} is enough. {checked}"
        )
    if len(remove) == 1:
        return f"At fault: {remove[0].place} ({remove[0].rewrite}). {checked}"
    rewrites = list(dict.fromkeys(site.rewrite for site in remove))
    if len(remove) <= _FEW:
        names = ", ".join(site.place for site in remove)
        return f"No one site is at fault: {len(remove)} must go ({names}). {checked}"
    return (
        f"No one site is at fault: the error is spread over {len(remove)} sites of "
        f"{listed(rewrites, _FEW)}. {checked}"
    )


def _notes(
    sample: Sample, rewrites: Sequence[Rewrite], whole: ReplayResult, few: Replay
) -> Iterator[str]:
    yield (
        f"Effects are the outputs' relative error with that site or rewrite alone, on the "
        f"{f'{few.items} items' if few.items > 1 else 'item'} that moved most."
    )
    if not sample.never_trained:
        yield (
            "The code trains, and this is the forward pass on its first weights. Only a trial "
            "shows what a rewrite does to training."
        )
    for rewrite, fired in zip(rewrites, whole.fired, strict=True):
        if not fired:
            yield f"{rewrite.label} did not fire in these calls, so it is not judged."
    yield from dict.fromkeys(whole.missed)


@dataclass(frozen=True)
class Culprits:
    remove: Sequence[CallSite]
    together: Sequence[CallSite] = ()
    saved: Mapping[CallSite, float] = field(default_factory=dict)
    """By how much removing each site alone lowers the error, where that was measured."""


def find_culprits(
    alone: Mapping[CallSite, float],
    without: Callable[[frozenset[CallSite]], float],
    tolerance: float,
) -> Culprits:
    """The smallest set of sites found whose removal restores the outputs.

    `alone` is each site's error by itself, and `without` measures the error of all the others. No
    site of the answer can be put back. Trying every set would be the only proof of more.
    """
    without = functools.cache(without)
    whole, by_own_error = without(frozenset()), sorted(alone, key=lambda site: -alone[site])

    def restores(sites: Sequence[CallSite]) -> bool:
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

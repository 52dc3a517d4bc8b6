"""`blame`: each rewrite's and each call site's effect on the outputs, and which to remove."""

import glob
import itertools
import math
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from runner.analysis.coverage import Coverage
from runner.analysis.errors import InputError, NotApplicableError, listed, percent
from runner.analysis.numerics import progress
from runner.analysis.numerics.classification import leaving_no_trace
from runner.analysis.outputs.changes import ROUNDING
from runner.analysis.tensors.distances import finite
from runner.inspection.blame_search import (
    CallSite,
    Culprits,
    Group,
    effects_alone,
    find_culprits,
    most_passes,
    narrowed,
)
from runner.inspection.questions import (
    Blame,
    BlameQuestion,
    ErrorLeft,
    RewriteEffect,
    SiteEffect,
)
from runner.inspection.replaying import Replay, ReplayResult, lowest_precision, some_items
from runner.instrument.model_calls import ModelCall, Sample
from runner.rewriting.rewrite import Rewrite, never_fired

_ITEMS_TO_RANK, _PASSES_TO_RANK = 4, 128
_RESTORED, _SHARE_LEFT = 0.01, 0.1
_FEW, _WORTH_SAYING = 3, 10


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
    began = time.monotonic()
    each = [few.under([one]) for one in progress.over(rewrites, "Each rewrite alone")]
    _say_how_long(sum(map(len, whole.fired)), (time.monotonic() - began) / len(rewrites))
    # A rewrite may take calls that another removes, so each has its own places too.
    places = [
        [*together | alone.fired[0]] for together, alone in zip(whole.fired, each, strict=True)
    ]
    calls = {(n, place): count for n, own in enumerate(whole.fired) for place, count in own.items()}

    def without(groups: Iterable[Iterable[CallSite]]) -> list[Rewrite]:
        return list(_without(rewrites, places, set(itertools.chain(*groups))))

    known = {(n, place) for n, own in enumerate(places) for place in own}
    alone = effects_alone(
        list(calls), lambda group: few.under(without([known.difference(group)])).error, tolerance
    )
    culprits, after = Culprits([]), whole
    if whole.error > tolerance:
        scale = few.under(rewrites).error / whole.error if math.isfinite(whole.error) else 1
        for replay, limit in ((few, tolerance * min(scale, 3)), (everything, tolerance)):
            culprits = _culprits(alone, lambda s, r=replay: r.under(without(s)).error, limit)  # type: ignore[misc]
            after = everything.under(without(culprits.remove), predictions=True)
            if after.error <= tolerance:
                break

    measured = {
        site: SiteEffect(site[1], rewrites[site[0]].label, finite(effect), calls[site], len(group))
        for group in alone
        for effect in [max(alone[group], culprits.saved.get(group, 0))]
        for site in group
    }
    removed, joined = (set(itertools.chain(*own)) for own in (culprits.remove, culprits.together))

    def order(site: CallSite) -> tuple[bool, float]:
        effect = measured[site].effect
        return site not in removed and site not in joined, -math.inf if effect is None else -effect

    sites = {site: measured[site] for site in sorted(measured, key=order)}
    remove, together = ([sites[s] for s in sites if s in own] for own in (removed, joined))
    ranked = sorted(zip(rewrites, each, strict=True), key=lambda pair: -pair[1].error)
    gone = {n for n, own in enumerate(whole.fired) if own and all((n, p) in removed for p in own)}
    left = [(n, place) for n in gone for place in places[n]]
    idle = tuple(r.label for r, fired in zip(rewrites, whole.fired, strict=True) if not fired)
    return Blame(
        finding=_finding(whole, after, tolerance, remove, together),
        items=everything.items,
        tolerance=tolerance,
        sites=list(sites.values()),
        rewrites=[RewriteEffect(one.label, finite(found.error)) for one, found in ranked],
        remove=remove,
        together=together,
        before=ErrorLeft(finite(whole.error), whole.predictions_changed),
        after=ErrorLeft(finite(after.error), after.predictions_changed),
        repaired=(*question.baseline, *without([removed, left])),
        trains=not sample.never_trained,
        notes=list(_notes(sample, rewrites, whole, few)),
        coverage=sample.coverage + Coverage((f"{everything.items} items",), ("other items",), idle),
    )


def _say_how_long(sites: int, seconds_a_pass: float) -> None:
    if (seconds := most_passes(sites) * seconds_a_pass) > _WORTH_SAYING or most_passes(
        sites
    ) < sites:
        how = "by groups" if most_passes(sites) < sites else "one by one"
        progress.doing(
            f"Ranking {sites:,} sites {how} will take up to about {math.ceil(seconds)} s, and "
            "finding those to remove up to twice as long.",
            now=True,
        )


def _culprits(
    alone: Mapping[Group, float], without: Callable[[Collection[Group]], float], tolerance: float
) -> Culprits:
    found = find_culprits(alone, without, tolerance)

    def restores(groups: Collection[Group]) -> bool:
        return without(groups) <= tolerance

    together = [part for group in found.together for part in narrowed([group], restores)]
    return replace(found, remove=narrowed(found.remove, restores), together=together)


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
        return f"At fault: module {remove[0].place} ({remove[0].rewrite}). {checked}"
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
        "A site is one rewrite in one module. Its effect is the outputs' relative error with only "
        f"that in force, on the "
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

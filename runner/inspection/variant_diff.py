"""`diff` for a variant: a class at each place where it fires, and the growth through the model."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from runner.analysis.errors import InputError, NotApplicableError
from runner.analysis.numerics.diff import classify
from runner.analysis.numerics.difference import ROOT, Difference, Kind, Place
from runner.analysis.numerics.layers import growth
from runner.analysis.numerics.observe import Call
from runner.analysis.numerics.pair import Pair
from runner.inspection.sites import ForwardPasses, run_forward
from runner.rewriting.rewrite import Rewrite, never_fired
from runner.tasks.interface import Sample

_PLACES_PROBED = 3  # for each rewrite; the other places get their real inputs only


def variant_diff(
    sample: Sample, baseline: Sequence[Rewrite], variant: Sequence[Rewrite], modes: Sequence[str]
) -> Difference:
    old = run_forward(sample.baseline, baseline, sample.batch, modes)
    new = run_forward(sample.variant, variant, sample.batch, modes)
    for seen in (old, new):
        if reason := never_fired(seen.fired, seen.missed):
            if seen.may_act_outside:
                raise NotApplicableError(
                    f"The rewrite {seen.may_act_outside} never fires in the model's forward, which "
                    "is all that diff looks at. If it acts outside it, as a loss does, compare "
                    "the two forms in a pair file."
                )
            raise NotApplicableError(reason)
    found = list(_at_each_place(old, new))
    if sample.baseline is not sample.variant:
        calls = [replace(Call.of(*sample.batch), mode=mode) for mode in modes]
        whole = classify(Pair(sample.baseline, sample.variant), calls, probing=False)
        if whole.kind is not Kind.IDENTICAL:
            found.append((Place(ROOT, "its settings", whole.kind, whole.cause, False), whole))
    if not found:
        raise InputError(
            "The variant leaves the model's forward as it is, so only a trial can judge it."
        )
    layers = (growth(old.layers[mode], new.layers[mode]) for mode in modes)
    worst = _combined(found)
    return replace(worst, layers=next(filter(None, layers), ()), notes=(*worst.notes, *new.missed))


def _at_each_place(old: ForwardPasses, new: ForwardPasses) -> Iterator[tuple[Place, Difference]]:
    probed: Counter[Rewrite] = Counter()
    for key, site in (old.sites | new.sites).items():
        before, after = old.sites.get(key), new.sites.get(key)
        if before and after and before.rewrite.replacement == after.rewrite.replacement:
            continue
        pair = Pair(*(arm.replacement if arm else site.original for arm in (before, after)))
        probed[site.rewrite] += 1
        probing = probed[site.rewrite] <= _PLACES_PROBED
        found = classify(pair, list(site.calls.values()), probing=probing)
        yield Place(site.place, str(site.rewrite), found.kind, found.cause, probing), found


def _combined(found: Sequence[tuple[Place, Difference]]) -> Difference:
    worst_place, worst = max(found, key=lambda item: item[1].kind.rank)
    hazards = {
        place.rewrite: [f"at {place.name}, {h}" for h in d.hazards]
        for place, d in reversed(found)
        if d.hazards
    }
    notes = list(worst.notes)
    for place, edge in found:
        if edge.trigger:
            near = "come near" if edge.trigger.reached else "stay clear of"
            notes.append(
                f"At {place.name}, the real activations of this batch {near} {edge.trigger.probe}."
            )
    if len(found) > _PLACES_PROBED:
        notes.append(
            f"Unusual inputs were tried at the first {_PLACES_PROBED} places of each rewrite."
        )
    return replace(
        worst,
        cause=f"At {worst_place.name}, {worst.cause[0].lower()}{worst.cause[1:]}",
        measurements=tuple(replace(m, place=p.name) for p, d in found for m in d.measurements),
        hazards=tuple(hazard for texts in hazards.values() for hazard in texts),
        notes=tuple(notes),
        places=tuple(place for place, _ in found),
    )

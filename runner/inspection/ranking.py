"""One answer from the findings on every call, with the worst place first."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from runner.analysis.numerics.classing import across_modes
from runner.analysis.numerics.difference import Difference, Place, after_comma, without_repeats
from runner.inspection.examining import Finding
from runner.rewriting.rewrite import Rewrite

Placed = tuple[Place, Difference]


def by_place(findings: Sequence[Finding]) -> list[Placed]:
    groups: dict[tuple[str, Rewrite], list[Finding]] = defaultdict(list)
    for finding in findings:
        groups[finding.place, finding.rewrite].append(finding)
    return list(map(_at_one_place, groups.values()))


def combined(found: Sequence[Placed]) -> Difference:
    def badness(place: Place) -> tuple[int, float, bool]:
        size = math.inf if place.relative is None else place.relative
        return place.kind.rank, size, not place.same_as

    found = sorted(found, key=lambda one: badness(one[0]), reverse=True)
    own = [(place, one) for place, one in found if not place.same_as] or found
    place, worst = found[0]
    hazards = {
        place.rewrite: [f"at {place.name}, {hazard}" for hazard in one.hazards]
        for place, one in reversed(own)
        if one.hazards
    }
    unprobed = [place.name for place, _ in found if not place.probed]
    return replace(
        worst,
        cause=f"At {place.name}, {after_comma(worst.cause)}",
        measurements=tuple(replace(m, place=p.name) for p, d in found for m in d.measurements),
        hazards=tuple(hazard for texts in hazards.values() for hazard in texts),
        notes=tuple(dict.fromkeys([*_other_causes(own, place), *worst.notes, *_reached(own)])),
        places=tuple(place for place, _ in found),
        covered=without_repeats(text for _, one in found for text in one.covered),
        not_covered=(f"unusual values at {len(unprobed)} of the places",) if unprobed else (),
        provisos=tuple(dict.fromkeys(text for _, one in found for text in one.provisos)),
    )


def _at_one_place(findings: Sequence[Finding]) -> Placed:
    def badness(finding: Finding) -> tuple[int, float]:
        return finding.difference.kind.rank, finding.size

    ranked = sorted(findings, key=badness, reverse=True)
    each_mode: dict[str | None, Difference] = {}
    for mode in dict.fromkeys(finding.mode for finding in findings):
        worst, *others = (finding for finding in ranked if finding.mode == mode)
        each_mode[mode] = worst.difference
        if worst.apart_here and any(
            not one.apart_here and one.call != worst.call for one in others
        ):
            cause = f"{worst.difference.cause} That is on its call with {worst.call}; others agree."
            each_mode[mode] = replace(worst.difference, cause=cause)
    found, worst = across_modes(each_mode), ranked[0]
    found = replace(
        found,
        hazards=without_repeats(h for one in ranked for h in one.difference.hazards),
        covered=without_repeats(
            [*found.covered, *(c for one in ranked for c in one.difference.covered)]
        ),
        provisos=tuple(dict.fromkeys(p for one in ranked for p in one.difference.provisos)),
    )
    repeats = all(finding.same_as not in (None, finding.place) for finding in findings)
    place = Place(
        worst.place,
        str(worst.rewrite),
        found.kind,
        found.cause,
        probed=any(finding.probed for finding in findings),
        relative=worst.size if math.isfinite(worst.size) else None,
        calls=len(findings),
        same_as=worst.same_as if repeats else None,
    )
    return place, found


def _other_causes(found: Sequence[Placed], headline: Place) -> Iterator[str]:
    """One rewrite's fault must not hide another's."""
    said = {headline.rewrite}
    for place, one in found:
        if place.rewrite not in said and not one.within("rounding"):
            said.add(place.rewrite)
            yield f"Also, at {place.name}, {after_comma(one.cause)}"


def _reached(found: Sequence[Placed]) -> Iterator[str]:
    """For each rewrite, the place that is nearest to its edge."""
    edges = [(place, one.trigger) for place, one in found if one.trigger]
    edges.sort(key=lambda edge: edge[1].reached)
    for place, trigger in {place.rewrite: (place, trigger) for place, trigger in edges}.values():
        near = "come near" if trigger.reached else "stay clear of"
        if trigger.probe != "the given inputs":
            yield f"At {place.name}, the real activations of this batch {near} {trigger.probe}."

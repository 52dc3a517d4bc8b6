"""Classing each call that a rewrite takes, and ranking the places of those calls, worst first."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from runner.analysis.coverage import Coverage
from runner.analysis.numerics import progress
from runner.analysis.numerics.classification import (
    Effort,
    NothingComparedError,
    across_modes,
    classify,
)
from runner.analysis.numerics.difference import (
    ROOT,
    Difference,
    Kind,
    Place,
    after_comma,
    without_repeats,
)
from runner.analysis.numerics.observe import OUTPUT
from runner.analysis.numerics.shrinking import CallErrors
from runner.inspection.sites import Site
from runner.rewriting.rewrite import Rewrite

_ALWAYS_PROBED, _MOST_PROBED = 3, 8  # forms of call, for each rewrite
_REMEMBERED = 8
REAL_ACTIVATIONS = "the real activations of this batch"
PlaceResult = tuple[Place, Difference]


@dataclass(frozen=True)
class Finding:
    """The class of one call. It holds none of the call's tensors."""

    place: str
    rewrite: Rewrite
    mode: str | None
    call: str
    """Its shapes and options."""
    errors: CallErrors
    difference: Difference
    probed: bool
    same_as: str | None = None

    @property
    def apart_here(self) -> bool:
        """Whether the sides differ on the real inputs themselves."""
        trigger = self.difference.trigger
        return bool(trigger and trigger.is_given) or self.difference.kind is Kind.DIFFERENT

    @property
    def size(self) -> float:
        """The outputs' relative error, unless what differs lies elsewhere."""
        outputs = _largest(self.errors, OUTPUT)
        return _largest(self.errors) if self.apart_here and outputs < 1e-5 else outputs

    def stands_for(self, errors: CallErrors) -> bool:
        """Whether a call of the same form, with these errors, can take this class."""
        if errors.exceed(self.errors) or (
            self.difference.kind is Kind.IDENTICAL and not errors.none
        ):
            return False
        alike = _largest(errors) <= _largest(self.errors) and not self.errors.exceed(errors, 30)
        return alike or not self.apart_here


class CallClassifier:
    """Does the slow work once for calls that have the same form and like errors."""

    def __init__(self, effort: Effort) -> None:
        self._effort = effort
        self._known: dict[object, list[Finding]] = defaultdict(list)
        self._probed: dict[Rewrite, list[str]] = defaultdict(list)
        self.not_compared = Counter[str]()
        """Reasons, with their counts."""

    def classify_all(self, sites: Sequence[Site]) -> list[Finding]:
        """In the order of `sites`, less those at which nothing could be compared."""
        errors = [
            CallErrors.of(s.pair, s.call) for s in progress.over(sites, "Comparing each call")
        ]
        worst_first = sorted(range(len(sites)), key=lambda n: -_largest(errors[n]))
        found = {
            n: self._finding(sites[n], errors[n])
            for n in progress.over(worst_first, "Classing each call")
        }
        return [finding for _, finding in sorted(found.items()) if finding]

    def _finding(self, site: Site, errors: CallErrors) -> Finding | None:
        shapes = [str(tuple(x.shape)) for x in site.call.varied.values()]
        shown = ", ".join(filter(None, [*shapes, site.options]))
        about = site.place, site.rewrite, site.call.mode, shown
        known = self._known[site.rewrite, site.form]
        if alike := next((one for one in known if one.stands_for(errors)), None):
            own = replace(alike.difference, measurements=tuple(errors.measurements))
            return Finding(*about, errors, own, alike.probed, alike.place)
        effort = self._effort_for(site)
        try:
            found = classify(site.pair, site.call, effort, errors)
        except NothingComparedError as error:
            self.not_compared[f"In {_module(site.place)}: {error.finding}"] += 1
            return None
        known[:] = [*known[1 - _REMEMBERED :], Finding(*about, errors, found, effort.probes)]
        return known[-1]

    def _effort_for(self, site: Site) -> Effort:
        """Past a rewrite's first few forms of call, only those with new options are probed."""
        earlier = self._probed[site.rewrite]
        options = f"{site.options} {site.form[-1]}"
        most = _ALWAYS_PROBED if options in earlier else _MOST_PROBED
        if not self._effort.probes or len(earlier) >= most:
            return replace(self._effort, probes=False)
        earlier.append(options)
        return replace(self._effort, other_shapes=None) if earlier[1:] else self._effort


def _largest(errors: CallErrors, kind: str = "") -> float:
    own = (m.relative for m in errors.measurements if m.quantity.startswith(kind))
    found = max((math.inf if error is None else error for error in own), default=0)
    return math.inf if errors.mismatch else found


def by_place(findings: Sequence[Finding]) -> list[PlaceResult]:
    groups: dict[tuple[str, Rewrite], list[Finding]] = defaultdict(list)
    for finding in findings:
        groups[finding.place, finding.rewrite].append(finding)
    return list(map(_at_one_place, groups.values()))


def combined(found: Sequence[PlaceResult]) -> Difference:
    """One answer for all places, led by the worst."""

    def badness(place: Place) -> tuple[int, float, bool]:
        size = math.inf if place.relative is None else place.relative
        return place.kind.rank, size, not place.same_as

    found = sorted(found, key=lambda one: badness(one[0]), reverse=True)
    own = [(place, one) for place, one in found if not place.same_as] or found
    place, worst = found[0]
    hazards = {
        place.rewrite: [f"in {_module(place.name)}, {hazard}" for hazard in one.hazards]
        for place, one in reversed(own)
        if one.hazards
    }
    unprobed = [place.name for place, _ in found if not place.probed]
    return replace(
        worst,
        cause=f"In {_module(place.name)}, {after_comma(worst.cause)}",
        measurements=tuple(replace(m, place=p.name) for p, d in found for m in d.measurements),
        hazards=tuple(hazard for texts in hazards.values() for hazard in texts),
        notes=tuple(dict.fromkeys([*_other_causes(own, place), *worst.notes, *_reached(own)])),
        places=tuple(place for place, _ in found),
        covered=without_repeats(text for _, one in found for text in one.covered),
        not_covered=(f"unusual values at {len(unprobed)} of the places",) if unprobed else (),
        provisos=tuple(dict.fromkeys(text for _, one in found for text in one.provisos)),
    ).covering(Coverage(unseen=tuple(text for _, one in found for text in one.unseen)))


def _at_one_place(findings: Sequence[Finding]) -> PlaceResult:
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
        unseen=tuple(text for one in ranked for text in one.difference.unseen),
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


def _other_causes(found: Sequence[PlaceResult], headline: Place) -> Iterator[str]:
    """One rewrite's fault must not hide another's."""
    said = {headline.rewrite}
    for place, one in found:
        if place.rewrite not in said and not one.within("rounding"):
            said.add(place.rewrite)
            yield f"Also, in {_module(place.name)}, {after_comma(one.cause)}"


def _reached(found: Sequence[PlaceResult]) -> Iterator[str]:
    """For each rewrite, the place that is nearest to its edge."""
    edges = [(place, one.trigger) for place, one in found if one.trigger]
    edges.sort(key=lambda edge: edge[1].reached)
    for place, trigger in {place.rewrite: (place, trigger) for place, trigger in edges}.values():
        near = "come near" if trigger.reached else "stay clear of"
        if not trigger.is_given:
            yield f"In {_module(place.name)}, {REAL_ACTIVATIONS} {near} {trigger.probe}."


def _module(place: str) -> str:
    return "the model's own forward" if place == ROOT else f"module {place}"

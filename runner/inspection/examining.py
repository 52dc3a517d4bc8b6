"""A class for each call that a rewrite takes, with the slow work done once for calls alike."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from runner.analysis.numerics import probes, progress
from runner.analysis.numerics.classing import Effort, NothingComparedError, classify
from runner.analysis.numerics.cutting import Errors
from runner.analysis.numerics.devices import on_the_cpu
from runner.analysis.numerics.difference import Difference, Kind
from runner.analysis.numerics.observe import OUTPUT
from runner.inspection.sites import Site
from runner.rewriting.rewrite import Rewrite

_ALWAYS_PROBED, _MOST_PROBED = 3, 8  # forms of call, for each rewrite
_REMEMBERED = 8


@dataclass(frozen=True)
class Finding:
    """On one call. It holds none of the call's tensors."""

    place: str
    rewrite: Rewrite
    mode: str | None
    call: str
    """Its shapes and options."""
    errors: Errors
    difference: Difference
    probed: bool
    same_as: str | None = None

    @property
    def apart_here(self) -> bool:
        """The sides part on the real inputs themselves."""
        trigger = self.difference.trigger
        on_an_edge = trigger is not None and trigger.probe == probes.given().name
        return on_an_edge or self.difference.kind is Kind.DIFFERENT

    @property
    def size(self) -> float:
        """The outputs' relative error, unless what differs lies elsewhere."""
        outputs = _largest(self.errors, OUTPUT)
        return _largest(self.errors) if self.apart_here and outputs < 1e-5 else outputs

    def stands_for(self, errors: Errors) -> bool:
        if errors.exceed(self.errors) or (
            self.difference.kind is Kind.IDENTICAL and not errors.none
        ):
            return False
        alike = _largest(errors) <= _largest(self.errors) and not self.errors.exceed(errors, 30)
        return alike or not self.apart_here


class Examiner:
    def __init__(self, effort: Effort) -> None:
        self._effort = effort
        self._known: dict[object, list[Finding]] = defaultdict(list)
        self._probed: dict[Rewrite, list[str]] = defaultdict(list)
        self.not_compared = Counter[str]()
        """Reasons, with their counts."""

    def examine(self, sites: Sequence[Site]) -> list[Finding]:
        """In the order of `sites`, less those at which nothing could be compared."""
        errors = [Errors.of(s.pair, s.call) for s in progress.over(sites, "Comparing each call")]
        worst_first = sorted(range(len(sites)), key=lambda n: -_largest(errors[n]))
        found = {
            n: self._finding(sites[n], errors[n])
            for n in progress.over(worst_first, "Classing each call")
        }
        return [finding for _, finding in sorted(found.items()) if finding]

    def _finding(self, site: Site, errors: Errors) -> Finding | None:
        shapes = [str(tuple(x.shape)) for x in site.call.varied.values()]
        about = (
            site.place,
            site.rewrite,
            site.call.mode,
            ", ".join(filter(None, [*shapes, site.options])),
        )
        known = self._known[site.rewrite, site.form]
        if alike := next((one for one in known if one.stands_for(errors)), None):
            own = replace(alike.difference, measurements=tuple(errors.measurements))
            return Finding(*about, errors, own, alike.probed, alike.place)
        effort = self._effort_for(site)
        pair, call, moved = on_the_cpu(site.pair, site.call)
        try:
            found = classify(pair, call, effort, errors if call is site.call else None)
        except NothingComparedError as error:
            self.not_compared[f"At {site.place}: {error}".removesuffix(" Check the inputs.")] += 1
            return None
        found = replace(found, notes=(*found.notes, *filter(None, [moved])))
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


def _largest(errors: Errors, kind: str = "") -> float:
    own = (m.relative for m in errors.measurements if m.quantity.startswith(kind))
    found = max((math.inf if error is None else error for error in own), default=0)
    return math.inf if errors.mismatch else found

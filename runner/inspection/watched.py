"""What the compared steps of a whole run add up to."""

import time
from collections.abc import Sequence
from dataclasses import replace
from typing import NoReturn

from runner.analysis.errors import InputError, NotApplicableError
from runner.analysis.numerics import progress
from runner.analysis.numerics.classing import Effort
from runner.analysis.numerics.difference import MODES, Kind, WholeRun, after_comma
from runner.inspection.examining import Examiner, Finding
from runner.inspection.questions import DiffQuestion, Report
from runner.inspection.ranking import by_place, combined
from runner.inspection.sites import Site
from runner.inspection.variant_diff import effort_for, times
from runner.rewriting.rewrite import Rewrite, never_fired
from runner.rewriting.swaps import Swaps

_SECONDS_A_LINE = 15
_STEPS_TO_FIRE = 64
Key = tuple[str, Rewrite, str | None]
"""A place, its rewrite and a mode."""


class Watched:
    def __init__(self, question: DiffQuestion, report: Report) -> None:
        self._question, self._report = question, report
        self._examiner = Examiner(Effort(probes=False))
        self.twice = False
        """The run has asked for a gradient's own graph."""
        self._compared: set[int] = set()
        self._apart: set[int] = set()
        self._agreed: set[tuple[str, Rewrite]] = set()
        self._first_apart: dict[Key, Finding] = {}
        self._latest: dict[Key, Site] = {}
        self._next_line = time.monotonic() + _SECONDS_A_LINE / 3

    def compare(self, step: int, sites: Sequence[Site]) -> None:
        sites = [
            site for site in sites if site.call.mode in (self._question.options.modes or MODES)
        ]
        findings = self._examiner.examine(sites)
        self._compared |= {step} if findings else set()
        self._latest |= {(site.place, site.rewrite, site.call.mode): site for site in sites}
        for found in (finding for finding in findings if finding.apart_here):
            if not self._apart:
                self._report.say(f"Step {step}: the sides part at {found.place}. The run goes on.")
            self._apart.add(step)
            key = found.place, found.rewrite, found.mode
            self._first_apart.setdefault(key, self._dated(found, step))
        self._agreed |= {(one.call, one.rewrite) for one in findings if not one.apart_here}

    def so_far(self, step: int, swaps: Swaps) -> None:
        if step == _STEPS_TO_FIRE and not any(swaps.fired.values()):  # the run may take a day
            self._refuse_idle_rewrites(swaps)
        if time.monotonic() > self._next_line:
            self._next_line = time.monotonic() + _SECONDS_A_LINE
            counts = f"{len(self._compared)} compared, {len(self._apart)} apart"
            self._report.say(f"Step {step}: {counts}")

    def report(self, steps: int, swaps: Swaps) -> None:
        """The probes are made from the last calls, which have the trained weights."""
        self._refuse_idle_rewrites(swaps)
        latest, options = list(self._latest.values()), self._question.options
        with progress.shown(self._report.say):
            sites = [replace(site, call=replace(site.call, cotangents={})) for site in latest]
            probed = Examiner(effort_for(options, (), twice=self.twice)).examine(sites)
            largest = {s.rewrite: s for s in sorted(sites, key=lambda site: site.call.size)}
            timings = times(list(largest.values()))
        if not (probed or self._first_apart):
            raise InputError(next(iter(self._examiner.not_compared), "No call could be compared."))
        parted = {key[:2] for key in self._first_apart}
        others = [one for one in probed if (one.place, one.rewrite) not in parted]
        found = combined(by_place([*self._first_apart.values(), *others]))
        leads = [
            f"A probe may show why: {after_comma(one.difference.cause)}"
            for one in probed
            if (one.place, one.rewrite) in parted and one.difference.trigger and not one.apart_here
        ]
        skipped = steps - len(self._compared)
        self._report.found(
            replace(
                found,
                notes=(*leads[:1], *found.notes, *swaps.missed),
                not_covered=(*found.not_covered, *([f"{skipped} steps"] if skipped else [])),
                also_changes=self._question.also_changes,
                timings=timings,
                whole_run=WholeRun(
                    steps=steps,
                    compared_steps=len(self._compared),
                    last_compared_step=max(self._compared),
                    reached_at=min(self._apart, default=None),
                    steps_apart=len(self._apart),
                ),
            )
        )

    def refuse(self, error: InputError) -> NoReturn:
        self._report.refuse(error)

    def _dated(self, finding: Finding, step: int) -> Finding:
        """Where such calls used to agree, it is the values that have changed: an edge."""
        found = finding.difference
        if (finding.call, finding.rewrite) in self._agreed:
            found = replace(found, kind=Kind.EDGE)
        cause = found.cause.replace("the given inputs", "the real ones")
        dated = replace(found, cause=f"At step {step}, {after_comma(cause)}")
        return replace(finding, difference=dated, probed=True, same_as=None)

    def _refuse_idle_rewrites(self, swaps: Swaps) -> None:
        if reason := never_fired(swaps.fired, swaps.missed):
            self.refuse(NotApplicableError(reason))

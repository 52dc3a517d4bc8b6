"""A pair's runs, reviewed by their task and for the faults that any task can have."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from runner.analysis.coverage import Coverage
from runner.analysis.errors import InputError, listed
from runner.analysis.report.run_notes import IN_THE_VERDICT, NOT_REACHED, UNSEEN, word
from runner.rewriting.rewrite import never_fired
from runner.store.results import Result
from runner.tasks.interface import PairedRuns, Review


def review(runs: PairedRuns) -> Review:
    found = runs.arms[0].task.review(runs)
    return replace(
        found,
        metric=next((r.metric for r in runs.baseline if r.score is not None), found.metric),
        refusal=_idle_rewrite(runs) or found.refusal or _mixed_metrics(runs),
        warnings=[*_warnings(runs, found), *found.warnings],
        caveats=[
            *found.caveats,
            *dict.fromkeys(
                word(n) for r in runs.variant for n in r.notes if n.code in IN_THE_VERDICT
            ),
        ],
        coverage=found.coverage + _reach(runs),
    )


def _reach(runs: PairedRuns) -> Coverage:
    """Where the rewrites were in force, and where the runs showed that they were not."""
    notes = dict.fromkeys(note for result in runs.variant for note in result.notes)
    left_out, unseen = (
        tuple(phrases[note.code].format(*note.values) for note in notes if note.code in phrases)
        for phrases in (NOT_REACHED, UNSEEN)
    )
    fired = runs.variant[0].fired if runs.variant else {}
    covered = tuple(f"{rewrite} in {listed(list(own), 3)}" for rewrite, own in fired.items() if own)
    return Coverage(covered, left_out, unseen)


def _worded(result: Result) -> list[str]:
    return [*result.warnings, *(word(n) for n in result.notes if n.code not in IN_THE_VERDICT)]


def _idle_rewrite(runs: PairedRuns) -> InputError | None:
    for arm, results in zip(runs.arms, (runs.baseline, runs.variant), strict=True):
        for first in results[:1]:
            fired = {r.label: first.fired.get(r.label, {}) for r in arm.variant.rewrites}
            if reason := never_fired(fired, _worded(first)):
                return InputError(arm.explain(reason))
    return None


def _mixed_metrics(runs: PairedRuns) -> InputError | None:
    metrics = sorted(
        {result.metric for result in runs.baseline + runs.variant if result.score is not None}
    )
    if len(metrics) > 1:
        return InputError(f"The runs give different scores ({metrics}). Set task.metric.")
    return None


def _warnings(runs: PairedRuns, found: Review) -> Iterator[str]:
    for result in runs.baseline + runs.variant:
        yield from _worded(result)
        for path in result.reads.rewritten[:1] if result.reads else ():
            yield (
                f"Runs read files such as {Path(path).name} and rewrite them, so one may affect "
                "the next."
            )
    seeds = list(zip(runs.baseline, runs.variant, strict=True))
    unpaired = sum(old.initial_weights != new.initial_weights for old, new in seeds)
    if unpaired and found.same_start and runs.arms[1].mode.trains_variant:
        yield (
            f"Pairing failed: on {unpaired} of {len(seeds)} seeds the arms began from different "
            "weights. Look for unseeded randomness, or a checkpoint that one run leaves for the "
            "next."
        )
    starts = {result.initial_weights for result in runs.baseline}
    if len(starts) == 1 < len(seeds) and starts != {None}:
        yield "Every seed began from the same weights, so the verdict is about those alone."

"""From a trial's results to its findings."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

import runner
from runner.analysis.errors import listed
from runner.analysis.report.findings import Cost, Evidence, FailedRun, Findings, ScoreRow
from runner.analysis.statistics.comparison import Labels
from runner.analysis.statistics.design import Design
from runner.config.settings import Settings
from runner.secrets import redact
from runner.store.results import Result, Status
from runner.store.trials import State, TrialRecord
from runner.tasks.interface import PairedRuns, Review
from runner.trial.final_checks import Diffs, StoredDiff
from runner.trial.item_scores import Judged
from runner.trial.pairs import CheckedPair
from runner.trial.procedures import procedure_for
from runner.trial.review import review
from runner.trial.runs import RunTable
from runner.trial.schedule import Schedule


def conclude(
    table: RunTable,
    schedule: Schedule,
    settings: Settings,
    record: TrialRecord,
    earlier: Sequence[TrialRecord],
    diffs: Diffs,
) -> tuple[Findings, list[Result]]:
    """The findings, and the results that they rest on."""
    planned = ((c, seed) for p in table.pairs for c in p.arms for seed in schedule.seeds(p))
    used = {result.id: result for run in planned if (result := table.get(*run))}
    for pair in table.pairs:
        runs, _ = table.paired(pair, table.seeds)
        used |= {r.id: r for r in procedure_for(pair.planned.mode, table).follow_ups(runs)}
    same = same_runs(earlier, record, list(used))
    evidence, rows = [], {}
    is_whole = same and len(same.pairs) == len(same.comparisons)
    known = zip(same.pairs, same.comparisons, strict=True) if same and is_whole else ()
    supports = {tuple(keys): earlier.support for keys, earlier in known}
    for pair in table.pairs:
        seeds = schedule.seeds(pair)
        runs, missing = table.paired(pair, seeds)
        found = review(runs)
        found = replace(found, warnings=[*found.warnings, *_retries(runs, table), *_reread(runs)])
        design = Design(
            margin=settings.margin,
            alpha=settings.alpha,
            comparisons=len(table.pairs),
            lower_is_better=found.lower_is_better,
            look=schedule.look(pair),
            max_seeds=len(table.seeds) if schedule.look(pair) else None,
            stopped_early=schedule.stopped(pair),
            extends_seeds=_seeds_seen_before(pair, runs, table, earlier),
            missing_runs=missing,
            step=found.step,
            precision=found.precision,
            test_items=found.test_items,
            doubt=found.doubt,
        )
        support = supports.get(pair.keys)
        procedure = procedure_for(pair.planned.mode, table)
        labels = _labels(pair, found.metric, procedure.subject)
        with table.refusing(pair):
            judged = procedure.conclude(runs, found, design, labels, support)
        if pair not in table.pairs:
            continue
        evidence.append(_evidence(judged, runs, found, design, diffs.get(pair.keys, StoredDiff())))
        for checked in pair.arms:
            for seed in seeds:
                result = table.get(checked, seed) or table.crashes.get((checked.key, seed))
                rows[checked.key, seed, str(pair.planned.swept)] = ScoreRow(
                    task=checked.identity.task,
                    variant=checked.identity.variant,
                    seed=str(seed),
                    status=result.status.value if result else "missing",
                    score=result.score if result else None,
                    swept=pair.planned.swept,
                    metric=found.metric,
                    lower_is_better=found.lower_is_better,
                    max_seeds=design.max_seeds,
                    metrics=result.metrics if result else {},
                )
    findings = Findings(
        evidence=evidence,
        rows=list(rows.values()),
        command=record.command,
        trial=record.id,
        trained=sum(result.status is not Status.CRASHED for result in table.new.values()),
        reused=len(used.keys() - table.new.keys()),
        failures=list(_failures([*table.crashes.values(), *used.values()])),
        environment=_environment(table),
        refused={name: redact(why) for name, why in table.refused.items()},
    )
    return findings, list(used.values())


def same_runs(
    earlier: Sequence[TrialRecord], record: TrialRecord, used: list[str]
) -> TrialRecord | None:
    """The last trial of this plan that had these very results. Its plots and support are reused."""
    finished = (trial for trial in reversed(earlier) if trial.state is State.FINISHED)
    return next((t for t in finished if (t.plan, t.used) == (record.plan, used)), None)


def _evidence(
    judged: Judged, runs: PairedRuns, found: Review, design: Design, diff: StoredDiff
) -> Evidence:
    (comparison, scores), old, new = judged, runs.baseline, runs.variant
    unreached = []
    if comparison.not_worse and (places := found.coverage.left_out):
        unreached = [f"That does not cover {listed(places, 2)}."]
    return Evidence(
        comparison=replace(
            comparison,
            guessed_direction=found.guessed_direction,
            caveats=tuple(map(redact, (*comparison.caveats, *found.caveats, *unreached))),
            warnings=(*comparison.warnings, *dict.fromkeys(map(redact, found.warnings))),
        ),
        design=design,
        seeds=scores.names,
        baseline=scores.baseline,
        variant=scores.variant,
        curves=([r.curve for r in old], [r.curve for r in new]),
        score_curves=([r.score_curve for r in old], [r.score_curve for r in new]),
        costs=(_cost(old), _cost(new)) if old else None,
        examples=found.examples,
        fired=old[0].fired | new[0].fired if old else {},
        diff=diff.difference,
        why_no_diff=diff.why_not,
    )


def _cost(results: Sequence[Result]) -> Cost:
    used = [result.usage for result in results if result.usage and result.usage.processes]
    return Cost(
        seconds=float(np.median([r.wall_seconds / (len(r.stack) or 1) for r in results])),
        overhead_seconds=float(np.median([u.overhead_seconds for u in used])) if used else None,
        peak_bytes=max((usage.peak_bytes for usage in used), default=None),
        peak_gpu_bytes=max((usage.peak_gpu_bytes for usage in used), default=0) or None,
    )


def _labels(pair: CheckedPair, metric: str, how: str) -> Labels:
    arm, swept = pair.baseline.arm, pair.planned.swept
    shown = {key: redact(text) for key, text in arm.shown().items()}
    subject, settings = arm.task.describe(shown)
    if arm.mode.weights:
        subject += f", with the weights in {shown['weights']}"
        settings["weights"] = shown["weights"]
    subject += how
    if swept:
        subject += f" ({', '.join(f'{key}={value}' for key, value in swept.items())})"
    return Labels(
        baseline=arm.variant.name,
        variant=pair.variant.identity.variant,
        metric=metric,
        task=pair.variant.identity.task,
        subject=redact(subject),
        settings=settings | swept,
        swept=tuple(swept),
        title=pair.planned.title,
    )


def _retries(runs: PairedRuns, table: RunTable) -> Iterator[str]:
    results = runs.baseline + runs.variant
    if retried := [r for r in results if (r.identity.key, r.seed) in table.retried]:
        names = listed([f"{r.identity.variant} seed {r.seed}" for r in retried], 6)
        yield f"These runs were killed or lost their job, and were started again: {names}."


def _reread(runs: PairedRuns) -> Iterator[str]:
    if runs.arms[0].needs.no_reuse and any(r.reread for r in runs.baseline + runs.variant):
        yield (
            "Scores were read from the stored output of the trial before. If your data has "
            "changed since, run this again with fresh=true."
        )


def _seeds_seen_before(
    pair: CheckedPair, runs: PairedRuns, table: RunTable, earlier: Sequence[TrialRecord]
) -> int:
    """How many of these seeds had given a verdict in a trial that planned fewer.

    They count though they were trained again since, as a script's are: the scores are the same.
    """
    seeds = {result.seed for result in runs.variant}
    for trial in earlier:
        if pair.keys in trial.pairs:
            old = filter(
                None, (table.stored.load(n) for n in trial.used if n.startswith(pair.keys[1]))
            )
            if seen := sum(result.seed in seeds and table.is_current(result) for result in old):
                return 0 if set(table.seeds) <= set(trial.seeds) else seen
    return 0


def _failures(results: Sequence[Result]) -> Iterator[FailedRun]:
    for result in results:
        if result.status is not Status.FINISHED:
            error = redact(result.error or "A loss or the score was not finite.")
            identity = result.identity
            yield FailedRun(
                identity.task, identity.variant, result.seed, result.status.value, error
            )


def _environment(table: RunTable) -> dict[str, str]:
    found: dict[str, dict[str, None]] = {"seedtrial": {runner.__version__: None}}
    for identity in (checked.identity for checked in table.arms.values()):
        shown = identity.versions | identity.config
        for name in (*identity.versions, "threads", "stack", "train.tf32", "train.deterministic"):
            if name in shown:
                found.setdefault(name, {})[shown[name]] = None
    return {name: ", ".join(values) for name, values in found.items()}

"""From a trial's results to its findings."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

import runner
from runner.analysis.errors import listed
from runner.analysis.report.findings import Evidence, Example, FailedRun, Findings, ScoreRow
from runner.analysis.statistics.compare import judge
from runner.analysis.statistics.design import Design
from runner.config.schema import Settings
from runner.record.examples import unpack
from runner.record.results import Result, Status
from runner.record.secrets import redact
from runner.record.trials import TrialRecord
from runner.trial.labels import labels_for
from runner.trial.ledger import Ledger
from runner.trial.pairs import KeyedPair
from runner.trial.schedule import Schedule
from runner.trial.scores import Scores
from runner.trial.soundness import warnings_for


def conclude(
    ledger: Ledger,
    schedule: Schedule,
    settings: Settings,
    record: TrialRecord,
    earlier: Sequence[TrialRecord],
    diffs: Mapping[tuple[str, str], dict[str, Any]],
) -> tuple[Findings, list[Result]]:
    """The findings, and the results that they rest on."""
    evidence, rows, used = [], {}, {}
    for pair in ledger.pairs:
        seeds = schedule.seeds(pair)
        scores = Scores.of(pair, ledger, seeds)
        design = Design(
            margin=settings.margin,
            alpha=settings.alpha,
            comparisons=len(ledger.pairs),
            lower_is_better=scores.lower_is_better,
            look=schedule.look(pair),
            max_seeds=len(ledger.seeds) if schedule.look(pair) else None,
            stopped_early=schedule.stopped(pair),
            extends_seeds=_seeds_seen_before(scores, ledger, earlier),
            missing_runs=scores.missing_runs,
            step=scores.step,
            precision=scores.precision,
            test_items=scores.baseline[0].test_items if scores.baseline else None,
        )
        warnings = [*warnings_for(scores), *_retries(scores, ledger)]
        evidence.append(replace(_evidence(scores, design, warnings), diff=diffs.get(pair.keys)))
        for keyed in pair.keyed_arms:
            for seed in seeds:
                result = ledger.get(keyed, seed) or ledger.crashes.get((keyed.key, seed))
                if result and result.status is not Status.CRASHED:
                    used[result.id] = result
                rows[keyed.key, seed, str(pair.planned.swept)] = ScoreRow(
                    task=keyed.identity.task,
                    variant=keyed.identity.variant,
                    seed=str(seed),
                    status=result.status.value if result else "missing",
                    score=result.score if result else None,
                    swept=pair.planned.swept,
                    metric=scores.metric,
                    lower_is_better=scores.lower_is_better,
                    max_seeds=design.max_seeds,
                    metrics=result.metrics if result else {},
                )
    trained = [r for r in ledger.arrived.values() if r.status is not Status.CRASHED]
    findings = Findings(
        evidence=evidence,
        rows=list(rows.values()),
        command=record.command,
        trial=record.id,
        trained=len(trained),
        reused=len(used.keys() - ledger.arrived.keys()),
        failures=list(_failures([*ledger.crashes.values(), *used.values()])),
        environment=_environment(ledger.pairs),
    )
    return findings, list(used.values())


def _evidence(scores: Scores, design: Design, warnings: list[str]) -> Evidence:
    pair = scores.pair
    labels = labels_for(pair, scores.metric)
    baseline, variant = scores.arrays
    names = [str(result.seed) for result in scores.baseline]
    if pair.planned.checkpoint and scores.baseline:
        old, new = scores.baseline[0].item_scores, scores.variant[0].item_scores
        count = len(old or new or [0])
        baseline, variant = (np.array(items or [math.nan] * count) for items in (old, new))
        names, image = [str(item) for item in range(count)], labels.metric == "miou"
        labels = replace(
            labels, unit="test item", metric="mIoU of an image" if image else "accuracy"
        )
        # Had no item changed, the interval would have no width, though this share could change.
        hidden = 0 if image else 1 - design.level ** (1 / count)
        design = replace(design, step=None, test_items=None, precision=hidden, extends_seeds=0)
        warnings.append(
            "The interval is over test items, not seeds: it is about these weights alone."
        )
    comparison = judge(baseline, variant, design, labels)
    changed = [r.metrics["predictions_changed"] for r in scores.variant if r.source and r.metrics]
    return Evidence(
        comparison=replace(
            comparison,
            warnings=(*comparison.warnings, *dict.fromkeys(map(redact, warnings))),
            predictions_changed=float(np.mean(changed)) if changed else None,
        ),
        design=design,
        seeds=names,
        baseline=baseline,
        variant=variant,
        curves=([r.curve for r in scores.baseline], [r.curve for r in scores.variant]),
        examples=_examples(scores),
        fired=scores.baseline[0].fired | scores.variant[0].fired if scores.baseline else {},
    )


def _retries(scores: Scores, ledger: Ledger) -> Iterator[str]:
    results = scores.baseline + scores.variant
    if retried := [r for r in results if (r.identity.key, r.seed) in ledger.retried]:
        names = listed([f"{r.identity.variant} seed {r.seed}" for r in retried], 6)
        yield f"A worker was killed, so these runs were trained again, and then ended: {names}."


def _seeds_seen_before(scores: Scores, ledger: Ledger, earlier: Sequence[TrialRecord]) -> int:
    """How many of these seeds had given a verdict in a trial that planned fewer.

    They count though they were trained again since, as a script's are: the scores are the same.
    """
    seeds, key = {result.seed for result in scores.variant}, scores.pair.variant.key
    for trial in earlier:
        if scores.pair.keys in trial.pairs:
            old = filter(None, (ledger.stored.load(n) for n in trial.used if n.startswith(key)))
            if seen := sum(result.seed in seeds and ledger.is_current(result) for result in old):
                return 0 if set(ledger.seeds) <= set(trial.seeds) else seen
    return 0


def _examples(scores: Scores) -> list[Example]:
    truth = scores.pair.checked.examples
    for old, new in zip(scores.baseline, scores.variant, strict=True):
        if truth and old.predictions and new.predictions:
            arrays = unpack(truth)
            columns = arrays[: len(arrays) // 2], arrays[len(arrays) // 2 :]
            rows = zip(*columns, unpack(old.predictions), unpack(new.predictions), strict=False)
            return [Example(old.seed, *row) for row in rows if row[1].shape == row[3].shape]
    return []


def _failures(results: Sequence[Result]) -> Iterator[FailedRun]:
    for result in results:
        if result.status is not Status.FINISHED:
            error = redact(result.error or "A loss or the score was not finite.")
            identity = result.identity
            yield FailedRun(
                identity.task, identity.variant, result.seed, result.status.value, error
            )


def _environment(pairs: Sequence[KeyedPair]) -> dict[str, str]:
    found: dict[str, dict[str, None]] = {"seedtrial": {runner.__version__: None}}
    for identity in (keyed.identity for pair in pairs for keyed in pair.keyed_arms):
        shown = identity.versions | identity.config
        for name in (*identity.versions, "threads", "stack", "train.tf32", "train.deterministic"):
            if name in shown:
                found.setdefault(name, {})[shown[name]] = None
    return {name: ", ".join(values) for name, values in found.items()}

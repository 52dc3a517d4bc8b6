"""From a trial's results to its findings."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

import runner
from runner.analysis.report.findings import Evidence, Example, FailedRun, Findings, ScoreRow
from runner.analysis.statistics.compare import Design, judge
from runner.analysis.statistics.comparison import Labels
from runner.config.schema import Arm, ExternalArm, FolderData, ScriptTask, Settings
from runner.record.examples import unpack
from runner.record.results import Result, Status
from runner.record.secrets import redact
from runner.record.trials import TrialRecord
from runner.trial.contests import Contest
from runner.trial.ledger import Ledger
from runner.trial.schedule import Schedule
from runner.trial.scores import Scores
from runner.trial.soundness import caveats

_NETWORKS = {"unet": "UNet", "video": "video model"}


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
    for contest in ledger.contests:
        seeds = schedule.seeds(contest)
        scores = Scores.of(contest, ledger, seeds)
        design = Design(
            margin=settings.margin,
            alpha=settings.alpha,
            comparisons=len(ledger.contests),
            lower_is_better=scores.lower_is_better,
            look=schedule.look(contest),
            max_seeds=len(ledger.seeds) if schedule.look(contest) else None,
            stopped_early=schedule.stopped(contest),
            extends_seeds=_seeds_seen_before(scores, ledger, earlier),
            missing_runs=scores.missing_runs,
            step=scores.step,
            precision=scores.precision,
            test_items=scores.baseline[0].test_items if scores.baseline else None,
        )
        evidence.append(replace(_evidence(scores, design), diff=diffs.get(contest.keys)))
        for subject in contest.subjects:
            for seed in seeds:
                result = ledger.get(subject, seed) or ledger.crashes.get((subject.key, seed))
                used.update({result.id: result} if result and result.status != "crashed" else {})
                rows[subject.key, seed, str(contest.pair.swept)] = ScoreRow(
                    task=subject.identity.task,
                    variant=subject.identity.variant,
                    seed=str(seed),
                    status=result.status.value if result else "missing",
                    score=result.score if result else None,
                    swept=contest.pair.swept,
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
        environment=_environment(ledger.contests),
    )
    return findings, list(used.values())


def _evidence(scores: Scores, design: Design) -> Evidence:
    contest = scores.contest
    labels = Labels(
        baseline=contest.baseline.identity.variant,
        variant=contest.variant.identity.variant,
        metric=scores.metric,
        task=contest.variant.identity.task,
        subject=redact(_subject(contest)),
        settings=_settings(contest.pair.baseline) | contest.pair.swept,
        swept=tuple(contest.pair.swept),
    )
    baseline, variant = scores.arrays
    names, warnings = [str(result.seed) for result in scores.baseline], list(caveats(scores))
    if contest.pair.checkpoint and scores.baseline:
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


def _subject(contest: Contest) -> str:
    arm = contest.pair.baseline
    shown = arm.flat() | arm.masked
    if isinstance(arm, ExternalArm):
        subject = shown["task.path" if isinstance(arm.task, ScriptTask) else "task.train"]
    else:
        model = (
            shown["model._target_"]
            if arm.users_model
            else f"the {arm.size} {_NETWORKS[arm.task.name]}"
        )
        data = (
            f"the data in {shown['data.root']}"
            if isinstance(arm.data, FolderData)
            else "synthetic data"
        )
        subject = f"{model} and {data}"
        if arm.weights:
            subject += f", with the weights in {shown['weights']}"
        elif arm.apply == "inference":
            subject += ", rewritten after training"
    swept = ", ".join(f"{key}={value}" for key, value in contest.pair.swept.items())
    return f"{subject} ({swept})" if swept else subject


def _settings(arm: Arm) -> dict[str, Any]:
    settings: dict[str, Any]
    if isinstance(arm, ExternalArm):
        keys, settings = ["task.path", "task.args", "task.train"], {}
    else:
        keys = [
            "data.root",
            *["model._target_"] * arm.users_model,
            *["weights"] * bool(arm.weights),
        ]
        settings = {"size": arm.size, "data": arm.data.name, "apply": arm.apply}
        settings |= {"stack": arm.stack, "train.steps": arm.train.steps}
    shown = arm.flat() | arm.masked
    return settings | {key: redact(shown[key]) for key in keys if key in shown}


def _seeds_seen_before(scores: Scores, ledger: Ledger, earlier: Sequence[TrialRecord]) -> int:
    """How many of these seeds had given a verdict in a trial that planned fewer.

    They count though they were trained again since, as a script's are: the scores are the same.
    """
    seeds, key = {result.seed for result in scores.variant}, scores.contest.variant.key
    for trial in earlier:
        if scores.contest.keys in trial.pairs:
            old = filter(None, (ledger.store.load(n) for n in trial.used if n.startswith(key)))
            if seen := sum(result.seed in seeds and ledger.is_current(result) for result in old):
                return 0 if set(ledger.seeds) <= set(trial.seeds) else seen
    return 0


def _examples(scores: Scores) -> list[Example]:
    truth = scores.contest.checked.examples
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


def _environment(contests: Sequence[Contest]) -> dict[str, str]:
    found: dict[str, dict[str, None]] = {"seedtrial": {runner.__version__: None}}
    for identity in (subject.identity for contest in contests for subject in contest.subjects):
        shown = identity.versions | identity.config
        for name in (*identity.versions, "threads", "stack", "train.tf32", "train.deterministic"):
            if name in shown:
                found.setdefault(name, {})[shown[name]] = None
    return {name: ", ".join(values) for name, values in found.items()}

"""What the driver can ask of a worker, and how a worker answers each."""

import shutil
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Generic, TypeVar

from runner.analysis.errors import InputError, listed
from runner.analysis.outputs.matching import compare_records
from runner.cache.fingerprints import file_fingerprint
from runner.cache.keys import Identity, differences
from runner.cache.reads import Reads
from runner.execution.answering import end_with
from runner.execution.devices import Placement
from runner.execution.messages import Cause, Failure, Reply
from runner.execution.worker import FailedError, Worker
from runner.instrument.spec import Restart
from runner.secrets import redact
from runner.store.files import write_whole
from runner.store.results import (
    MODEL_OUTPUTS,
    OUTPUT,
    WEIGHTS,
    Outcome,
    Result,
    Results,
    Status,
    result_id,
)
from runner.tasks.interface import Arm, KeySources, Preview, Run
from runner.tasks.keys import key_contents, key_settings

T = TypeVar("T")


class Request(ABC, Generic[T]):
    @abstractmethod
    def answers(self, worker: Worker) -> Iterator[T]:
        """May raise `InputError` or `FailedError`, which reach the driver as a `Failure`."""


@dataclass(frozen=True)
class CheckedArm:
    """An arm that is known to run, and the identity under which its results are stored."""

    arm: Arm
    identity: Identity
    placement: Placement
    contents: dict[str, str]
    """The part of the identity that comes from files."""
    preview: Preview

    @property
    def key(self) -> str:
        return self.identity.key

    def edits(self, worker: Worker, *, thorough: bool = False) -> list[str]:
        sources = _sources(worker, {} if thorough else self.contents)
        return differences(self.contents, key_contents(self.arm, sources))

    def __str__(self) -> str:
        return f"{self.identity.variant} on {self.identity.task}"


@dataclass(frozen=True)
class Check(Request[CheckedArm]):
    """Work out an arm's cache key where it will run, and try it briefly."""

    arm: Arm
    baseline: Arm | None = None
    """The arm on whose weights it will be evaluated."""

    def answers(self, worker: Worker) -> Iterator[CheckedArm]:
        arm, placement = self.arm, worker.place(self.arm)
        contents = key_contents(arm, _sources(worker, {}))
        identity = Identity(
            task=arm.task.name,
            variant=arm.variant.name,
            config=key_settings(arm),
            environment=placement.environment | contents,
        )
        run = replace(scratch_run(arm, 0, placement, contents, worker), baseline=self.baseline)
        with in_folder(run, worker, arm.needs.own_process) as run:
            reply = worker.call(partial(arm.task.check, run), run, placement, arm.resources.timeout)
        if not arm.needs.own_process:  # the driver is busy, and the next check needs no fork
            worker.host.server(arm.resources.threads).preload(arm.task.imports)
        yield CheckedArm(arm, identity, placement, contents, value_of(reply))


@dataclass(frozen=True)
class FindEdits(Request[list[str]]):
    """What has changed in an arm's files since it was checked."""

    checked: CheckedArm

    def answers(self, worker: Worker) -> Iterator[list[str]]:
        yield self.checked.edits(worker, thorough=True)


@dataclass(frozen=True)
class Train(Request[str]):
    """Run an arm on one seed, or on one stack of them. Answers with each stored result's id."""

    trial: str
    checked: CheckedArm
    seeds: tuple[int, ...]
    """Those whose results are wanted."""
    stack: tuple[int, ...] = ()
    evaluated: tuple[CheckedArm, ...] = ()
    """The arms that are then evaluated on its weights."""
    source: str | None = None
    """A stored result whose weights stand in for the training."""
    first: bool = False
    """No run has yet shown that the arm works."""

    @property
    def runs(self) -> list[tuple[CheckedArm, int]]:
        arms = self.evaluated if self.source else (self.checked, *self.evaluated)
        return [(checked, seed) for seed in self.seeds for checked in arms]

    def answers(self, worker: Worker) -> Iterator[str]:
        sources = {self.seeds[0]: self.source} if self.source else {}
        for result in () if self.source else self._run(self.checked, self.seeds, worker):
            yield result.id
            if result.status is not Status.CRASHED:
                sources[result.seed] = result.id
        for seed, source in sources.items():
            for other in self.evaluated:
                yield from (result.id for result in self._run(other, (seed,), worker, source))

    def _run(
        self, checked: CheckedArm, seeds: tuple[int, ...], worker: Worker, source: str | None = None
    ) -> list[Result]:
        """Stores the results. A run that was ended from outside has none, and is no crash."""
        arm, context, started = checked.arm, worker.context, time.time()
        stored = Results(context.results)
        names = [result_id(checked.key, seed, self.trial, context.attempt) for seed in seeds]
        folders = tuple(map(stored.attachments, names))
        for folder in folders:  # a try that was stopped may have left a checkpoint there
            shutil.rmtree(folder, ignore_errors=True)
        keeps_weights = arm.mode.trains_baseline and not arm.mode.trains_variant and not source
        fields: dict[str, Any] = {"source": source, "reusable": not arm.needs.no_reuse}
        try:
            placement = _placed_as_checked(checked, worker)
            _refuse_edits(checked, worker)
            run = replace(
                scratch_run(arm, seeds[0], placement, checked.contents, worker),
                seeds=seeds,
                folders=folders,
                stack=() if source else self.stack,
                weights_to=tuple(folder / WEIGHTS for folder in folders if keeps_weights),
                outputs_to=folders[0] / MODEL_OUTPUTS if arm.mode.is_evaluation else None,
                is_repeat=bool(source) and checked.key == self.checked.key,
            )
            if source:
                weights = run.weights or stored.attachments(source) / WEIGHTS
                run = replace(run, weights=weights, baseline=self.checked.arm)
            outcomes, reads = _finished(replace(run, first=self.first), placement, worker)
            if isinstance(outcomes, Restart):
                trying = scratch_run(arm, outcomes.seed, placement, checked.contents, worker)
                _finished(replace(trying, compare_with=outcomes.start), placement, worker)
                shutil.rmtree(folders[0], ignore_errors=True)
                started = time.time()
                outcomes, reads = _finished(run, placement, worker)
            assert not isinstance(outcomes, Restart)
            _refuse_edits(checked, worker)
            fields["reads"] = reads
            if run.outputs_to and source:
                fields |= _compared(run, stored.attachments(source), outcomes[0])
            elif run.outputs_to:
                fields["saved_outputs"] = stored.outputs_fingerprint(names[0])
        except (InputError, FailedError) as error:
            failure = error.failure if isinstance(error, FailedError) else Failure.refusal(error)
            if failure.from_outside:
                raise
            outcomes = [Outcome(status=Status.CRASHED)] * len(seeds)
            fields |= {"error": failure.message, "refused": failure.refused}
            fields["outdated"] = failure.cause is Cause.OUTDATED
        finally:
            if "saved_outputs" not in fields:
                stored.drop_outputs(names[0])
        results = [
            Result(
                **dict(outcome) | fields,
                identity=checked.identity,
                seed=seed,
                stack=list(self.stack),
                trial=self.trial,
                attempt=context.attempt,
                started=started,
                wall_seconds=time.time() - started,
                saved_weights=file_fingerprint(folder / WEIGHTS) if keeps_weights else None,
            )
            for outcome, seed, folder in zip(outcomes, seeds, folders, strict=True)
        ]
        for result in results:
            stored.save(result)
        return results


def _compared(run: Run, baseline_folder: Path, outcome: Outcome) -> dict[str, Any]:
    """The fields of a result that say how its outputs differ from those of the baseline's run."""
    assert run.baseline and run.outputs_to
    changes = compare_records(
        baseline_folder / MODEL_OUTPUTS,
        run.outputs_to,
        class_axis=run.arm.task.axis_of_classes,
        in_order=not run.arm.task.shares_a_process_with(run.baseline.task),
    )
    if not changes or changes.assumed or changes.share_changed is None:
        return {"outputs": changes}
    metrics = outcome.metrics | {"predictions_changed": changes.share_changed}
    return {"outputs": changes, "metrics": metrics}


def _finished(
    run: Run, placement: Placement, worker: Worker
) -> tuple[list[Outcome] | Restart, Reads | None]:
    task, seconds = run.arm.task, run.arm.resources.timeout * (len(run.stack) or 1)
    with in_folder(run, worker, run.arm.needs.own_process) as run:
        reply = worker.call(partial(task.run, run), run, placement, seconds, trains=True)
        for folder in run.folders if reply.output else ():
            write_whole(folder / OUTPUT, redact(reply.output).encode())
        if isinstance(value := reply.value, Restart):
            return value, None
        if isinstance(value, Failure):
            outcome = task.explain_crash(run, reply.output) if value.cause is Cause.CRASH else None
            if outcome is None:
                raise FailedError(value)
            return [outcome], reply.reads
        return [task.finish(run, outcome, reply.output) for outcome in value], reply.reads


@contextmanager
def in_folder(run: Run, worker: Worker, own_process: bool) -> Iterator[Run]:
    if own_process:
        with worker.run_folder() as folder:
            yield replace(run, shared=folder, end=partial(end_with, folder))
    else:
        yield run


def _sources(worker: Worker, earlier: Mapping[str, str]) -> KeySources:
    return KeySources(worker.host.hashes, worker.context.results, earlier)


def scratch_run(
    arm: Arm, seed: int, placement: Placement, contents: Mapping[str, str], worker: Worker
) -> Run:
    """A run whose files are not kept."""
    return Run(
        arm=arm,
        seeds=(seed,),
        device="cuda" if placement.gpu else "cpu",
        results=worker.context.results,
        folders=(worker.context.scratch / uuid.uuid4().hex,),
        cache_key=contents,
        weights=Path(arm.mode.weights) if arm.mode.weights else None,
    )


def value_of(reply: Reply[T]) -> T:
    if isinstance(reply.value, Failure):
        raise FailedError(reply.value)
    return reply.value


def _placed_as_checked(checked: CheckedArm, worker: Worker) -> Placement:
    planned = checked.placement.environment
    placement = worker.place(checked.arm, planned["device"])
    if changes := differences(planned, placement.environment):
        message = (
            f"A job's machine differs from the first job's: {listed(changes, 6)}. Their scores "
            "cannot be compared, so ask the launcher for one kind of node, as with "
            "hydra.launcher.constraint or gres on Slurm, or accelerator_type on Ray."
        )
        raise FailedError(Failure(Cause.OUTDATED, message))
    return placement


def _refuse_edits(checked: CheckedArm, worker: Worker) -> None:
    """A result must never be stored under a key that no longer describes it."""
    if changes := checked.edits(worker):
        message = f"Changed since the trial began: {listed(changes, 6)}. Run the command again."
        raise FailedError(Failure(Cause.OUTDATED, message))

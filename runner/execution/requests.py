"""What the driver can ask of a worker: to check an arm, or to run it as one of the modes does."""

import shlex
import shutil
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Generic, TypeVar

from runner.analysis.errors import InputError, listed
from runner.analysis.outputs.matching import compare_records
from runner.cache.fingerprints import file_fingerprint
from runner.cache.keys import Identity, differences
from runner.cache.reads import Reads
from runner.cache.run_folder import local_scratch
from runner.execution.devices import Placement
from runner.execution.messages import Reply
from runner.execution.worker import FailedError, Worker
from runner.inspection.folder_report import FolderReport
from runner.instrument import calibration
from runner.instrument.model_calls import Sample
from runner.instrument.run_failures import Cause, Failure, end_with
from runner.instrument.spec import Restart
from runner.store.results import (
    MODEL_OUTPUTS,
    WEIGHTS,
    Outcome,
    Result,
    Results,
    Status,
    outputs_fingerprint,
    result_id,
)
from runner.tasks.interface import Arm, KeySources, Preview, Run
from runner.tasks.keys import key_contents, key_settings

T = TypeVar("T")
Fields = dict[str, Any]
"""Some of those of a `Result`."""
Launch = Callable[[Run], list[Fields]]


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
        return str(self.arm)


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
        if arm.task.can_evaluate:  # its check calls the model
            run = replace(run, arm=calibrated(arm, 0, worker))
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


def ask_sample(
    run: Run, question: Callable[[Sample], T], worker: Worker, seconds: float
) -> Reply[T]:
    run = replace(run, methods=bool(run.wanted and run.wanted.methods))
    with in_folder(run, worker, own_process=True) as run:
        return worker.call(partial(_ask, run, question), run, worker.place(run.arm), seconds)


def _ask(run: Run, question: Callable[[Sample], T]) -> T:
    assert run.shared
    run.arm.task.sample(run, partial(FolderReport(run.shared).answer, question))
    raise AssertionError("the task neither gave a sample nor said why")


def calibrated(arm: Arm, seed: int, worker: Worker) -> Arm:
    """If it is quantized, with the batches that calibrate it. That takes a run of their command."""
    if not ((runtime := arm.variant.runtime) and runtime.is_int8):
        return arm
    source = arm
    if runtime.calibration:
        source = replace(arm, task=arm.task.with_command(shlex.split(runtime.calibration)))
    path = local_scratch(worker.context.attempt) / f"{uuid.uuid4().hex}.npz"
    run = scratch_run(source, seed, worker.place(source), {}, worker)
    run = replace(run, follow=True, wanted=calibration.WANTED)
    reply = ask_sample(run, partial(calibration.save_batches, path), worker, arm.resources.timeout)
    if isinstance(failure := reply.value, Failure):
        raise FailedError(
            replace(failure, message=f"In the run that calibrates: {failure.message}")
        )
    return replace(arm, variant=arm.variant.with_runtime(runtime.calibrated_on(str(path))))


def value_of(reply: Reply[T]) -> T:
    if isinstance(reply.value, Failure):
        raise FailedError(reply.value)
    return reply.value


@dataclass(frozen=True)
class RunSeeds(Request[str]):
    """Run an arm on one seed, or on one stack of them. Answers with each stored result's id."""

    trial: str
    checked: CheckedArm
    seeds: tuple[int, ...]
    """Those whose results are wanted."""
    stack: tuple[int, ...] = ()
    followers: tuple[CheckedArm, ...] = ()
    """The arms that then run on what it leaves: its weights, or its outputs."""
    source: str | None = None
    """A stored result of the arm. If given, only the followers run."""
    first: bool = False
    """No run has yet shown that the arm works."""
    alone: bool = False
    """No other run of this trial is going on meanwhile."""

    @abstractmethod
    def execute(self, run: Run, launch: Launch, source: Path | None) -> list[Fields]:
        """Launch the run as the mode needs it. A follower is given its source's attachments."""

    @property
    def runs(self) -> list[tuple[CheckedArm, int]]:
        arms = self.followers if self.source else (self.checked, *self.followers)
        return [(checked, seed) for seed in self.seeds for checked in arms]

    def answers(self, worker: Worker) -> Iterator[str]:
        shares_files = self.alone and self.checked.arm.needs.one_at_a_time
        with worker.turn_in_the_folder() if shares_files else nullcontext():
            yield from self._answers(worker)

    def _answers(self, worker: Worker) -> Iterator[str]:
        sources = {self.seeds[0]: self.source} if self.source else {}
        for result in () if self.source else self._run(self.checked, self.seeds, worker):
            yield result.id
            if result.status is not Status.CRASHED:
                sources[result.seed] = result.id
        for seed, source in sources.items():
            for other in self.followers:
                yield from (result.id for result in self._run(other, (seed,), worker, source))

    def _run(
        self, checked: CheckedArm, seeds: tuple[int, ...], worker: Worker, source: str | None = None
    ) -> list[Result]:
        """Stores the results. A run that was ended from outside has none, and is no crash."""
        arm, attempt, stored = checked.arm, worker.context.attempt, Results(worker.context.results)
        folders = tuple(
            stored.attachments(result_id(checked.key, seed, self.trial, attempt)) for seed in seeds
        )
        for folder in folders:  # a try that was stopped may have left a checkpoint there
            shutil.rmtree(folder, ignore_errors=True)
        started = time.time()

        def launch(run: Run) -> list[Fields]:
            nonlocal started
            run = replace(run, arm=calibrated(run.arm, run.seeds[0], worker))
            outcomes, reads = finished(replace(run, first=self.first), placement, worker)
            if isinstance(outcomes, Restart):
                trying = scratch_run(arm, outcomes.seed, placement, checked.contents, worker)
                finished(replace(trying, compare_with=outcomes.start), placement, worker)
                shutil.rmtree(folders[0], ignore_errors=True)
                started = time.time()
                outcomes, reads = finished(run, placement, worker)
            assert not isinstance(outcomes, Restart)
            _refuse_edits(checked, worker)
            return [dict(outcome, reads=reads) for outcome in outcomes]

        try:
            placement = _placed_as_checked(checked, worker)
            _refuse_edits(checked, worker)
            run = scratch_run(arm, seeds[0], placement, checked.contents, worker)
            run = replace(run, seeds=seeds, folders=folders)
            if source:
                run = replace(run, baseline=self.checked.arm)
            found = self.execute(run, launch, stored.attachments(source) if source else None)
        except (InputError, FailedError) as error:
            failure = error.failure if isinstance(error, FailedError) else Failure.refusal(error)
            if failure.from_outside:
                raise
            crash = Outcome(status=Status.CRASHED, error=failure.message, refused=failure.refused)
            found = [dict(crash, outdated=failure.cause is Cause.OUTDATED)] * len(seeds)
        results = [
            Result(
                **fields,
                identity=checked.identity,
                seed=seed,
                stack=list(self.stack),
                trial=self.trial,
                attempt=attempt,
                started=started,
                wall_seconds=time.time() - started,
                source=source,
                reusable=not arm.needs.no_reuse,
            )
            for fields, seed in zip(found, seeds, strict=True)
        ]
        for result in results:
            stored.save(result)
        return results


class Train(RunSeeds):
    """Train the arm and score it."""

    def execute(self, run: Run, launch: Launch, source: Path | None) -> list[Fields]:
        return launch(replace(run, stack=self.stack))


class TrainAndShare(RunSeeds):
    """Train the arm and keep its weights, on which each follower is scored."""

    def execute(self, run: Run, launch: Launch, source: Path | None) -> list[Fields]:
        if source:
            return launch(replace(run, weights=source / WEIGHTS))
        paths = tuple(folder / WEIGHTS for folder in run.folders)
        found = launch(replace(run, stack=self.stack, weights_to=paths))
        return [
            fields | {"saved_weights": file_fingerprint(path)}
            for fields, path in zip(found, paths, strict=True)
        ]


class Evaluate(RunSeeds):
    """Evaluate the arm and keep its outputs. Of a follower's, only how they differ is kept."""

    def execute(self, run: Run, launch: Launch, source: Path | None) -> list[Fields]:
        record = run.folders[0] / MODEL_OUTPUTS
        has_other_code = not run.arm.task.shares_a_process_with(self.checked.arm.task)
        if source and has_other_code:
            run = replace(run, baseline_outputs=source / MODEL_OUTPUTS)
        with ExitStack() as cleanup:
            cleanup.callback(shutil.rmtree, record, ignore_errors=True)
            [fields] = launch(replace(run, outputs_to=record, is_repeat=run.arm == run.baseline))
            if not source:
                cleanup.pop_all()
                return [fields | {"saved_outputs": outputs_fingerprint(run.folders[0])}]
            changes = compare_records(
                source / MODEL_OUTPUTS,
                record,
                class_axis=run.arm.task.axis_of_classes,
                in_order=has_other_code,
            )
        if changes and not changes.assumed and changes.share_changed is not None:
            fields["metrics"] = fields["metrics"] | {"predictions_changed": changes.share_changed}
        return [fields | {"outputs": changes}]


def finished(
    run: Run, placement: Placement, worker: Worker
) -> tuple[list[Outcome] | Restart, Reads | None]:
    task, seconds = run.arm.task, run.arm.resources.timeout * (len(run.stack) or 1)
    with in_folder(run, worker, run.arm.needs.own_process) as run:
        reply = worker.call(partial(task.run, run), run, placement, seconds, trains=True)
        if isinstance(value := reply.value, Restart):
            return value, None
        if isinstance(value, Failure):
            outcome = task.explain_crash(run, reply.output) if value.cause is Cause.CRASH else None
            if outcome is None:
                raise FailedError(value)
            return [outcome], reply.reads
        return [task.finish(run, outcome, reply.output) for outcome in value], reply.reads


def _placed_as_checked(checked: CheckedArm, worker: Worker) -> Placement:
    planned = checked.placement.environment
    placement = worker.place(checked.arm, planned["device"])
    if changes := differences(planned, placement.environment):
        raise _outdated(
            f"A job's machine differs from the first job's: {listed(changes, 6)}. Their scores "
            "cannot be compared, so ask the launcher for one kind of node, as with "
            "hydra.launcher.constraint or gres on Slurm, or accelerator_type on Ray."
        )
    return placement


def _refuse_edits(checked: CheckedArm, worker: Worker) -> None:
    """A result must never be stored under a key that no longer describes it."""
    if changes := checked.edits(worker):
        raise _outdated(
            f"Changed since the trial began: {listed(changes, 6)}. Run the command again."
        )


def _outdated(message: str) -> FailedError:
    return FailedError(Failure(Cause.OUTDATED, message))

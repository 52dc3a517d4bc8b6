"""What the driver can ask of a worker, and the requests that check an arm."""

import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Generic, TypeVar

from runner.cache.keys import Identity, differences
from runner.execution.answering import end_with
from runner.execution.devices import Placement
from runner.execution.messages import Failure, Reply
from runner.execution.worker import FailedError, Worker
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

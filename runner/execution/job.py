"""What a launcher starts: one worker's share of a wave of requests."""

import functools
import os
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

from omegaconf import DictConfig

from runner import secrets
from runner.analysis.errors import InputError
from runner.execution.context import Context
from runner.execution.journal import Event, Journal, Stage
from runner.execution.messages import Failure, Note
from runner.execution.requests import Request
from runner.execution.worker import FailedError, Worker
from runner.store.files import storing
from runner.store.results import Results

T = TypeVar("T")
HEARTBEAT_SECONDS = 1.0


@dataclass(frozen=True)
class Job(Generic[T]):
    context: Context
    folder: Path
    """The wave's."""
    requests: tuple[Request[T], ...]
    workers: int
    environment: Mapping[str, str | None]
    """Variables that the launcher changes, and that the job must set back."""

    @property
    def shared(self) -> Path:
        """Made by the driver. A job that cannot see it is on another disk."""
        return self.folder / "shared"

    @property
    def cancelled(self) -> Path:
        return self.folder / "cancelled"

    def journal(self, number: int) -> Journal[T]:
        return Journal(self.folder / f"{number}.journal")

    def __call__(self, config: DictConfig) -> dict[Path, bytes]:
        """For Hydra's launchers. Returns our files, if the driver has another disk."""
        secrets.hidden.update(self.context.hidden)
        with suppress(OSError):  # a cluster's node may not have the folder
            os.chdir(self.context.cwd)
        for name, value in self.environment.items():
            os.environ.pop(name, None)
            os.environ.update({} if value is None else {name: value})
        with storing(self.folder):
            self.folder.mkdir(parents=True, exist_ok=True)
        with _heartbeat(self.folder / f"{config.job}.alive"):
            self.work(config.job, range(config.job, len(self.requests), self.workers))
        if self.shared.exists():
            return {}
        files = Results(self.context.results).files_of(self.context.attempt)
        journal = self.journal(config.job).path
        return {path: path.read_bytes() for path in (*files, journal) if path.exists()}

    def work(self, number: int, share: Iterable[int]) -> None:
        """A launcher raises its own exception for a scheduler's signal, and that passes through."""
        journal = self.journal(number)
        # A pre-empted job is started again from its beginning.
        done = {event.request for event in journal.new_events() if event.what is Stage.DONE}
        worker = Worker(self.context, number, os.environ.get("CUDA_VISIBLE_DEVICES"))
        with closing(worker):
            for index in (index for index in share if index not in done):
                if self.cancelled.exists() or worker.host.closed:
                    return
                journal.add(Event(index, Stage.STARTED))
                worker.say = functools.partial(_say, journal, index)
                try:
                    for answer in self.requests[index].answers(worker):
                        journal.add(Event(index, answer))
                    journal.add(Event(index, Stage.DONE))
                except InputError as error:
                    journal.add(Event(index, Failure.refusal(error)))
                except FailedError as error:
                    journal.add(Event(index, error.failure))


def _say(journal: Journal[T], request: int, text: str) -> None:
    journal.add(Event(request, Note(secrets.redact(text))))


@contextmanager
def _heartbeat(path: Path) -> Iterator[None]:
    done = threading.Event()

    def beat() -> None:
        with suppress(OSError):
            path.touch()
            while not done.wait(HEARTBEAT_SECONDS):
                path.touch()
            path.unlink()

    thread = threading.Thread(target=beat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()

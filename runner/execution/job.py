"""What a launcher starts: one worker's share of a wave of requests, and its journal."""

import base64
import functools
import os
import pickle
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path
from typing import Generic, TypeVar

from omegaconf import DictConfig

from runner import secrets
from runner.analysis.errors import InputError
from runner.execution.context import Context
from runner.execution.messages import Note
from runner.execution.requests import Request
from runner.execution.worker import FailedError, Worker
from runner.instrument.run_failures import Failure
from runner.store.files import storing
from runner.store.results import Results

T = TypeVar("T")
HEARTBEAT_SECONDS = 1.0


class Stage(Enum):
    STARTED = auto()
    DONE = auto()


@dataclass(frozen=True)
class Event(Generic[T]):
    request: int
    what: T | Failure | Note | Stage


class Journal(Generic[T]):
    """The one way by which a job tells the driver anything: a file that it alone appends to."""

    def __init__(self, path: Path) -> None:
        self.path, self._read = path, 0

    def add(self, event: Event[T]) -> None:
        # The first newline ends any line that a pre-empted job left half written.
        with storing(self.path), self.path.open("ab") as file:
            file.write(b"\n" + base64.b64encode(pickle.dumps(event)) + b".\n")

    def new_events(self) -> list[Event[T]]:
        try:
            with self.path.open("rb") as file:
                file.seek(self._read)
                # NFS may show zeros where a write has not yet arrived.
                *lines, _ = file.read().partition(b"\0")[0].split(b"\n")
        except OSError:
            return []
        self._read += sum(len(line) + 1 for line in lines)
        return [pickle.loads(base64.b64decode(line[:-1])) for line in lines if line.endswith(b".")]


@dataclass(frozen=True)
class Job(Generic[T]):
    context: Context
    folder: Path
    """The wave's folder, which holds each job's journal."""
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

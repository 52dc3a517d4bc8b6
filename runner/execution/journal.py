"""The one way by which a job tells the driver anything: a file of its own that it appends to."""

import base64
import pickle
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path
from typing import Generic, TypeVar

from runner.execution.messages import Failure, Note
from runner.store.files import storing

T = TypeVar("T")


class Stage(Enum):
    STARTED = auto()
    DONE = auto()


@dataclass(frozen=True)
class Event(Generic[T]):
    request: int
    what: T | Failure | Note | Stage


class Journal(Generic[T]):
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

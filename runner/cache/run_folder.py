"""The folder through which the processes of one run, and its job, tell one another things.

Every Python process of a run imports this as it starts, so it needs only the standard library.
"""

import copyreg
import hashlib
import io
import json
import mmap
import os
import pickle
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

OUR_VARIABLES = "SEEDTRIAL_"
"""How their names begin. They differ for each run, and no score depends on them."""
VARIABLE, SCRATCH = "SEEDTRIAL_RUN", "SEEDTRIAL_SCRATCH"
_SLOTS = 1 << 23
RANK_OUTPUT, REPORT, DRAWS, ITEMS = ".printed", ".report", ".draws", ".items"
"""Each process may leave what it printed, its report, how it drew random numbers, and a sketch of
the items that it evaluated."""
RUNTIME_NOTES = "notes on runtimes"


@dataclass(frozen=True)
class RunFolder:
    """It is on the machine's own disk, and is removed when the run has ended."""

    path: Path

    @classmethod
    def current(cls) -> "RunFolder":
        return cls(Path(os.environ[VARIABLE]))

    @property
    def output(self) -> Path:
        """All that the run prints, but for ranks above 0, which each get a file."""
        return self.path / "output"

    @property
    def answer(self) -> Path:
        """Once this exists it stands for the whole run, which is ended."""
        return self.path / "answer"

    @property
    def notes(self) -> Path:
        """Lines for the user, which cannot wait for the run's end."""
        return self.path / "notes"

    @property
    def model_ran(self) -> Path:
        """Once this exists, what the run writes counts as computed."""
        return self.path / "model_ran"

    @property
    def copies(self) -> Path:
        """For a copy of the user's files that this run alone works in."""
        return self.path / "copies"

    @property
    def recording(self) -> Path:
        """The settings of every process's `ReadRecorder`."""
        return self.path / "recording"

    def mark(self, fact: str) -> None:
        """Tell the run's other processes something, also those that start later."""
        with suppress(OSError):  # the run has ended
            self._mark(fact).touch()

    def has_mark(self, fact: str) -> bool:
        return self._mark(fact).exists()

    def _mark(self, fact: str) -> Path:
        return self.path / f"{hashlib.sha256(fact.encode()).hexdigest()[:24]}.mark"

    def new_file(self, suffix: str) -> Path:
        """A name for this process alone. The names sort by time."""
        return self.path / f"{time.time_ns()}-{os.getpid()}{suffix}"

    def files(self, suffix: str) -> list[Path]:
        return sorted(self.path.glob(f"*{suffix}"))


class SharedSet:
    """Of text, for all the processes of a run: a loader's workers read each file in every epoch."""

    def __init__(self, folder: RunFolder) -> None:
        with (folder.path / "seen").open("a+b") as file:
            file.truncate(8 * _SLOTS)  # sparse
            self._slots = memoryview(mmap.mmap(file.fileno(), 0)).cast("Q")

    def add(self, text: str) -> bool:
        """Whether it is new. Two processes may both be told so."""
        hashed = int.from_bytes(hashlib.blake2b(os.fsencode(text), digest_size=8).digest(), "big")
        for probe in range(32):
            slot = 1 + (hashed + probe) % (_SLOTS - 1)
            if self._slots[slot] == hashed:
                return False
            if not self._slots[slot]:
                self._slots[slot] = hashed
                break
        self._slots[0] += 1
        return True

    def __len__(self) -> int:
        return self._slots[0]


def local_scratch(attempt: str) -> Path:
    """Holds the run folders of one command on this machine."""
    return Path(os.path.realpath(tempfile.gettempdir()), f"seedtrial-{attempt}")


def shared_scratch() -> Path:
    """In any process of a run: its command's `local_scratch`, whose files are no inputs."""
    path = Path(os.environ.get(SCRATCH) or tempfile.gettempdir())
    path.mkdir(mode=0o700, exist_ok=True)
    return path


def pickled(value: object) -> bytes:
    """For another version of Python to read. One before 3.13 cannot read that one's paths."""
    pickler = pickle.Pickler(written := io.BytesIO())
    pickler.dispatch_table = copyreg.dispatch_table | {type(Path()): lambda p: (_path, (str(p),))}
    pickler.dump(value)
    return written.getvalue()


def _path(text: str) -> Path:
    return Path(text)


def append_line(path: Path | str, value: object) -> None:
    """One write, so that it is whole even if the process is killed or others append too."""
    descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)
    try:
        os.write(descriptor, json.dumps(value).encode() + b"\n")
    finally:
        os.close(descriptor)


def read_lines(path: Path) -> Iterator[Any]:
    try:
        *lines, _ = path.read_bytes().partition(b"\0")[0].split(b"\n")
    except FileNotFoundError:
        return iter(())
    return map(json.loads, lines)

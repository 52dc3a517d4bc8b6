"""The files that runs have written, so that no other run uses one unnoticed, now or next week.

Each run has a list of its own in the results folder. Its first line names the run. The others are
a path, a time, who wrote it, and whether a model had run by then. The list is touched for as long
as the run lasts, so a file that is newer than the list is no longer that run's work.
"""

import os
import time
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from runner.cache.run_folder import RunFolder, append_line, read_lines

_FORMAT = 1
_UNSEEN = "native code"
_CLOCK_TICK_NS = 2_000_000_000
_MOST_NAMED = 5
_SMALL_BYTES = 10_000


@dataclass(frozen=True)
class Writer:
    name: str
    source: str = ""
    """Which form of the user's code it runs. Data that one form prepared cannot serve another."""


@dataclass(frozen=True)
class Write:
    """One line of a run's list."""

    writer: Writer
    ended_ns: int
    path: str
    began_ns: int
    how: str
    computed: bool

    def left(self, modified_ns: int) -> bool:
        """Whether a file of this age is as that run left it."""
        return self.began_ns - _CLOCK_TICK_NS <= modified_ns <= self.ended_ns

    @property
    def is_latest(self) -> bool:
        try:
            return self.left(os.stat(self.path).st_mtime_ns)
        except OSError:
            return False


class WrittenFiles:
    def __init__(
        self, results: Path, run: RunFolder, writer: Writer, declared: Collection[str]
    ) -> None:
        """The `declared` files may be used whoever wrote them: the user has named them as data."""
        self._lists = results / "written"
        self.path = self._lists / f"{run.path.name}.jsonl"
        self._run, self._writer = run, writer
        self._declared = set(map(os.path.realpath, declared))

    def open(self) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        append_line(self.path, {"format": _FORMAT, **vars(self._writer)})

    def touch(self) -> None:
        with suppress(OSError):
            os.utime(self.path)

    def close(self, appeared: Iterable[str] = ()) -> None:
        """`appeared` are files that the run looked for, and then made by means we cannot see."""
        with suppress(OSError):
            for path in appeared:
                written_ns, model = os.stat(path).st_mtime_ns, self._run.model_ran
                computed = model.exists() and model.stat().st_mtime_ns <= written_ns
                append_line(self.path, [os.path.realpath(path), written_ns, _UNSEEN, computed])
            if len(list(read_lines(self.path))) > 1:
                append_line(self.path, "ended")
            else:
                self.path.unlink()

    def overlapping(self, reloaded: Mapping[str, tuple[int, bool]]) -> dict[str, str]:
        """The files that another run wrote while this one was to read them back, with its name.

        `reloaded` has the time at which this run first wrote each, and whether it was there before.
        Runs may prepare the same data at once, but only the first time.
        """
        own = {os.path.realpath(path): entry for path, entry in reloaded.items()}
        writes = [w for w in (_writes(self._lists, self.path) if own else ()) if w.path in own]
        again = {w.path for w in writes if own[w.path][1] and w.ended_ns < own[w.path][0]}
        return {
            os.path.relpath(write.path): write.writer.name
            for write in writes
            if (write.computed or write.path in again) and write.ended_ns > own[write.path][0]
            if write.how == "tensors" or (write.how == "user" and not _is_text(write.path))
        }

    def among(
        self,
        read: Mapping[str, int],
        looked_at: Mapping[str, int],
        written: Collection[str],
        changed: Collection[str],
    ) -> dict[str, str]:
        """The files that another run computed, each with that run's name.

        `read` and `looked_at` have the time at which each file had last been modified.
        """
        writes = list(_writes(self._lists, self.path)) if read or looked_at else []
        names = {os.path.basename(write.path) for write in writes}
        used = {
            os.path.realpath(path): path
            for path in (*looked_at, *read)
            if writes
            and not path.endswith(".py")
            and (os.path.basename(path) in names or os.path.islink(path))
        }
        found: dict[str, str] = {}
        for write in writes:
            real, how, path = write.path, write.how, used.get(write.path)
            if path is None or real in self._declared or (path not in read and how != _UNSEEN):
                continue
            if not write.left(read.get(path) or looked_at[path]):
                continue
            if how == "download" or not (
                write.computed or write.writer.source != self._writer.source
            ):
                continue
            text = how != "tensors" and _is_text(real)
            # Each run adds its entry to the others'. A large file that stays the same is a cache.
            a_log = (
                text
                and path in written
                and (path in changed or os.path.getsize(real) < _SMALL_BYTES)
            )
            librarys_own = how == "library" and (text or not Path(real).is_relative_to(Path.cwd()))
            if not (a_log or librarys_own):
                found[os.path.relpath(path)] = write.writer.name
        return dict(sorted(found.items())[:_MOST_NAMED])


def made_by_runs(results: Path) -> set[str]:
    """The files that are as some run left them, downloads aside."""
    return {w.path for w in _writes(results / "written") if w.how != "download" and w.is_latest}


def written_since(results: Path, seconds: float) -> dict[str, Write]:
    """The last write of each file that a run has written since that time, by its real path."""
    writes = sorted(_writes(results / "written"), key=lambda write: write.began_ns)
    return {w.path: w for w in writes if w.began_ns >= 1e9 * seconds - _CLOCK_TICK_NS}


def _writes(folder: Path, but: Path | None = None) -> Iterator[Write]:
    for path in (path for path in folder.glob("*.jsonl") if path != but):
        with suppress(OSError, ValueError):  # its run has just removed it
            head, *lines = read_lines(path)
            writer, ended_ns = Writer(head["name"], head["source"]), path.stat().st_mtime_ns
            if lines and lines[-1] != "ended":  # it is running, or was killed between two touches
                ended_ns = min(ended_ns + _CLOCK_TICK_NS, time.time_ns())
            yield from (Write(writer, ended_ns, *line) for line in lines if line != "ended")


def _is_text(path: str) -> bool:
    try:
        with open(path, "rb") as file:
            start = file.read(4096)
    except OSError:
        return False
    return b"\0" not in start and not start.startswith(b"\x80")  # a short pickle has no zero

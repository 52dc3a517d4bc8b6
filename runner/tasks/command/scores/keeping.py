"""Keeping what a run has written to its files of scores, and nothing from an earlier run."""

import glob
import os
import pickle
from pathlib import Path

from runner.store.files import write_whole

EVENTS = "tfevents"
Versions = dict[str, tuple[int, bytes]]
"""Each file's time, and its content if a run might append to it."""


def versions(pattern: str) -> Versions:
    matches = [pattern] if os.path.exists(pattern) else glob.glob(pattern, recursive=True)
    found = [Path(path) for path in matches if os.path.isfile(path)]
    for folder in filter(os.path.isdir, matches):
        found += Path(folder).rglob(f"*{EVENTS}*")
    return {
        str(path): (path.stat().st_mtime_ns, b"" if EVENTS in path.name else path.read_bytes())
        for path in found
    }


def keep_score_files(pattern: str, before: Versions, into: Path) -> None:
    """Copy what this run has written. An earlier run's rows or files must not stand in for it."""
    now = {path: v for path, v in versions(pattern).items() if before.get(path, (0,))[0] != v[0]}
    for number, path in enumerate(sorted(now, key=lambda path: now[path][0])):
        content, old = Path(path).read_bytes(), before.get(path, (0, b""))[1]
        if old.endswith(b"\n") and content.startswith(old) and content[len(old) :].strip():
            header = b"" if old.lstrip().startswith(b"{") else old.splitlines(keepends=True)[0]
            content = header + content[len(old) :].removeprefix(header)
        folder = Path(path).parent.name if len(now) > 1 else ""
        write_whole(into / f"{number:04}-{folder}-{Path(path).name}", content)


def note_before(pattern: str, note: Path) -> None:
    """In the run's process, before the code starts. `note` carries it to the job."""
    path = os.path.abspath(pattern)
    note.write_bytes(pickle.dumps((path, versions(path))))


def keep_since(note: Path, into: Path) -> None:
    path, before = pickle.loads(note.read_bytes())
    keep_score_files(path, before, into)

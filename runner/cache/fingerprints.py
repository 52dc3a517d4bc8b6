"""Short hashes of values and of files' content."""

import hashlib
import json
import os
import stat
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

LENGTH = 24
_LARGE_BYTES = 4 << 20
_CLOCK_TICK_NS = 2_000_000_000  # the coarsest that file systems have


def fingerprint(value: Any) -> str:
    """A fingerprint of bytes, or of anything that JSON can hold."""
    content = value if isinstance(value, bytes) else json.dumps(value, sort_keys=True).encode()
    return hashlib.sha256(content).hexdigest()[:LENGTH]


def file_fingerprint(path: Path | str) -> str | None:
    """`fingerprint` of a file's bytes, or None if it cannot be read."""
    hashed = hashlib.sha256()
    try:
        with open(path, "rb") as file:
            while block := file.read(1 << 20):
                hashed.update(block)
    except OSError:
        return None
    return hashed.hexdigest()[:LENGTH]


def path_kind(path: str) -> str:
    """A folder counts as no file: runs make their own. `Reads.absent` has those that none did."""
    kind = "a file" if os.path.isfile(path) else "no file"
    return f"{kind} at {os.readlink(path)}" if os.path.islink(path) else kind


class FileHashes:
    """`file_fingerprint` for one command, which reads a file again only once it has been touched.

    The command's processes share the hashes of large files through `folder`.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._known: dict[tuple[object, ...], str | None] = {}

    def of(self, path: Path | str) -> str | None:
        try:
            status = os.stat(path)
        except OSError:
            return None
        if not stat.S_ISREG(status.st_mode):
            return None  # reading a pipe would take what the run is waiting for
        if abs(time.time_ns() - status.st_ctime_ns) < _CLOCK_TICK_NS:
            return file_fingerprint(path)  # another write might leave its times as they are
        version = (
            *(os.path.abspath(path), status.st_dev, status.st_ino),
            *(status.st_size, status.st_mtime_ns, status.st_ctime_ns),
        )
        if version not in self._known:
            large = status.st_size > _LARGE_BYTES
            self._known[version] = self._shared(path, version) if large else file_fingerprint(path)
        return self._known[version]

    def _shared(self, path: Path | str, version: tuple[object, ...]) -> str | None:
        note = self._folder / f"{fingerprint(version)}.hash"
        with suppress(OSError):
            if len(content := note.read_text()) == LENGTH:
                return content
        if hashed := file_fingerprint(path):
            with suppress(OSError):
                note.write_text(hashed)
        return hashed

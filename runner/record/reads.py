"""What a user's code depended on in one run, and whether all of it is still the same."""

import functools
import os

from pydantic import Field

from runner.record.files import Stored, file_fingerprint, fingerprint
from runner.record.packages import installed_packages

_HASHED_BYTES = 64 << 20


class Reads(Stored):
    files: dict[str, str | None] = Field(default_factory=dict)
    """By path from the current folder. None is a file that it looked for and did not find."""
    paths: dict[str, str] = Field(default_factory=dict)
    """What stood at each path that it only asked about, or followed as a link."""
    variables: dict[str, str | None] = Field(default_factory=dict)
    packages: dict[str, str] = Field(default_factory=dict)
    reloaded: list[str] = Field(default_factory=list)
    """Files that it wrote and then read back."""
    rewritten: list[str] = Field(default_factory=list)
    """Files that it read and then changed, as a script does that resumes from a checkpoint."""
    complete: bool = True
    """If not, the run serves only its own trial."""


class Witness:
    """Tells what has changed since a run. It looks at each file once, and remembers."""

    def __init__(self) -> None:
        self._fingerprint = functools.cache(quick_fingerprint)
        self._kind = functools.cache(path_kind)
        self._package = functools.cache(self._package_fingerprint)
        self._installed = functools.cache(
            lambda: {p.name: p for p in installed_packages().values()}
        )

    def changed(self, reads: Reads | None) -> list[str]:
        if reads is None:
            return []
        return [
            *(path for path, was in reads.files.items() if self._fingerprint(path) != was),
            *(path for path, was in reads.paths.items() if self._kind(path) != was),
            *(f"${name}" for name, was in reads.variables.items() if variable(name) != was),
            *(name for name, was in reads.packages.items() if self._package(name) != was),
        ]

    def _package_fingerprint(self, name: str) -> str | None:
        package = self._installed().get(name)
        return package.fingerprint() if package else None


def quick_fingerprint(path: str) -> str | None:
    """Of a file's content; of its size and times where hashing it in each run would be slow."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    if status.st_size > _HASHED_BYTES:
        return fingerprint([status.st_size, status.st_mtime_ns, status.st_ctime_ns])
    return file_fingerprint(path) if os.path.isfile(path) else None


def path_kind(path: str) -> str:
    """A folder counts as no file: runs make their own, and what is in one is read by name."""
    kind = "a file" if os.path.isfile(path) else "no file"
    return f"{kind} at {os.readlink(path)}" if os.path.islink(path) else kind


def variable(name: str) -> str | None:
    return fingerprint(os.environ[name]) if name in os.environ else None

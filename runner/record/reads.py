"""What a user's code depended on in one run, and whether all of it is still the same."""

import functools
import os
import sys
from pathlib import Path

from pydantic import Field

from runner.record.files import Stored, digest, file_digest

_HASHED_BYTES = 64 << 20


class Reads(Stored):
    files: dict[str, str | None] = Field(default_factory=dict)
    """By path from the current folder. None is a file that it looked for and did not find."""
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
        self._fingerprint = functools.cache(fingerprint)
        self._packages = functools.cache(lambda: dict(installed_packages().values()))

    def changed(self, reads: Reads | None) -> list[str]:
        if reads is None:
            return []
        return [
            *(path for path, was in reads.files.items() if self._fingerprint(path) != was),
            *(f"${name}" for name, was in reads.variables.items() if variable(name) != was),
            *(name for name, was in reads.packages.items() if self._packages().get(name) != was),
        ]


def fingerprint(path: str) -> str | None:
    """Of a file's content; of its size and times where hashing it in each run would be slow."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    if status.st_size > _HASHED_BYTES:
        return digest([status.st_size, status.st_mtime_ns, status.st_ctime_ns])
    return file_digest(path) if os.path.isfile(path) else None


def variable(name: str) -> str | None:
    return digest(os.environ[name]) if name in os.environ else None


def installed_packages() -> dict[str, tuple[str, str]]:
    """For each top-level module, its distribution and a fingerprint of that one's file list."""
    found: dict[str, tuple[str, str]] = {}
    for folder in (path for path in sys.path if path.endswith("-packages")):
        for record in sorted(Path(folder).glob("*.dist-info/RECORD")):
            lines = record.read_text(errors="replace").splitlines()
            code = sorted(line for line in lines if ".py," in line or ".so," in line)
            code = [line for line in code if not line.startswith("..")]
            package = record.parent.name.split("-")[0], digest("".join(code).encode())
            for module in {line.partition("/")[0].partition(".")[0] for line in code}:
                found.setdefault(module, package)
    return found

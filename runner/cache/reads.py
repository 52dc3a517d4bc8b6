"""What a user's code depended on in one run, and whether all of it is still the same."""

import functools
import os

from pydantic import BaseModel, ConfigDict, Field

from runner.cache.fingerprints import FileHashes, fingerprint
from runner.cache.packages import installed_packages


class Reads(BaseModel):
    model_config = ConfigDict(frozen=True)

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
    """If not, other trials do not reuse the run."""


class ChangeDetector:
    """Tells what has changed since a run. It looks at each file once."""

    def __init__(self, hashes: FileHashes) -> None:
        self._fingerprint = functools.cache(hashes.of)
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


def path_kind(path: str) -> str:
    """A folder counts as no file: runs make their own, and what is in one is read by name."""
    kind = "a file" if os.path.isfile(path) else "no file"
    return f"{kind} at {os.readlink(path)}" if os.path.islink(path) else kind


def variable(name: str) -> str | None:
    return fingerprint(os.environ[name]) if name in os.environ else None

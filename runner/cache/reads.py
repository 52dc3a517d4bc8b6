"""What a user's code depended on in one run, and whether all of it is still the same."""

import base64
import functools
import os
import stat
import zlib
from collections.abc import Sequence

from pydantic import BaseModel, ConfigDict, Field

from runner.cache.fingerprints import FileHashes, fingerprint, path_kind
from runner.cache.packages import installed_packages, modules_among


class ManyFiles(BaseModel):
    """More files than can each be hashed and stored, as a data set has."""

    model_config = ConfigDict(frozen=True)

    names: str
    """Compressed."""
    stamp: str
    """A fingerprint of their sizes and times."""

    @classmethod
    def of(cls, paths: Sequence[str]) -> "ManyFiles":
        packed = zlib.compress(b"\0".join(map(os.fsencode, paths)))
        return cls(
            names=base64.b64encode(packed).decode(), stamp=fingerprint(list(map(_stamp, paths)))
        )

    def changed(self) -> list[str]:
        paths = os.fsdecode(zlib.decompress(base64.b64decode(self.names))).split("\0")
        if ManyFiles.of(paths).stamp == self.stamp:
            return []
        newest = max(paths, key=lambda path: (_stamp(path) or (0, 0))[1])
        return [f"{newest}, or another of the {len(paths):,} files that it read last"]


def _stamp(path: str) -> tuple[int, int] | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return (status.st_size, status.st_ctime_ns) if stat.S_ISREG(status.st_mode) else None


class Reads(BaseModel):
    model_config = ConfigDict(frozen=True)

    files: dict[str, str | None] = Field(default_factory=dict)
    """By path from the current folder. None is a file that it looked for and did not find."""
    more_files: ManyFiles | None = None
    paths: dict[str, str] = Field(default_factory=dict)
    """What stood at each path that it only asked about, or followed as a link."""
    absent: list[str] = Field(default_factory=list)
    """Paths at which it found nothing, not even a folder."""
    missing_modules: dict[str, list[str]] = Field(default_factory=dict)
    """The modules that it failed to import, by the folders in which they were looked for."""
    variables: dict[str, str | None] = Field(default_factory=dict)
    packages: dict[str, str] = Field(default_factory=dict)
    reloaded: list[str] = Field(default_factory=list)
    """Files that it wrote and then read back."""
    rewritten: list[str] = Field(default_factory=list)
    """Files that it read and then changed, as a script does that resumes from a checkpoint."""
    from_other_runs: dict[str, str] = Field(default_factory=dict)
    """Files that it used and another run had computed, each with that run's name."""
    complete: bool = True
    """If not, other trials do not reuse the run."""

    def lacked(self, path: str) -> bool:
        """Whether the run looked for this file and found none."""
        is_missing = self.paths.get(path) == "no file" or path in self.absent
        return is_missing or self.files.get(path, "") is None


class ChangeDetector:
    """Tells what has changed since a run. It looks at each file once."""

    def __init__(self, hashes: FileHashes) -> None:
        self._fingerprint = functools.cache(hashes.of)
        self._many = functools.cache(ManyFiles.changed)
        self._modules = functools.cache(modules_among)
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
            *(self._many(reads.more_files) if reads.more_files else ()),
            *(path for path, was in reads.paths.items() if self._kind(path) != was),
            *(path for path in reads.absent if os.path.isdir(path)),
            *(
                f"the module {name}"
                for folders, names in reads.missing_modules.items()
                for name in self._modules(tuple(names), folders)
            ),
            *(f"${name}" for name, was in reads.variables.items() if variable(name) != was),
            *(name for name, was in reads.packages.items() if self._package(name) != was),
        ]

    def _package_fingerprint(self, name: str) -> str | None:
        package = self._installed().get(name)
        return package.fingerprint() if package else None


def variable(name: str) -> str | None:
    return fingerprint(os.environ[name]) if name in os.environ else None

"""Installed packages, and fingerprints that change with an upgrade or with an edit in place."""

import base64
import functools
import hashlib
import os
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from runner.cache.fingerprints import fingerprint


@dataclass(frozen=True, eq=False)
class Package:
    record: Path
    """The installer's list of its files."""
    code: list[str]
    """That list's lines for its code: a path, a hash and a size."""

    @property
    def name(self) -> str:
        return self.record.parent.name.split("-")[0]

    def fingerprint(self, loaded_ns: int | None = None) -> str:
        """If it has changed since it was loaded, at `loaded_ns`, this matches no other."""
        edits = dict(self._edits())
        changed_ns = max(map(_modified_ns, [str(self.record), *edits]))
        if loaded_ns and loaded_ns < changed_ns <= time.time_ns():
            return fingerprint(os.urandom(8))
        return fingerprint("".join([*self.code, *edits.values()]).encode())

    def _edits(self) -> Iterator[tuple[str, str]]:
        installed_ns, folder = _modified_ns(self.record), str(self.record.parent.parent)
        for line in self.code:
            name, _, recorded = line.partition(".py,")
            if recorded and _modified_ns(path := f"{folder}/{name}.py") > installed_ns:
                hashed = base64.urlsafe_b64encode(hashlib.sha256(Path(path).read_bytes()).digest())
                if (content := hashed.decode().rstrip("=")) not in recorded:
                    yield path, content


def installed_packages() -> dict[str, Package]:
    """By the name of each top-level module."""
    found: dict[str, Package] = {}
    for folder in (path for path in sys.path if path.endswith("-packages")):
        for record in sorted(Path(folder).glob("*.dist-info/RECORD")):
            package, modules = _parse(record, record.read_bytes())
            for module in modules:
                found.setdefault(module, package)
    return found


def modules_among(names: Iterable[str], folders: str) -> list[str]:
    """Those that an import would find in these folders, or through an editable install there."""
    found, search, finders = set[str](), folders.split(os.pathsep), ""
    for site in [Path(folder) for folder in search if folder.endswith("-packages")]:
        with suppress(OSError):
            for file in site.glob("*.pth"):
                search += [str(site / line) for line in file.read_text().splitlines() if line]
            finders += "".join(file.read_text() for file in site.glob("__editable__*.py"))
    wanted = {name.rpartition(".")[2]: name for name in names}
    for folder in search:
        with suppress(OSError, ValueError):
            for entry in os.listdir(folder):
                stem, _, suffix = entry.partition(".")
                is_code = suffix == "py" or suffix.endswith("so")
                if stem in wanted and (is_code or any(Path(folder, entry).glob("*.py"))):
                    found.add(stem)
    return [name for stem, name in wanted.items() if stem in found or f"'{name}':" in finders]


@functools.cache
def _parse(record: Path, content: bytes) -> tuple[Package, set[str]]:
    """A package and its top-level modules. A trial asks several times, of 50,000 lines or more."""
    lines = content.decode(errors="replace").splitlines()
    code = sorted(line for line in lines if ".py," in line or ".so," in line)
    package = Package(record, [line for line in code if not line.startswith("..")])
    return package, {top.partition(".")[0] for top in {x.partition("/")[0] for x in package.code}}


def _modified_ns(path: Path | str) -> int:
    try:
        return os.stat(path).st_mtime_ns
    except OSError:
        return 0

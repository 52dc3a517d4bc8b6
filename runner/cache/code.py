"""Fingerprints of the part of our own code that can change a score."""

import os
from pathlib import Path

import runner
from runner.cache.fingerprints import FileHashes, file_fingerprint, fingerprint

PACKAGE = Path(runner.__file__).parent
_IN_ANALYSIS = ("items", "numerics", "outputs", "scores", "statistics", "tables")
_PATTERNS = (
    *(f"analysis/{folder}/*.py" for folder in _IN_ANALYSIS), "cache/*.py", "changes.py",
    "execution/*.py", "models/**/*.py", "modes.py", "rewriting/*.py", "runtimes/*.py",
    "settings.py", "tasks/**/*.py",
)  # fmt: skip
_AT_START = {
    path: file_fingerprint(path) for pattern in _PATTERNS for path in sorted(PACKAGE.glob(pattern))
}


def our_code(hashes: FileHashes, *, with_rewrites: bool) -> dict[str, str]:
    """A file edited since this process began may be loaded in either form, so it matches no key."""
    found = {}
    for path, at_start in _AT_START.items():
        name = path.relative_to(PACKAGE).as_posix()
        if with_rewrites or not name.startswith("models/rewrites/"):
            unchanged = hashes.of(path) == at_start
            found[f"runner/{name}"] = str(at_start) if unchanged else fingerprint(os.urandom(8))
    return found

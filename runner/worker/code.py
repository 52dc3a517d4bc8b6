"""Fingerprints of our own code, as it was when this process loaded it and as it is now."""

from pathlib import Path

import runner
from runner.record.files import file_digest

PACKAGE = Path(runner.__file__).parent
_SHAPES_A_SCORE = ("data", "external", "models", "swapping", "training", "worker")


def on_disk() -> dict[str, str]:
    paths = (path for folder in _SHAPES_A_SCORE for path in (PACKAGE / folder).rglob("*.py"))
    return {path.relative_to(PACKAGE).as_posix(): str(file_digest(path)) for path in sorted(paths)}


LOADED = on_disk()

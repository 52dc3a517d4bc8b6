"""Fingerprints of our own code, as it was when this process loaded it and as it is now."""

from pathlib import Path

import runner
from runner.record.files import file_fingerprint

PACKAGE = Path(runner.__file__).parent
_SHAPES_A_SCORE = (
    "analysis/numerics/state.py", "config/schema.py", "data/*.py", "external/*.py",
    "models/**/*.py", "swapping/*.py", "training/*.py", "worker/*.py",
)  # fmt: skip


def on_disk() -> dict[str, str]:
    paths = (path for pattern in _SHAPES_A_SCORE for path in PACKAGE.glob(pattern))
    return {
        path.relative_to(PACKAGE).as_posix(): str(file_fingerprint(path)) for path in sorted(paths)
    }


LOADED = on_disk()

"""The data files that `task.inputs` declares."""

import glob
import os
from collections.abc import Sequence
from pathlib import Path

from runner.analysis.errors import InputError
from runner.cache.fingerprints import fingerprint
from runner.store.outputs import is_output
from runner.tasks.interface import KeySources


def input_files(patterns: Sequence[str], results: Path) -> list[str]:
    """Absolute paths. A pattern that matches a folder stands for all that is in it."""
    found: set[str] = set()
    for pattern in patterns:
        matches = [pattern] if os.path.exists(pattern) else glob.glob(pattern, recursive=True)
        files = [path for path in matches if os.path.isfile(path)]
        for folder in filter(os.path.isdir, matches):
            below = glob.glob(os.path.join(glob.escape(folder), "**"), recursive=True)
            files += filter(os.path.isfile, below)
        files = [path for path in files if path == pattern or not _is_ours(Path(path), results)]
        if not files:
            raise InputError(
                f"task.inputs={pattern} matches no file. Give globs for the data that the runs "
                "read; if they read none, name the script itself."
            )
        found.update(os.path.abspath(path) for path in files if "__pycache__" not in path)
    return sorted(found)


def _is_ours(path: Path, results: Path) -> bool:
    """What a trial itself writes would otherwise change the key of the next."""
    top = os.path.relpath(path).split(os.sep)[0]
    return (
        top.startswith("mlflow.db")
        or top in ("mlruns", "mlartifacts", "outputs")
        or is_output(path)
        or Path(os.path.abspath(path)).is_relative_to(os.path.abspath(results))
    )


def inputs_fingerprint(patterns: Sequence[str], sources: KeySources) -> str:
    paths = input_files(patterns, sources.results)
    return fingerprint([(os.path.relpath(path), sources.hashes.of(path)) for path in paths])

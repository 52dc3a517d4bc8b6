"""The part of an arm's cache key that does not depend on the machine: settings, code and inputs."""

import glob
import os
from collections.abc import Sequence
from pathlib import Path

from runner.analysis.errors import InputError
from runner.cache.code import our_code
from runner.cache.fingerprints import fingerprint
from runner.store.outputs import is_output
from runner.tasks.interface import Arm, KeySources

# Files count by their content and not their place. A direction only says how scores are read.
_NOT_IN_THE_KEY = ("task.direction", "data.root", "weights", "variant.file")


def key_settings(arm: Arm) -> dict[str, str]:
    return {key: text for key, text in arm.shown().items() if key not in _NOT_IN_THE_KEY}


def key_contents(arm: Arm, sources: KeySources) -> dict[str, str]:
    """Fingerprints of the code and the files that the arm's scores depend on."""
    may_use_rewrites = bool(arm.variant.rewrites) or arm.needs.own_process
    code = our_code(sources.hashes, with_rewrites=may_use_rewrites, cache=sources.results / "code")
    found = arm.task.cache_key(sources) | code
    settings = arm.settings()
    if hidden := [settings[key] for key in sorted(arm.masked.keys() & key_settings(arm).keys())]:
        found["hidden settings"] = fingerprint(hidden)
    if arm.task.inputs:
        found["the files of task.inputs"] = inputs_fingerprint(arm.task.input_globs, sources)
    if files := [path for change in arm.variant.changes for path in change.files()]:
        found["the variant's files"] = fingerprint([sources.hashes.of(path) for path in files])
    if arm.mode.weights:
        found["the weights file"] = str(sources.hashes.of(arm.mode.weights))
    return found


def input_files(patterns: Sequence[str], results: Path) -> list[str]:
    """The absolute paths that `task.inputs` declares. A folder stands for all that is in it."""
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

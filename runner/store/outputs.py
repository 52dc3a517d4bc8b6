"""The folder that receives a verdict's files."""

import json
import os
from collections.abc import Collection, Mapping
from pathlib import Path

from runner.analysis.errors import InputError
from runner.store.files import StorageError, storing, write_whole

_VERDICT = "verdict.json"
_OTHERS = ("report.html", "scores.csv", "summary.md")
_PLOTS = "seedtrial-plots"


def check(folder: Path, spare: Collection[Path] = ()) -> None:
    """Refuse a folder that cannot be written, or where files of the user's would be replaced."""
    existing = next(path for path in (folder, *folder.absolute().parents) if os.path.exists(path))
    if not existing.is_dir():
        raise InputError(f"The output folder {folder} cannot be made: {existing} is a file.")
    if not os.access(existing, os.W_OK):
        raise StorageError(f"Cannot write {folder}: {existing} is read-only. Choose another out.")
    try:
        taken = [path for path in _files(folder, spare) if path.exists()]
    except OSError as error:
        raise InputError(f"The output folder {folder} cannot be used: {error.strerror}.") from None
    if taken and not _is_ours(folder / _VERDICT):
        raise InputError(
            f"{taken[0]} would be replaced, and seedtrial did not write it. Choose another out."
        )


def clear(folder: Path, spare: Collection[Path] = ()) -> None:
    """An earlier verdict must not be taken for this one, should this one never come."""
    with storing(folder):
        for path in _files(folder, spare):
            path.unlink(missing_ok=True)


def write(folder: Path, rendered: Mapping[str, bytes], spare: Collection[Path] = ()) -> None:
    """`spare` are files that were read, and stay as they are."""
    clear(folder, spare)
    for name in sorted(rendered, key=lambda name: name != _VERDICT):  # it marks the rest as ours
        path = folder / (f"{_PLOTS}/{name}" if name.endswith(".png") else name)
        if not _is_among(path, spare):
            write_whole(path, rendered[name])


def pictures(folder: Path) -> dict[str, bytes]:
    return {path.stem: path.read_bytes() for path in (folder / _PLOTS).glob("*.png")}


def main_pictures(folder: Path) -> list[Path]:
    """The plots that show a verdict best."""
    names = ["forest", *(f"{n}-evidence" for n in range(1, 5)), "1-layers"]
    return [path for name in names if (path := folder / _PLOTS / f"{name}.png").exists()]


def is_output(path: Path) -> bool:
    named = path.name in (*_OTHERS, _VERDICT) and _is_ours(path.with_name(_VERDICT))
    return named or path.parent.name == _PLOTS


def _files(folder: Path, spare: Collection[Path]) -> list[Path]:
    paths = [*(folder / _PLOTS).glob("*.png"), *(folder / name for name in (*_OTHERS, _VERDICT))]
    return [path for path in paths if not _is_among(path, spare)]


def _is_among(path: Path, others: Collection[Path]) -> bool:
    return any(path.resolve() == other.resolve() for other in others)


def _is_ours(verdict: Path) -> bool:
    try:
        return bool({"format", "comparisons"} <= json.loads(verdict.read_bytes()).keys())
    except (OSError, ValueError, AttributeError):
        return False

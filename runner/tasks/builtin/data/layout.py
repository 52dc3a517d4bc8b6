"""What image and video folders have in common: stray files, natural order and splits."""

import os
import re
import unicodedata
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

from runner.analysis.errors import InputError

T = TypeVar("T")

TRAIN = ("train", "training")
HELD_OUT = ("test", "testing", "val", "valid", "validation")
"""In order of preference: the first that exists is scored on."""
SPLITS = TRAIN + HELD_OUT

IMAGE_SUFFIXES = (
    ".png", ".jpg", ".jpeg", ".jfif", ".tif", ".tiff", ".bmp", ".gif", ".webp", ".avif", ".jp2",
    ".pbm", ".pgm", ".ppm", ".pnm", ".tga",
)  # fmt: skip
ARRAY_SUFFIX = ".npy"
VIDEO_SUFFIXES = (
    ".mp4", ".m4v", ".mov", ".qt", ".3gp", ".3g2", ".avi", ".divx", ".mkv", ".webm", ".mpg",
    ".mpeg", ".m2v", ".vob", ".mts", ".m2ts", ".m2t", ".ts", ".wmv", ".asf", ".ogv", ".flv", ".f4v",
    ".mxf", ".dv", ".y4m", ".mjpeg", ".mjpg", ".h264", ".264", ".h265", ".hevc", ".rm", ".rmvb",
)  # fmt: skip
PAPERWORK_SUFFIXES = (
    ".txt", ".md", ".csv", ".tsv", ".json", ".xml", ".yaml", ".yml", ".ini", ".db", ".log", ".py",
    ".srt", ".pdf",
)  # fmt: skip
_SYSTEM_FOLDERS = (
    "__macosx", "__pycache__", "@eadir", "@recycle", "@recently-snapshot", "#recycle",
    "$recycle.bin",
)  # fmt: skip


@dataclass(frozen=True)
class Listing(Generic[T]):
    """What the names of a folder's files say, before any is opened."""

    train: list[T]
    test: list[T]
    origin: str
    notes: list[str]


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name.lower() in _SYSTEM_FOLDERS


def is_array(path: Path) -> bool:
    return path.suffix.lower() == ARRAY_SUFFIX


def composed(name: str) -> str:
    """macOS writes an accent as a character of its own, and other systems do not."""
    return unicodedata.normalize("NFC", name)


def find_files(root: Path, suffixes: Collection[str] | None = None) -> list[Path]:
    """Matching files below `root`, relative to it and in natural order. Hidden ones are stray."""

    def refuse(error: OSError) -> None:
        raise InputError(f"Cannot read the folder {error.filename}: {error.strerror}.")

    if not root.is_dir():
        raise InputError(f"data.root={root} is not a folder.")
    found = []
    for folder, subfolders, names in os.walk(root, onerror=refuse, followlinks=True):
        here = Path(folder)
        above = {path.resolve() for path in (here, *here.parents)}
        subfolders[:] = [
            name
            for name in subfolders
            if not is_hidden(name) and (here / name).resolve() not in above
        ]
        found += [
            (here / name).relative_to(root)
            for name in names
            if not is_hidden(name) and (suffixes is None or Path(name).suffix.lower() in suffixes)
        ]
    return sorted(found, key=natural_order)


def natural_order(name: Path | str) -> tuple[list[int | str], str]:
    """Sorts 2.png before 10.png."""
    parts = re.split(r"([0-9]+)", composed(str(name)).lower())
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], str(name)


def hold_out_last(items: Sequence[T], fraction: float) -> tuple[list[T], list[T]]:
    """Split off the last block: neighbours are often alike, and a random split would leak."""
    held = min(max(round(len(items) * fraction), 1), len(items) - 1)
    return list(items[: len(items) - held]), list(items[len(items) - held :])


def choose_split(by_split: dict[str, list[T]], root: Path) -> tuple[list[T], list[T], str]:
    """Items to train on, then those to score on with a description: none unless folders say so.

    `by_split` is keyed by each split folder's name, with "" for items outside any.
    """
    train = [name for name in TRAIN if name in by_split]
    held_out = [name for name in HELD_OUT if name in by_split]
    if not train and len(by_split) > 1:
        raise InputError(
            f"{root} has {' and '.join(held_out)} folders but no train folder. Add one, or point "
            "data.root at the folder to split."
        )
    used = (train or list(by_split))[:1] + (held_out[:1] if train else [])
    unused = [name or "files outside these folders" for name in by_split if name not in used]
    if len(used) == 1 and unused:
        raise InputError(
            f"{root} has data both in and outside its {used[0]} folder. Move one, or rename "
            f"{used[0]} if it is not a split."
        )
    if len(used) == 1:
        return by_split[used[0]], [], ""
    origin = f"the {used[0]} and {used[1]} folders"
    origin += f"; not used: {', '.join(unused)}" if unused else ""
    return by_split[used[0]], by_split[used[1]], origin

"""The files that each arm's path stands for, joined into one table."""

import glob
import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import pandas as pd
from tqdm import tqdm

from ..errors import InputError
from .formats import LOG_SUFFIXES, SUFFIXES
from .table import FILE, TEXT, Table, word

ARM = "the paths"
"""The title of the column that names the arm."""
Chooser = Callable[[list[Path]], list[Path]]
_RUN_NUMBER = re.compile(
    r"(?<![a-z])(seed|s|run|rep|trial|version|checkpoint|shard|part|rank)[\s_=-]?(\d+|\*)(?![a-z\d])"
    r"|(?<![^/])\d+(?![^/])",
    re.I,
)
_NOT_SCORES = re.compile(
    r"(.*[_-])?(config|args|hparams|params|metadata|tokenizer|vocab|added_tokens|"
    r"special_tokens_map|.*\.index|verdict|readme|requirements|notes|merges)",
    re.I,
)


def files_by_arm(given: Sequence[str], choose: Chooser) -> dict[str, list[Path]]:
    """Two paths are two arms. Otherwise paths that differ only in a seed or run are one arm.

    `choose` picks among the files of a folder.
    """
    found = [_files(path, choose) for path in given]
    for path, count in Counter(file.resolve() for files in found for file in files).items():
        if count > 1:
            raise InputError(f"{path} is given twice, or is in two arms. Keep it in one.")
    if len(given) == 1:
        given, found = [str(file) for file in found[0]], [[file] for file in found[0]]
    stems = [_stem(path) for path in given]
    names = _told_apart([_RUN_NUMBER.sub("", stem) for stem in stems])
    if len(given) == 2 and (
        names[0] == names[1] or any(_RUN_NUMBER.fullmatch(Path(s).name) for s in stems)
    ):
        names = _told_apart(stems)
        names = names if names[0] != names[1] else list(given)
    arms: dict[str, list[Path]] = defaultdict(list)
    for name, files in zip(names, found, strict=True):
        arms[name] += files
    if len(arms) < 2:
        raise InputError(
            f"These files, such as {found[0][0]}, are all of one arm. Give a file, a folder or a "
            "quoted glob for each arm."
        )
    return dict(arms)


def joined(
    arms: Mapping[str, Sequence[Path]], read: Callable[[str, Path], Table], source: str
) -> Table:
    """Columns are matched by name. `read` is given the arm and the file."""
    frames, titles, notes, delimiters = [], {ARM: ARM, FILE: FILE}, [], set()
    files = [(arm, path) for arm, paths in arms.items() for path in paths]
    for arm, path in tqdm(files, "Reading", unit="file", delay=2, mininterval=1, leave=False):
        table = read(arm, path).with_column(ARM, arm).with_column(FILE, str(path))
        names = [titles.setdefault(word(name), name) for name in table.header]
        if twice := [name for name, count in Counter(names).items() if name and count > 1]:
            raise InputError(f"{path} has several columns named {twice[0]}. Keep one.")
        frame = table.cells.set_axis(names, axis=1)
        frames.append(frame.loc[:, ~frame.columns.duplicated()])
        notes += [f"{path}: {note}" for note in table.notes]
        delimiters.add(table.delimiter)
    cells = pd.concat(frames).astype(TEXT).fillna("")
    header = list(cells.columns)
    delimiter = delimiters.pop() if len(delimiters) == 1 else ","
    return Table(source, header, cells.set_axis(range(len(header)), axis=1), delimiter, notes)


def distinct_parts(files: Sequence[Path]) -> list[str]:
    """What tells each file from the others, apart from the number of a run or a shard."""
    names = _told_apart([_RUN_NUMBER.sub("", _stem(str(file))) for file in files])
    shared = re.sub(r"[^\W_]*$", "", os.path.commonprefix(names))  # noqa: RUF071
    return [name.removeprefix(shared) for name in names]


def _files(given: str, choose: Chooser) -> list[Path]:
    matches = [given] if os.path.exists(given) else sorted(glob.glob(given, recursive=True))
    if not matches:
        raise InputError(f"Cannot read {given}: no file or folder matches it.")
    files = []
    for path in map(Path, matches):
        inside = [
            file
            for file in sorted(path.rglob("*"))
            if file.suffix.lower() in (*SUFFIXES, *LOG_SUFFIXES)
            and not _NOT_SCORES.fullmatch(file.stem)
            and not any(part.startswith((".", "~$")) for part in file.relative_to(path).parts)
        ]
        inside = [file for file in inside if file.suffix.lower() in SUFFIXES] or inside
        files += choose(inside) or [path] if path.is_dir() else [path]
    if all(file.is_dir() for file in files):
        raise InputError(
            f"{given} has no file of scores in it ({', '.join(SUFFIXES + LOG_SUFFIXES)})."
        )
    return list(dict.fromkeys(files))


def _stem(path: str) -> str:
    stem, suffix = os.path.splitext(os.path.abspath(path))
    return stem if suffix.lower() in (*SUFFIXES, *LOG_SUFFIXES, ".*") else stem + suffix


def _told_apart(paths: Sequence[str]) -> list[str]:
    """Each path without the folders and the file's name that all of them share."""
    parts = [
        [tidy for part in path.split("/") if (tidy := re.sub(r"[*?]", "", part).strip(" _-.="))]
        for path in paths
    ]
    for end in (0, -1):
        while min(map(len, parts)) > 1 and len({own[end] for own in parts}) == 1:
            for own in parts:
                own.pop(end)
    return ["/".join(own) for own in parts]

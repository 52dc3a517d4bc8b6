"""The files that training programs leave for each run."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import yaml

from ..errors import InputError, listed
from ..tables.formats import read_table
from ..tables.paths import ARM, joined
from ..tables.table import FILE, TEXT, Table, bare
from .columns import MOMENTS, ROW_NUMBERS, RUNS, SEEDS, Columns
from .text_logs import is_text_log, read_log

_LOGS = ("results.csv", "metrics.csv", "trainer_state.json")
_SETTINGS = ("args.yaml", "hparams.yaml")
_SEED = re.compile(r"(?:seed|(?<![a-z\d])s)[\s_=-]?(\d+)(?![a-z\d])", re.I)
_CHECKPOINT = re.compile(r"checkpoint-(\d+)")
_NOT_A_RUN = re.compile(
    r"(?<![a-z])(train|val|valid|test|eval|summary|all|best|last)(?![a-z])", re.I
)


def run_files(files: list[Path]) -> list[Path]:
    """Those of a folder's files that hold its runs."""
    files = [file for file in files if file.name in _LOGS] or files
    names = Counter(re.sub(r"\d+", "", file.name) for file in files)
    kinds = {tuple(_NOT_A_RUN.findall(name)) for name in names}
    shared = max(Counter(file.name for file in files).values(), default=0) > 1
    if len(names) > 1 and (len(kinds) > 1 or shared):
        raise InputError(
            f"There are several kinds of file beside {files[0]} ({listed(sorted(names), 6)}). "
            f"Choose one with a glob in quotes, such as 'FOLDER/**/*{files[0].name}'."
        )
    return files


def table_of_runs(
    arms: Mapping[str, Sequence[Path]], columns: Columns, sheet: str | None, source: str
) -> Table:
    arms = {arm: _with_dead_runs(_latest(files)) for arm, files in arms.items()}
    by_seed = {arm for arm, files in arms.items() if len(set(map(_seeds_in, files))) > 1}

    def read(arm: str, path: Path) -> Table:
        if path.is_dir():
            table = Table(str(path), ["status"], pd.DataFrame(["missing"], [1], dtype=TEXT))
        elif is_text_log(path, columns):
            table = read_log(path, columns)
        else:
            table = _with_epochs(read_table(path, sheet), columns, len(arms[arm]) > 1)
        settings = _settings(path)
        seed = settings.pop("seed", None) or next(reversed(_seeds_in(path)), None)
        # The folds of one seed are no more seeds than its epochs are.
        of_one_seed = _is_one_run(table) or arm in by_seed
        if seed and not columns.seed and table.find(SEEDS) is None and of_one_seed:
            table = table.with_column("seed", seed)
        for key, value in settings.items():
            table = (
                table
                if table.find([key]) is not None
                else table.with_column(f"params.{key}", value)
            )
        return table

    table = joined(arms, read, source)
    if set(table.header) <= {ARM, FILE, "status", "seed"} and table.notes:  # no log has a score
        raise InputError(table.notes[0])
    counts = ", ".join(f"{len(files)} for {arm}" for arm, files in arms.items())
    return replace(table, notes=[f"Files: {counts}.", *table.notes])


def _latest(files: Sequence[Path]) -> list[Path]:
    """Each checkpoint of a run has its log so far, and the run's own folder has all of it."""

    def step(file: Path) -> float:
        found = _CHECKPOINT.fullmatch(file.parent.name)
        return int(found[1]) if found else np.inf

    runs = {
        file if step(file) == np.inf else file.parent.with_name(file.name): file
        for file in sorted(files, key=step)
    }
    return sorted(runs.values())


def _with_dead_runs(files: list[Path]) -> list[Path]:
    """With the folders that are named like a run's, and have settings but no log."""
    empty = {
        folder
        for parent in {file.parent.parent for file in files}
        if sum(file.parent.parent == parent for file in files) > 1
        for folder in parent.iterdir()
        if folder.is_dir()
        and any(re.sub(r"\d+", "", folder.name) == re.sub(r"\d+", "", f.parent.name) for f in files)
        and not any(next(folder.rglob(f"*{suffix}"), None) for suffix in {f.suffix for f in files})
    }
    return sorted({*files, *empty})


def _is_one_run(table: Table) -> bool:
    return len(table.cells) == 1 or any(bare(name) in MOMENTS for name in table.header)


def _seeds_in(path: Path) -> tuple[str, ...]:
    return tuple(_SEED.findall(str(path)))


def _with_epochs(table: Table, columns: Columns, one_of_several: bool) -> Table:
    """A log may leave its rows unnumbered, as a Keras history does."""
    names, rows = [bare(name) for name in table.header], np.arange(len(table.cells))
    numbered = list(table.cells[0]) == list(map(str, rows))
    if numbered and names[0] == "id" and table.source.endswith(".json"):
        names[0] = "index"  # as pandas saves any frame
        table = replace(table, header=["index", *table.header[1:]])
    if len(rows) < 2 or columns.seed or {*names} & {*MOMENTS, *SEEDS, *RUNS, "name"}:
        return table
    if columns.row:
        return table.with_column("epoch", (rows + 1).astype(str))
    signs = [f"has loss and {name}" for name in names if name[:4] == "val_" and "loss" in names]
    signs += ["is one of its arm's several files"] if one_of_several else []
    for n, name in enumerate(names):
        values = pd.to_numeric(table.cells[n], errors="coerce").astype(float).dropna()
        if name not in ROW_NUMBERS and values.nunique() > 5:
            if abs(np.corrcoef(values.rank(), range(len(values)))[0, 1]) > 0.95:
                signs.insert(0, f"has a {table.header[n]} that moves steadily from row to row")
    if signs:
        raise InputError(
            f"{table.source} {signs[0]}, so its rows may be epochs, which are not separate runs. "
            "Pass --last or --best, or if each row is a run, add a seed or run column."
        )
    return table


def _settings(path: Path) -> dict[str, str]:
    """From the file of settings that Ultralytics or Lightning saves beside a log."""
    folder = path if path.is_dir() else path.parent
    for file in (folder / name for name in _SETTINGS):
        if file.is_file() and (path.is_dir() or path.name in _LOGS):
            try:  # this loader builds no objects, and so passes over Python's tags
                found = yaml.load(file.read_bytes(), yaml.BaseLoader)
            except (OSError, yaml.YAMLError) as error:
                raise InputError(f"{file} cannot be read: {error}") from None
            pairs = found.items() if isinstance(found, dict) else ()
            return {k: v for k, v in pairs if isinstance(v, str) and v != "null" and k != "name"}
    return {}

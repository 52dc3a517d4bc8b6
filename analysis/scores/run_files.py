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
from ..tables.paths import joined
from ..tables.table import TEXT, Table, bare
from .columns import Columns
from .roles import MOMENTS, RUNS, SEEDS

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

    def read(_: str, path: Path) -> Table:
        if path.is_dir():
            table = Table(str(path), ["status"], pd.DataFrame(["missing"], [1], dtype=TEXT))
        else:
            table = _with_epochs(read_table(path, sheet), columns)
        settings = _settings(path)
        seed = settings.pop("seed", None) or next(reversed(_SEED.findall(str(path))), None)
        if seed and not columns.seed and table.find(SEEDS) is None and _is_one_run(table):
            table = table.with_column("seed", seed)
        for key, value in settings.items():
            table = (
                table
                if table.find([key]) is not None
                else table.with_column(f"params.{key}", value)
            )
        return table

    table = joined(arms, read, source)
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


def _with_epochs(table: Table, columns: Columns) -> Table:
    """A log may leave its rows unnumbered, as a Keras history does."""
    if len(table.cells) < 2 or any(
        bare(n) in (*MOMENTS, *SEEDS, *RUNS, "name") for n in table.header
    ):
        return table
    if columns.row:
        return table.with_column("epoch", np.arange(1, len(table.cells) + 1).astype(str))
    for n, name in enumerate(table.header):
        values = pd.to_numeric(table.cells[n], errors="coerce").astype(float).dropna()
        trend = (
            values.rank().corr(pd.Series(range(len(values)), values.index))
            if values.nunique() > 5
            else 0
        )
        if (
            abs(trend) > 0.95
            and name
            and not columns.seed
            and bare(name) not in ("index", "unnamed:_0")
        ):
            raise InputError(
                f"In {table.source}, {name} moves steadily from row to row, as over epochs, and "
                "those are not separate runs. Pass --last or --best, or add a seed or run column."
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

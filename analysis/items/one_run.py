"""The scores by item that one run of an evaluation wrote."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd

from ..errors import InputError
from ..scores.columns import Columns
from ..statistics.rows import Floats, mean_of
from ..tables.paths import ARM
from ..tables.table import bare
from .reading import WEIGHTS, ItemColumns, ItemSet, read_items, table_of_items

_SETTINGS = {
    "--metric": "task.item_score",
    "--id-column": "task.item_id",
    "--weight": "task.item_weight",
    "--label-column": "task.item_label",
}


@dataclass(frozen=True)
class RunItems:
    name: str
    score: float
    """Of them all."""
    scores: Floats | None = None
    """Of each, if that score is their mean."""
    ids: list[str] | None = None
    weights: Floats | None = None


def items_in(
    files: Sequence[Path], source: str, given: ItemColumns, score: str | None, metric: str | None
) -> RunItems:
    """`score` names the column, and `metric` may. Several files are the shards of one."""
    if all(file.suffix == ".npy" for file in files):
        return _from_arrays(files, source)
    with _named_as(source, files):
        table = replace(table_of_items({"the run": files}, None, source), settings=_SETTINGS)
        score = score or (metric if metric and table.find([metric]) is not None else None)
        weight = given.weight or next(
            (n for n in table.header if re.fullmatch(WEIGHTS, bare(n))), None
        )
        given = ItemColumns(given.id, weight, given.label, by_position=True)
        found = read_items(table, Columns(arm=ARM, metric=score), given)
    if len(found.sets) > 1 or found.sets[0].statistic:
        raise InputError(
            f"{source} has several tasks, or a score that is no mean of its items. Keep each arm's "
            "file, and give both to seedtrial compare --items."
        )
    [own] = found.sets[0].arms.values()
    if len(own.blank):
        raise InputError(
            f"{source} has no score for the item {own.blank[0]}. Write nan, or a number."
        )
    ids = None if isinstance(own.ids, pd.RangeIndex) else list(own.ids)
    return RunItems(
        found.sets[0].metric, mean_of(own.scores, own.weights), own.scores, ids, own.weights
    )


def items_for_statistic(
    arms: Mapping[str, Sequence[Path]], source: str, given: ItemColumns, column: str | None
) -> ItemSet:
    """Each arm's files, as rows for `given.statistic`. `column` has the predictions."""
    with _named_as(source, next(iter(arms.values()))):
        table = replace(table_of_items(arms, None, source), settings=_SETTINGS)
        columns = Columns(arm=ARM, metric=column)
        found = read_items(table, columns, replace(given, by_position=True))
    if len(found.sets) > 1:
        raise InputError(
            f"{source} has several tasks. Give its files to seedtrial compare --items."
        )
    return found.sets[0]


@contextmanager
def _named_as(source: str, files: Sequence[Path]) -> Iterator[None]:
    """The user knows the file by its own name, and not by that of our copy."""
    try:
        yield
    except InputError as error:
        text = str(error).replace(f"{files[0]}, ", "", len(files) == 1)
        raise InputError(text.replace(str(files[0]), source)) from None


def _from_arrays(files: Sequence[Path], source: str) -> RunItems:
    try:
        arrays = [np.load(file).astype(float) for file in files]
    except (ValueError, EOFError) as error:
        raise InputError(f"{source} cannot be read as numbers: {error}") from None
    if any(array.size != len(np.atleast_1d(array)) for array in arrays):
        raise InputError(f"{source} has shape {arrays[0].shape}, and not one score for each item.")
    scores = np.concatenate(arrays, axis=None)
    return RunItems("score", mean_of(scores, None), scores)

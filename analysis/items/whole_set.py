"""Scores of a whole test set, which are no mean of its items: built-in ones, and the user's own.

Each turns an arm's items into rows of numbers, and scores any set of such rows.
"""

import json
import os
import pkgutil
import re
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import scipy

from ..errors import InputError, one_line, suggest
from ..statistics.rows import Floats
from ..tables.paths import ARM
from ..tables.table import FILE, Table

_OTHER_NAMES = {"f1_macro": "macro_f1", "f1_weighted": "weighted_f1", "auroc": "auc"}
_OF_A_SET = re.compile(
    r"f.?1|f.?score|au(ro|pr)?c|iou|dice|(?<![a-z])(m?ap|mcc|r2)(?![a-z])|precision|recall|bleu"
    r"|balanced|macro|kappa|corr(?!ect)|matthews|pearson|spearman|(?<![a-z])ece",
    re.I,
)


class SetScore(ABC):
    """One object serves both arms, so that equal items get equal rows."""

    predictions = r"(.*_)?(pred|prediction|predicted|output|hyp|hypothesis)s?(_.*)?"
    """The usual names of the column that it scores. Empty if it takes whole rows."""

    def __init__(self, name: str, score: Callable[[Floats], float]) -> None:
        self.name, self._score, self._codes = name, score, dict[str, int]()

    def __call__(self, rows: Floats) -> float:
        return self._score(rows)

    @abstractmethod
    def rows(self, table: Table, label: int | None, column: int) -> Floats:
        """A row for each of the table's."""

    def _coded(self, cells: Sequence[str]) -> list[int]:
        return [self._codes.setdefault(cell, len(self._codes)) for cell in cells]


class _OfClasses(SetScore):
    def rows(self, table: Table, label: int | None, column: int) -> Floats:
        truth, said = _classes(table, label), _classes(table, column)
        if said and set(said).isdisjoint(truth):
            raise InputError(f"No cell of {table.header[column]} is among the labels.")
        if any(cell.startswith("[") for cell in truth):
            raise InputError(f"{self.name} takes one class an item. Write a function of your own.")
        if self.name == "f1":
            return np.array([_binary(own, self.name) for own in (truth, said)]).T
        return np.array([self._coded(truth), self._coded(said)], float).T


class _OfScores(SetScore):
    predictions = r"(.*_)?(score|prob|proba|probability|probabilities|logit|confidence)s?(_.*)?"

    def rows(self, table: Table, label: int | None, column: int) -> Floats:
        truth, cells = _classes(table, label), table.cells[column]
        if not cells.str.startswith("[").any():
            return np.array([_binary(truth, self.name), table.numbers([column])[0][0]]).T
        with suppress(ValueError):
            return np.column_stack(
                [np.array(truth, int), np.array(list(map(json.loads, cells)), float)]
            )
        raise InputError("auc takes each class's number as the label, and a score for each class.")


class _OfText(SetScore):
    def rows(self, table: Table, label: int | None, column: int) -> Floats:
        from rapidfuzz.distance import Levenshtein

        split: Callable[[str], list[str]] = str.split if self.name == "wer" else list
        pairs = zip(*(map(split, table.cells[n]) for n in (label, column)), strict=True)
        return np.array([[Levenshtein.distance(a, b), len(a)] for a, b in pairs], float)


class _UsersFunction(SetScore):
    """A row is the number of an item's record, so the record may hold anything."""

    predictions = ""

    def __init__(self, name: str, function: Callable[[list[dict[str, Any]]], Any]) -> None:
        super().__init__(re.split(r"[.:]", name)[-1], self._call)
        self._function, self._records = function, list[dict[str, Any]]()

    def rows(self, table: Table, label: int | None, column: int) -> Floats:
        names = {n: name for n, name in enumerate(table.header) if name not in (ARM, FILE)}
        columns = [_values(list(table.cells[n])) for n in names]
        records = [
            dict(zip(names.values(), row, strict=True)) for row in zip(*columns, strict=True)
        ]
        codes = self._coded([json.dumps(record, sort_keys=True) for record in records])
        for code, record in zip(codes, records, strict=True):
            self._records += [record] if code == len(self._records) else []
        return np.array(codes, float)[:, None]

    def _call(self, rows: Floats) -> float:
        try:
            return float(self._function([dict(self._records[int(n)]) for n in rows[:, 0]]))
        except Exception as error:
            raise InputError(
                f"The statistic {self.name} failed: {one_line(error)}. It is given a list with a "
                f"dict for each item, such as {str(self._records[0])[:200]}, and must return a "
                "number. An item may be in the list twice."
            ) from None


def _values(cells: list[str]) -> list[Any]:
    """Numbers, lists and the like, if the whole column has them."""
    spelt = {"": "null", "True": "true", "False": "false", "nan": "NaN"}
    try:
        return [json.loads(spelt.get(cell, cell)) for cell in cells] if any(cells) else cells
    except ValueError:
        return cells


def _classes(table: Table, column: int | None) -> list[str]:
    cells = table.cells[column].str.replace(r"\.0+$", "", regex=True)
    return [{"true": "1", "false": "0"}.get(cell.lower(), cell) for cell in cells]


def _binary(cells: list[str], name: str) -> Floats:
    if others := set(cells) - {"0", "1"}:
        advice = "use macro_f1 or weighted_f1" if name == "f1" else "give a list of scores an item"
        raise InputError(
            f"{name} takes the classes 0 and 1, not {min(others)!r}. For more, {advice}."
        )
    return np.array(cells, float)


def ratio(rows: Floats) -> float:
    return float(rows[:, 0].sum() / max(rows[:, 1].sum(), 1e-300))


def binary_f1(rows: Floats) -> float:
    """Here and below, each row is the truth and the prediction."""
    if not ((rows == 0) | (rows == 1)).all():
        raise InputError("f1 is known here for two classes only. Choose another with --metric.")
    return float(2 * (rows[:, 0] @ rows[:, 1]) / max(rows.sum(), 1))


def _counts(rows: Floats) -> Floats:
    """For each class that occurs: its true items, its predicted ones, and those that are both."""
    truth, said = rows.T.astype(int)
    parts = truth, said, truth[truth == said]
    counts = np.array([np.bincount(part, minlength=int(rows.max()) + 1) for part in parts], float)
    return counts[:, counts.any(0)]


def _mean_f1(rows: Floats, *, weighted: bool = False) -> float:
    true, said, right = _counts(rows)
    return float(np.average(2 * right / (true + said), weights=true if weighted else None))


def _balanced_accuracy(rows: Floats) -> float:
    true, _, right = _counts(rows)
    return float(np.mean(right[true > 0] / true[true > 0]))


def matthews(rows: Floats) -> float:
    true, said, right = _counts(rows) / len(rows)
    spread = np.sqrt((1 - true @ true) * (1 - said @ said))
    return float((right.sum() - true @ said) / spread) if spread else 0


def _auc(rows: Floats) -> float:
    """The label, and then the score of class 1 or of each class: one against the rest, averaged."""
    classes = [1] if rows.shape[1] == 2 else range(rows.shape[1] - 1)
    areas = []
    for number, scores in zip(classes, rows[:, 1:].T, strict=True):
        if 0 < (count := (own := rows[:, 0] == number).sum()) < len(rows):
            wins = scipy.stats.rankdata(scores)[own].sum() - count * (count + 1) / 2
            areas.append(wins / count / (len(rows) - count))
    return float(np.mean(areas)) if areas else 0.5


_BUILT_IN: dict[str, tuple[type[SetScore], Callable[[Floats], float]]] = {
    "macro_f1": (_OfClasses, _mean_f1),
    "weighted_f1": (_OfClasses, lambda rows: _mean_f1(rows, weighted=True)),
    "f1": (_OfClasses, binary_f1),
    "balanced_accuracy": (_OfClasses, _balanced_accuracy),
    "mcc": (_OfClasses, matthews),
    "auc": (_OfScores, _auc),
    "wer": (_OfText, ratio),
    "cer": (_OfText, ratio),
}


def statistic_named(name: str) -> SetScore:
    if name in _BUILT_IN:
        kind, score = _BUILT_IN[name]
        return kind(name, score)
    if not re.search(r"[.:]", name):
        raise InputError(
            f"There is no statistic {name}. {suggest(name, _BUILT_IN)} Or give your own function's "
            "dotted name."
        )
    sys.path.insert(0, folder := os.getcwd())
    try:
        return _UsersFunction(name, pkgutil.resolve_name(name))
    except Exception as error:
        raise InputError(f"The statistic {name} cannot be imported: {one_line(error)}.") from None
    finally:
        sys.path.remove(folder)


def built_in_for(metric: str) -> str | None:
    """The one that a metric's name stands for, as val/f1_macro does for macro_f1."""
    words = re.findall(r"[a-z\d]+", metric.lower())
    name = "_".join(w for w in words if w not in ("val", "test", "eval", "dev", "roc", "score"))
    return name if (name := _OTHER_NAMES.get(name, name)) in _BUILT_IN else None


def is_of_a_whole_set(metric: str) -> bool:
    """Whether its name says that it is not a share of right answers."""
    return bool(_OF_A_SET.search(metric))

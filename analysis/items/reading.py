"""From a table of test items to each arm's scores, by id."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd

from ..errors import InputError
from ..scores.columns import (
    ARMS,
    GROUPS,
    MOMENTS,
    ROW_NUMBERS,
    SEEDS,
    Columns,
    arms_in_columns,
    score_column,
)
from ..statistics.rows import Floats, Statistic
from ..tables.formats import read_table
from ..tables.numbers import is_value
from ..tables.paths import ARM, distinct_parts, joined
from ..tables.table import FILE, Table, bare
from . import harness
from .whole_set import SetScore

_ITEMS = "doc|item|sample|example|question|q|image|img|instance|problem|task|utt|utterance|case"
_IDS = (
    rf"doc_id|(({_ITEMS})_?)?(id|idx)|g?u?uid",
    r"item|sample|example|image|file(_?name)?|path|key|name|question",
)
_ANSWERS = r"(true_|gold_)?(label|target|gold|truth|class|answer)|y|y_true|ground_truth"
_TEXTS = r"ref|reference|transcript|transcription|sentence|text"
_PREDICTIONS = r"(.*_)?(pred|prediction|predicted|output|logit|prob|confidence)s?(_.*)?"
WEIGHTS = r"weight|((n|num)_)?(tokens|words|bytes|pixels)|(seq_)?len(gth)?"
_AS_NUMBERS = {"True": "1", "true": "1", "TRUE": "1", "False": "0", "false": "0", "FALSE": "0"}


@dataclass(frozen=True)
class ItemColumns:
    """What the user said about a table of items, beyond `Columns`."""

    id: str | None = None
    weight: str | None = None
    label: str | None = None
    by_position: bool = False
    statistic: SetScore | None = None


@dataclass(frozen=True)
class ArmItems:
    """The items on which an arm has a score."""

    ids: pd.Index
    scores: Floats
    weights: Floats | None
    contents: pd.Series | None
    """Something that must be the same in both arms for one id."""
    blank: pd.Index
    """The items that are listed with no score."""


@dataclass(frozen=True)
class ItemSet:
    settings: dict[str, str]
    metric: str
    arms: dict[str, ArmItems]
    statistic: Statistic | None


@dataclass(frozen=True)
class ItemReading:
    sets: list[ItemSet]
    sentences: list[str]
    percent: bool


@dataclass(frozen=True)
class _ItemRoles:
    """Columns by their number."""

    ids: int | None
    arm: int | None
    weight: int | None
    label: int | None
    contents: int | None
    statistic: SetScore | None


def item_files(files: list[Path]) -> list[Path]:
    """Those of a folder's files that hold items."""
    return [file for file in files if harness.task_of(file)] or files


def table_of_items(arms: Mapping[str, Sequence[Path]], sheet: str | None, source: str) -> Table:
    """Files of one arm are different tasks, unless their names differ only in a shard's number."""
    tasks = {}
    for files in arms.values():
        parts = distinct_parts(files)
        for file, part in zip(files, parts, strict=True):
            tasks[file] = harness.task_of(file) or (part if len(set(parts)) > 1 else None)

    def read(_: str, path: Path) -> Table:
        table = read_table(path, sheet)
        if harness.is_samples(table):  # its prompts and answers are large, and not needed
            kept = ["doc_id", "doc_hash", "filtered_resps", "filter", "metrics"]
            kept = [name for name in (*kept, *harness.metrics_of(table)) if name in table.header]
            cells = table.cells[list(map(table.header.index, kept))].set_axis(
                range(len(kept)), axis=1
            )
            table = replace(table, header=kept, cells=cells)
        named = table.find(GROUPS[:3]) is not None
        return table.with_column("task", tasks[path]) if tasks[path] and not named else table

    return joined(arms, read, source)


def read_items(table: Table, columns: Columns, given: ItemColumns) -> ItemReading:
    names = [bare(name) for name in table.header]
    ids = _id_column(table, given)
    weight = table.require(given.weight, "--weight") if given.weight else None
    label = table.require(given.label, "--label-column") if given.label else None
    if (statistic := given.statistic) and weight is not None:
        raise InputError(f"A statistic takes no {table.flag('--weight')}. Leave one out.")
    if statistic and statistic.predictions and label is None:
        label = _only(table, f"{_ANSWERS}|{_TEXTS}", "the right answers", "--label-column")
    arm = table.require(columns.arm, "--arm-column") if columns.arm else _arm_column(table)
    by = [table.require(name, "--by") for name in columns.by]
    by += [n for n, name in enumerate(names) if name in (*GROUPS, "filter", "subset")]
    by = [n for n in dict.fromkeys(by) if n not in (arm, ids)]
    for n, name in enumerate(names):
        if (
            name in (*SEEDS, *MOMENTS)
            and n not in (ids, arm, *by)
            and table.filled(n).nunique() > 1
        ):
            raise InputError(
                f"{table.source} has several values of {table.header[n]}, but --items compares two "
                f"fixed models. Leave --items out for runs, or pass --by {table.header[n]}."
            )
    if arm is not None and ids is None and not given.by_position:
        raise InputError(
            f"{table.source} has no column of ids to match the items by. Name one with "
            "--id-column, or pass --paired if both arms list the same items in the same order."
        )
    free = [n for n, name in enumerate(names) if n not in (ids, weight, label, arm, *by)]
    free = [n for n in free if names[n] not in (*ROW_NUMBERS, *SEEDS, *MOMENTS)]
    unused = [n for n in free if re.fullmatch(WEIGHTS, names[n]) and weight is None]
    contents = table.find(["doc_hash"]) if label is None else label
    scorable = [n for n in free if n not in unused]
    roles = _ItemRoles(ids, arm, weight, label, contents, statistic)
    sets, sentences, percent = [], [], False
    for settings, part in _parts(table, by):
        if statistic:
            scored = _for_statistic(part, columns, roles, scorable)
        elif not (scored := _scored(part, columns, arm, scorable, label)):
            where = ", ".join(settings.values())
            sentences.append(f"{where} has no {columns.metric}, and is left out.")
            continue
        metric = (columns.metric or "score") if arm is None else table.header[scored[0]]
        metric = "accuracy" if label is not None else settings.get("metric", metric)
        metric = statistic.name if statistic else metric
        arms, of_the_set, in_percent = _arms(part, roles, scored)
        percent |= in_percent
        settings = {name: value for name, value in settings.items() if value != "none"}
        sets.append(ItemSet(settings, metric, arms, of_the_set))
        sentences.append(_describe(table, roles, scored))
    if not sets:
        given_as = table.flag("--metric", columns.metric or "")
        raise InputError(f"{given_as}: no task in {table.source} has it.")
    if unused and not statistic:
        title = table.header[unused[0]]
        sentences.append(f"Every item counts the same. To weight them, pass --weight {title}.")
    if percent:
        sentences.append("Percentages are read as fractions, so 1% is 0.01.")
    return ItemReading(sets, [*sentences, *table.notes], percent)


def _arms(
    table: Table, roles: _ItemRoles, scored: list[int]
) -> tuple[dict[str, ArmItems], Statistic | None, bool]:
    """Each arm's items, the score of a whole set of them, and whether they are percentages."""
    if roles.arm is None:
        shared = _keys(table, roles.ids, table.source)
        parts = [(table.header[n], table, n, shared) for n in scored]
    else:
        named = [(key[table.header[roles.arm]], own) for key, own in _parts(table, [roles.arm])]
        parts = [(name, own, scored[0], _keys(own, roles.ids, name)) for name, own in named]
    arms, statistic, in_percent = {}, None, set()
    for name, rows, column, keys in parts:
        has = (rows.cells[column] != "").to_numpy(bool)
        has = has | bool(roles.statistic)  # an empty transcript is a prediction too
        own = rows if has.all() else rows.where(has)
        whole: Statistic | None = roles.statistic
        if roles.statistic:
            scores, has_percent = roles.statistic.rows(own, roles.label, column), False
        else:
            scores, whole, has_percent = _scores(own, column, roles.label)
        statistic = whole or statistic
        in_percent |= {has_percent} if has.any() else set()
        arms[name] = ArmItems(
            ids=keys if has.all() else keys[has],
            scores=scores,
            weights=None if roles.weight is None else own.numbers([roles.weight])[0][0],
            contents=None if roles.contents is None else own.cells[roles.contents],
            blank=keys[~has],
        )
    if len(in_percent) > 1:
        raise InputError(f"In {table.source}, only some arms have percent signs. Use one form.")
    return arms, statistic, True in in_percent


def _only(table: Table, pattern: str, what: str, flag: str) -> int:
    """The one column whose name fits."""
    found = [n for n, name in enumerate(table.header) if re.fullmatch(pattern, bare(name))]
    if len(found) != 1:
        known = table.names(n for n, name in enumerate(table.header) if name not in (ARM, FILE))
        raise InputError(
            f"Name the column of {table.source} that has {what}, with {table.flag(flag)}. It has "
            f"{known}."
        )
    return found[0]


def _for_statistic(table: Table, columns: Columns, roles: _ItemRoles, free: list[int]) -> list[int]:
    """The column of predictions, or each arm's."""
    assert roles.statistic
    pattern = roles.statistic.predictions
    if roles.arm is None and not pattern:
        raise InputError("A function of your own takes whole rows. Give a file for each arm.")
    if roles.arm is None:
        return arms_in_columns(table, columns, free)
    if not pattern:
        return [roles.arm]
    if columns.metric:
        return [table.require(columns.metric, "--metric")]
    return free if len(free) == 1 else [_only(table, pattern, "the predictions", "--metric")]


def _id_column(table: Table, given: ItemColumns) -> int | None:
    if given.id:
        return table.require(given.id, "--id-column")
    for pattern in _IDS:
        found = [n for n, name in enumerate(table.header) if re.fullmatch(pattern, bare(name))]
        if len(found) > 1 and pattern == _IDS[0] and table.find(["doc_id", "id"]) is None:
            flag = table.flag("--id-column")
            raise InputError(f"{table.names(found)} could each name the item. Pass {flag}.")
        if found:
            return min(found, key=lambda n: bare(table.header[n]) not in ("doc_id", "id"))
    return None


def _arm_column(table: Table) -> int | None:
    named = (n for arm in ARMS for n, name in enumerate(table.header) if bare(name) == arm)
    texts = (n for n in named if not all(map(is_value, table.sample(n)[:20])))
    return next((n for n in texts if 1 < table.filled(n).nunique() <= len(table.cells) / 2), None)


def _parts(table: Table, by: list[int]) -> Iterator[tuple[dict[str, str], Table]]:
    for key, cells in table.cells.groupby(by, sort=False) if by else [((), table.cells)]:
        yield (
            {table.header[n]: v for n, v in zip(by, key, strict=True)},
            replace(table, cells=cells),
        )


def _scored(
    table: Table, columns: Columns, arm: int | None, free: list[int], label: int | None
) -> list[int]:
    """The column of scores, or each arm's. None, where this task lacks the metric."""
    if harness.is_samples(table) and arm is not None:
        column = table.require(columns.metric or harness.metrics_of(table)[0], "--metric")
        return [column] if len(table.filled(column)) else []
    answers = [n for n in free if re.fullmatch(_ANSWERS, bare(table.header[n]))]
    predictions = [n for n in free if re.fullmatch(_PREDICTIONS, bare(table.header[n]))]
    values = [n for n in free if n not in answers and any(map(is_value, table.sample(n)))]
    if label is None:
        found = [n for n in values if n not in predictions or table.header[n] in columns.arms]
    else:
        known = set(table.sample(label))
        alike = [n for n in free if known & set(table.sample(n))]
        found = predictions or alike
        if arm is not None and found and not columns.metric:
            if len(found := [n for n in found if n in alike] or found) > 1:
                raise InputError(
                    f"{table.names(found)} could each be the prediction. Name one with "
                    f"{table.flag('--metric')}."
                )
            return found
    if arm is not None and (found or columns.metric or not predictions):
        named = table.find(["correct", "is_correct"]) if label is None else None
        metric = columns.metric or (None if named is None else table.header[named])
        column = score_column(table, metric, found)
        doubtful = label is None and not metric and bare(table.header[column]) == "score"
        if doubtful and answers and predictions and len(set(table.sample(column))) > 2:
            raise InputError(
                f"In {table.source}, score may be the confidence of a prediction. For accuracy, "
                f"pass {table.flag('--label-column', table.header[answers[0]])}; if it is the "
                f"item's score, pass {table.flag('--metric', 'score')}."
            )
        return [column]
    if arm is not None:
        answer = table.header[answers[0]] if answers else "NAME"
        raise InputError(
            f"{table.source} may hold predictions ({table.names(predictions)}). Name the right "
            f"answers with {table.flag('--label-column', answer)}, or a column of scores with "
            f"{table.flag('--metric')}."
        )
    found = arms_in_columns(table, columns, found)
    like_labels = answers and all(
        set(table.sample(n)) <= set(table.filled(answers[0])) and "correct" not in table.header[n]
        for n in found
    )
    if label is None and like_labels and not columns.metric:
        title = table.header[answers[0]]
        raise InputError(
            f"{table.source} may hold predictions, to be checked against {title}: if so, pass "
            f"--label-column {title}. If it holds scores, name them, as with --metric accuracy."
        )
    if len(found) < 2:
        raise InputError(
            f"{table.source} has neither a column that names the arm nor two columns of the same "
            f"score. It has {', '.join(table.header)}. Name the arm's column with --arm-column, "
            "or give a file for each arm."
        )
    return found


def _keys(table: Table, column: int | None, arm: str) -> pd.Index:
    if column is None:
        return pd.RangeIndex(len(table.cells))
    cells, title = table.cells[column], table.header[column]
    for position in np.flatnonzero(cells == "")[:1]:
        raise InputError(f"{table.source}, {table.place(position)}, has no {title}. Fill it in.")
    keys = pd.Index(cells)
    if cells.nunique() < len(cells):
        second = int(np.argmax(keys.duplicated()))
        first = int(np.argmax(keys == keys[second]))
        raise InputError(
            f"{arm} has {title} {keys[second]} twice, in {table.place(first)} and "
            f"{table.place(second)}. Keep one, or name what tells them apart with --by. The tokens "
            "or pixels of one item are not separate items."
        )
    return keys


def _scores(table: Table, column: int, label: int | None) -> tuple[Floats, Statistic | None, bool]:
    cells = table.cells[column]
    if label is not None:
        for position in np.flatnonzero(table.cells[label] == "")[:1]:
            raise InputError(f"{table.source}, {table.place(position)}, has no label. Fill it in.")
        said, truth = (
            table.cells[n].str.replace(r"\.0+$", "", regex=True).replace(_AS_NUMBERS)
            for n in (column, label)
        )
        if len(said) and not said.isin(truth).any():
            raise InputError(
                f"No cell of {table.header[column]} is among the labels. Is it scores?"
            )
        return (said == truth).to_numpy(float), None, False
    if harness.is_samples(table) and len(cells):
        if whole := harness.whole_set_score(table, column):
            return *whole, False
    [values], percent = table.numbers([column])
    return values, None, percent


def _describe(table: Table, roles: _ItemRoles, scored: list[int]) -> str:
    if roles.arm is None:
        layout = f"a row for each item, and a column for each arm ({table.names(scored)})"
    else:
        matched = "their order, as asked" if roles.ids is None else table.header[roles.ids]
        source = "whole rows" if scored == [roles.arm] else table.names(scored)
        layout = f"scores from {source}, with items matched by {matched}"
    weighted = "" if roles.weight is None else f", weighted by {table.header[roles.weight]}"
    return f"Read {table.source}: {layout}{weighted}."

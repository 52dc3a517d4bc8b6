"""JSON and JSON Lines, in the shapes that results are saved in."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

import pandas as pd
from tqdm import tqdm

from ..errors import InputError
from .table import TEXT, Table

Columns = dict[str, Sequence[Any]]
_NUMBERED = re.compile(r"(seed|run)?[\s_=-]*\d+", re.I)
_MORE_THAN_A_RECORD_HAS = 200


def read_json(source: str, text: str) -> Table:
    return of_columns(source, _columns(source, _parsed(source, text, 1)))


def read_json_lines(source: str, text: str) -> Table:
    lines = enumerate(text.split("\n"), 1)
    lines_read = tqdm(lines, "Reading", unit="line", delay=2, mininterval=1, leave=False)
    records = {n: _parsed(source, line, n) for n, line in lines_read if line.strip()}
    numbers, columns = list(records), _columns(source, list(records.values()))
    del records  # they take more memory than all that follows
    return of_columns(source, columns, numbers)


def of_columns(source: str, columns: Columns, numbers: Sequence[int] = ()) -> Table:
    flat = dict(_flattened(columns))
    cells = pd.DataFrame(
        {
            n: pd.Series(list(map(as_cell, cells)), dtype=TEXT)
            for n, cells in enumerate(flat.values())
        }
    ).fillna("")
    if cells.empty:
        raise InputError(f"{source} has no scores in it.")
    cells.index = pd.Index(numbers) if numbers else cells.index + 1
    return Table(source, list(flat), cells)


def as_cell(value: Any) -> str:
    if isinstance(value, list | dict):
        return json.dumps(value, default=str)
    return "" if value is None else str(value).strip()


def _parsed(source: str, text: str, line: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        hint = " Name a file with an object on each line .jsonl." if "Extra" in error.msg else ""
        raise InputError(
            f"{source}, line {line + error.lineno - 1}, is not JSON: {error.msg}.{hint}"
        ) from None


def _columns(source: str, data: Any) -> Columns:
    if _are_records(data):
        keys = dict.fromkeys(chain.from_iterable(data))
        return {key: [record.get(key) for record in data] for key in keys}
    if not isinstance(data, dict):
        return {"score": data if isinstance(data, list) else [data]}
    if _are_records(log := data.get("log_history", [])):  # a Trainer may log one step twice
        return _columns(source, log) | {"iteration": range(len(log))}
    values = list(data.values())
    if {"columns", "data"} <= data.keys() and all(isinstance(r, list) for r in data["data"]):
        return _columns(source, [dict(zip(data["columns"], r, strict=False)) for r in data["data"]])
    if lists := {key: value for key, value in data.items() if _are_records(value)}:
        if len(lists) == 1:
            return _columns(source, *lists.values())
        return _columns(source, [{"arm": key} | row for key, rows in lists.items() for row in rows])
    if values and all(isinstance(value, list) for value in values):
        return data
    if key := _key_column(data):
        return {key: _key_cells(key, data)} | _columns(source, values)
    if _are_records(values) and (key := _key_column(keys := dict.fromkeys(chain(*values)))):
        scores: Columns = {name: [rows.get(k) for k in keys] for name, rows in data.items()}
        return {"index" if key in data else key: _key_cells(key, keys)} | scores
    return _columns(source, [data])


def _are_records(data: Any) -> bool:
    return bool(data) and isinstance(data, list) and all(isinstance(item, dict) for item in data)


def _key_column(keys: Mapping[str, Any]) -> str | None:
    """The name for an object's keys, if they stand for rows and not for fields."""
    if keys and all(map(_NUMBERED.fullmatch, keys)):
        return "seed" if all(key.lower().startswith("seed") for key in keys) else "id"
    return "id" if len(keys) > _MORE_THAN_A_RECORD_HAS else None


def _key_cells(column: str, keys: Mapping[str, Any]) -> list[str]:
    return [re.sub(r"\D", "", key) if column == "seed" else key for key in keys]


def _flattened(columns: Columns, prefix: str = "") -> Iterator[tuple[str, Sequence[Any]]]:
    for name, values in columns.items():
        if dict in (kinds := set(map(type, values))) and kinds <= {dict, type(None)}:
            inner = _columns("", [value or {} for value in values])
            yield from _flattened(inner, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", values

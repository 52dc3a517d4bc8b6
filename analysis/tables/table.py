"""A header, and cells of text."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray

from ..errors import InputError, suggest
from .numbers import PLAIN, looks_numeric, read_numbers

TEXT = pd.StringDtype("pyarrow")
FILE = "(file)"
"""The column that says where each row is from, in a table made of several files."""
_SAMPLE = 500
_DECORATION = re.compile(r"^(params|metrics|tags|config|summary|attributes)[./](mlflow\.)?|\(b\)$")


@dataclass(frozen=True)
class Table:
    source: str
    header: Sequence[str]
    cells: pd.DataFrame
    """Its columns are numbered. Its index has each row's number in its file, or else a name."""
    delimiter: str = ","
    notes: list[str] = field(default_factory=list)
    settings: Mapping[str, str] = field(default_factory=dict)
    """For messages: the settings that stand for `compare`'s flags, where a trial reads it."""

    def flag(self, flag: str, value: str = "") -> str:
        """A flag as the user would type it."""
        name = self.settings.get(flag)
        return f"{name or flag}{'=' if name else ' '}{value}" if value else name or flag

    def find(self, names: Iterable[str]) -> int | None:
        """The column with the first of these names that any has, in any case, with any prefix."""
        for name in names:
            for form in (str, word, bare):
                found = [n for n, title in enumerate(self.header) if form(title) == form(name)]
                if len(found) > 1:
                    titles = " and ".join(self.header[n] for n in found[:2])
                    raise InputError(
                        f"{self.source} has {len(found)} columns named {name} ({titles}). Keep "
                        "one, or give its whole name."
                    )
                if found:
                    return found[0]
        return None

    def require(self, name: str, flag: str) -> int:
        if (column := self.find([name])) is None:
            raise InputError(
                f"{self.flag(flag, name)}: {self.source} has no such column. "
                + suggest(name, self.header)
            )
        return column

    def names(self, columns: Iterable[int]) -> str:
        return ", ".join(self.header[n] for n in columns)

    def filled(self, column: int) -> pd.Series:
        return self.cells[column][self.cells[column] != ""]

    def sample(self, column: int) -> list[str]:
        """Filled cells, from all along the column."""
        filled = self.filled(column)
        return list(filled.iloc[:: len(filled) // _SAMPLE + 1])

    def is_numeric(self, column: int) -> bool:
        cells = self.sample(column)
        return 2 * sum(map(looks_numeric, cells)) >= len(cells) > 0

    def numbers(self, columns: Sequence[int]) -> tuple[NDArray[np.float64], bool]:
        """A row of values a column, with NaN for an empty cell; and if they are percentages."""
        cells = pd.concat([self.cells[n] for n in columns], ignore_index=True)
        has = (cells != "").to_numpy(bool)
        values, percent = np.full(len(cells), np.nan), False
        if cells.str.fullmatch(f"({PLAIN}|)").all():
            values[has] = pa.array(cells[has]).cast(pa.float64())
        else:
            codes, texts = cells[has].factorize()
            first = np.flatnonzero(has)[np.unique(codes, return_index=True)[1]] % len(self.cells)
            places = (f"{self.source}, {place}," for place in self.places(first))
            read, percent = read_numbers(list(zip(places, texts, strict=True)), self.delimiter)
            values[has] = np.array(read)[codes]
        return values.reshape(len(columns), len(self.cells)), percent

    def places(self, positions: Any = slice(None)) -> list[str]:
        """Such as "row 7"."""
        cells = self.cells.iloc[positions]
        rows = [label if isinstance(label, str) else f"row {label}" for label in cells.index]
        if FILE not in self.header:
            return rows
        return [f"{f}, {row}" for f, row in zip(cells[self.header.index(FILE)], rows, strict=True)]

    def place(self, position: int) -> str:
        return self.places([position])[0]

    def where(self, rows: Any) -> "Table":
        return replace(self, cells=self.cells[rows])

    def with_column(self, name: str, cells: Any) -> "Table":
        grown = self.cells.copy(deep=False)
        grown[len(self.header)] = pd.Series(cells, self.cells.index, TEXT)
        return replace(self, header=[*self.header, name], cells=grown)


def of_rows(source: str, header: Sequence[str], rows: dict[str, Sequence[str]]) -> Table:
    """From each row's cells, by the row's name."""
    return Table(source, header, pd.DataFrame(rows.values(), list(rows), dtype=TEXT))


def word(name: str) -> str:
    return re.sub(r"[\s_\-]+", "_", name.strip().casefold())


def bare(name: str) -> str:
    """Without what MLflow, W&B and Ultralytics put around a name."""
    return _DECORATION.sub("", word(name))

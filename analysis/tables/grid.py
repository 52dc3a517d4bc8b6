"""Finding the table in a grid of cells, among titles, rules and totals."""

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd

from ..errors import InputError
from .numbers import is_value
from .table import Table, word

MAX_TITLE_ROWS = 100
_RULE = r":?[-=]{2,}:?|"  # as in Markdown
_SUMMARY = r"(grand |sub)?total.*|sum|mean|average|avg|median|std.*|sd|s\.d\.|sem|min|max|count"


def says_nothing(cells: Sequence[str]) -> bool:
    comment = cells and cells[0].startswith("# ") and not any(cells[1:])
    return bool(comment) or all(re.fullmatch(_RULE, cell) for cell in cells)


def header_row(rows: Sequence[Sequence[str]]) -> int | None:
    """The widest row of names that has values below it. Titles above it are narrower."""
    widths = {}
    for number, row in enumerate(rows[:MAX_TITLE_ROWS]):
        names = [word(cell) for cell in row if cell]
        named = not any(map(is_value, row)) or "seed" in names
        # Units may come first, or runs that crashed before they had any number.
        depth = MAX_TITLE_ROWS if {"seed", "state", "status"} & set(names) else 1
        below = (cell for under in rows[number + 1 : number + 1 + depth] for cell in under)
        if named and len(names) > 1 and any(map(is_value, below)):
            widths[number] = len(names)
    return max(widths, key=widths.__getitem__, default=None)


def table_under(source: str, header: Sequence[str], body: pd.DataFrame, delimiter: str) -> Table:
    width = max(n for n, name in enumerate(header) if name) + 1
    body = body.apply(lambda column: column.str.strip())
    for n in range(body.shape[1], width):
        body[n] = pd.Series("", body.index, body[0].dtype)
    first = body[0]
    for n in body.columns[1:]:
        if (blank := first == "").any():
            first = first.mask(blank, body[n])
    names = [word(name) for name in header if name]
    pattern = f"({_RULE}|# .*|({_SUMMARY}):*|{re.escape(next(filter(None, header)))})"
    suspects = np.flatnonzero(first.str.fullmatch(pattern, case=False))
    counts, last = first.iloc[suspects].value_counts(), len(body) - 1
    while last >= 0 and not any(map(is_value, body.iloc[last])):
        last -= 1

    kept, notes = np.ones(len(body), bool), []
    suspects = np.union1d(suspects, np.arange(last + 1, len(body)))
    for position, row in zip(suspects, body.iloc[suspects].to_numpy().tolist(), strict=True):
        filled = [cell for cell in row if cell]
        if says_nothing(row) or list(map(word, filled)) == names:  # as when files are joined
            kept[position] = False
            continue
        # An arm may be called max, but then it has more than a row or two.
        summary = re.fullmatch(_SUMMARY, filled[0].rstrip(":"), re.I) and counts[filled[0]] <= 2
        if summary or (position > last and len(filled) == 1):
            kept[position] = False
            notes.append(
                f"Row {body.index[position]} ({filled[0][:40]}) is not a run, and is left out."
            )
    body = body if kept.all() else body[kept]
    beyond = (body.iloc[:, width:] != "").to_numpy(bool)
    for row, column in np.argwhere(beyond)[:1]:
        count = width + 1 + max(column, *np.flatnonzero(beyond[row]))
        raise InputError(
            f"{source}, row {body.index[row]}, has {count} cells, but the header has {width}. "
            "A decimal comma needs quotes around its number, or semicolons between columns."
        )
    return Table(source, header[:width], body.iloc[:, :width], delimiter, notes)

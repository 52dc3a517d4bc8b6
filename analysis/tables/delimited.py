"""CSV and its relatives, with any of the usual delimiters."""

import csv
import io
import re
from contextlib import suppress
from itertools import islice, zip_longest

import pandas as pd
import pyarrow as pa
import pyarrow.csv

from ..errors import InputError
from .grid import MAX_TITLE_ROWS, header_row, says_nothing, table_under
from .numbers import is_value
from .table import TEXT, Table

_HEAD_CHARACTERS = 1_000_000


def read_delimited(source: str, text: str) -> Table:
    declared = re.match(r'"?sep=(.)"?[,;]*\n', text, re.I)
    try:
        for delimiter in declared[1] if declared else "\t;|, ":
            rows = _head(text, delimiter)
            cells = list(rows.values())
            if (start := header_row(cells)) is not None:
                if 2 * sum(any(row[1:]) for row in cells[start:]) > len(cells) - start:
                    body = _body(text, delimiter, list(rows)[start], len(cells[start]))
                    return table_under(source, cells[start], body, delimiter)
        lines = list(_head(text, "\t").items())
    except csv.Error as error:
        raise InputError(f"{source} cannot be read as CSV: {error}.") from None
    if lines and all(len(row) == 1 and is_value(row[0]) for _, row in lines[1:]):  # one column
        line, [name, *_] = lines[0]
        if not is_value(name) and lines[1:]:
            return table_under(source, [name], _body(text, "\t", line, 1), ";")
        if is_value(name) and "," not in text:
            return table_under(source, ["score"], _body(text, "\t", 0, 1), ",")
    raise InputError(
        f"{source} has no header with scores below it. It needs columns such as arm, seed and "
        "score, or a column for each arm."
    )


def _head(text: str, delimiter: str) -> dict[int, list[str]]:
    """The first rows that say something, by the line on which each ends."""
    lines = io.StringIO(text[:_HEAD_CHARACTERS])
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    rows = ((reader.line_num, [cell.strip() for cell in row]) for row in reader)
    return dict(islice((row for row in rows if not says_nothing(row[1])), 3 * MAX_TITLE_ROWS))


def _body(text: str, delimiter: str, skip: int, width: int) -> pd.DataFrame:
    cells = None
    # Arrow is ten times as fast, but takes neither padding nor rows of another length.
    if delimiter != " " and f'{delimiter} "' not in text:
        names = [str(n) for n in range(width)]
        with suppress(pa.ArrowInvalid):
            cells = pa.csv.read_csv(
                pa.py_buffer(text.encode()),
                pa.csv.ReadOptions(column_names=names, skip_rows=skip),
                pa.csv.ParseOptions(
                    delimiter=delimiter, newlines_in_values=True, ignore_empty_lines=False
                ),
                pa.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.large_string())),
            ).to_pandas(types_mapper=lambda _: TEXT)
    if cells is None:
        lines = islice(io.StringIO(text), skip, None)
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
        cells = pd.DataFrame(dict(enumerate(zip_longest(*reader, fillvalue=""))), dtype=TEXT)
    cells.index, cells.columns = cells.index + skip + 1, range(cells.shape[1])
    return cells

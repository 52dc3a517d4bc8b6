"""A file as a table, in whichever format its name says."""

import io
import re
import unicodedata
import warnings
import zipfile
from pathlib import Path

import charset_normalizer
import pandas as pd
import pyarrow as pa

from ..errors import InputError, suggest
from .delimited import read_delimited
from .grid import header_row, says_nothing, table_under
from .records import as_cell, read_json, read_json_lines
from .table import TEXT, Table

MAX_BYTES = 250_000_000
SUFFIXES = (".csv", ".tsv", ".json", ".jsonl", ".ndjson", ".parquet", ".xlsx")
LOG_SUFFIXES = (".log", ".txt", ".out")
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]
_INVISIBLE = "\ufeff\u200b\u200e\u200f\x1a"
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")


def read_text(path: Path) -> str:
    return _text(str(path), _content(path))


def _content(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    if len(content) > MAX_BYTES:
        raise InputError(f"{path} is too large; the limit is {MAX_BYTES // 10**6} MB.")
    return content


def read_table(path: Path, sheet: str | None = None) -> Table:
    content = _content(path)
    source, suffix = str(path), path.suffix.lower()
    if suffix == ".xlsx":
        return _workbook(source, content, sheet)
    if suffix == ".parquet":
        return _parquet(source, content)
    if suffix in (".jsonl", ".ndjson"):
        return read_json_lines(source, _text(source, content))
    return (read_json if suffix == ".json" else read_delimited)(source, _text(source, content))


def _text(source: str, content: bytes) -> str:
    # A table of numbers reads as a mess in any language, so none is refused for that.
    found = charset_normalizer.from_bytes(content, cp_isolation=_ENCODINGS, threshold=1).best()
    if found is None or content.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b")):
        raise InputError(
            f"{source} is not text. Save the table as CSV in UTF-8, or as .xlsx or .parquet."
        )
    text = _COLOUR.sub("", str(found)).rstrip("\0").replace("\r\n", "\n").replace("\r", "\n")
    for mark in _INVISIBLE:
        text = text.replace(mark, "")
    return unicodedata.normalize("NFC", text)


def _parquet(source: str, content: bytes) -> Table:
    import pyarrow.parquet

    try:
        table = pyarrow.parquet.read_table(pa.BufferReader(content)).flatten()
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"{source} cannot be read as Parquet: {error}") from None
    cells = pd.DataFrame({n: _arrow_cells(column) for n, column in enumerate(table.columns)})
    if cells.empty:
        raise InputError(f"{source} has no scores in it.")
    cells.index += 1
    return Table(source, [re.sub(r"__index_level_0__", "", n) for n in table.column_names], cells)


def _arrow_cells(column: pa.ChunkedArray) -> pd.Series:
    if pa.types.is_floating(column.type):
        column = column.cast(pa.float64())  # so that a float32 keeps its exact value
    try:
        return pd.Series(column.cast(pa.large_string()).fill_null(""), dtype=TEXT)
    except pa.ArrowException:  # lists, and bytes
        return pd.Series(list(map(as_cell, column.to_pylist())), dtype=TEXT)


def _workbook(source: str, content: bytes, sheet: str | None) -> Table:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about styles and other things that are not read
            sheets = pd.read_excel(
                io.BytesIO(content), None, header=None, dtype=str, keep_default_na=False,
                engine="openpyxl",
            )  # fmt: skip
    except (zipfile.BadZipFile, KeyError, ValueError, OSError, SyntaxError) as error:
        raise InputError(f"{source} cannot be read as a workbook: {error}.") from None
    if sheet and sheet not in sheets:
        raise InputError(f"--sheet {sheet}: {source} has no such sheet. {suggest(sheet, sheets)}")
    tables = {}
    for name in [sheet] if sheet else sheets:
        cells = sheets[name].fillna("").astype(TEXT)
        cells.index += 1
        head = {n: [cell.strip() for cell in row] for n, *row in cells.head(300).itertuples()}
        rows = {n: row for n, row in head.items() if not says_nothing(row)}
        if (start := header_row(list(rows.values()))) is not None:
            number = list(rows)[start]
            tables[name] = rows[number], cells.iloc[number:]
    if len(tables) != 1:
        raise InputError(
            f"{source} has tables on the sheets {', '.join(tables)}. Choose one with --sheet."
            if tables
            else f"{source} has no header with scores below it."
        )
    [(header, body)] = tables.values()
    return table_under(source, header, body, ",")

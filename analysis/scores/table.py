"""A text file as a header and rows, however it was saved."""

import codecs
import csv
import io
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ..errors import InputError, suggest
from .numbers import looks_numeric

MAX_BYTES = 50_000_000
_MAX_TITLE_ROWS = 100
_INVISIBLE = dict.fromkeys(map(ord, "\ufeff\u200b\u200e\u200f\x1a"))
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_SUMMARY = re.compile(
    r"(grand |sub)?total.*|sum|mean|average|avg|median|std.*|sd|s\.d\.|sem|min|max|count", re.I
)


@dataclass(frozen=True)
class Row:
    place: str
    """Such as "row 7"."""
    cells: Sequence[str]


@dataclass(frozen=True)
class Table:
    source: str
    header: Sequence[str]
    rows: Sequence[Row]
    delimiter: str = ","
    notes: list[str] = field(default_factory=list)

    def find(self, names: Sequence[str]) -> int | None:
        """The column with the first of these names that any has, in any letter case."""
        for name in names:
            exact = [n for n, title in enumerate(self.header) if title == name]
            found = exact or [n for n, title in enumerate(self.header) if word(title) == word(name)]
            if len(found) > 1:
                raise InputError(f"{self.source} has {len(found)} columns named {name}. Keep one.")
            if found:
                return found[0]
        return None

    def require(self, name: str, flag: str) -> int:
        if (column := self.find([name])) is None:
            raise InputError(
                f"{flag} {name}: {self.source} has no such column. {suggest(name, self.header)}"
            )
        return column

    def column(self, number: int) -> list[str]:
        return [row.cells[number] for row in self.rows if row.cells[number]]

    def is_numeric(self, number: int) -> bool:
        cells = self.column(number)
        return 2 * sum(map(looks_numeric, cells)) >= len(cells) > 0


def word(name: str) -> str:
    return re.sub(r"[\s_\-]+", "_", name.strip().casefold())


def read_table(path: Path) -> Table:
    text = _decode(path)
    declared = re.match(r'"?sep=(.)"?[,;]*\n', text, re.I)
    for delimiter in declared[1] if declared else "\t;|, ":
        rows = list(_rows(text, delimiter, path))
        start = _header(rows)
        wide = sum(len(row.cells) > 1 for row in rows[start or 0 :])
        if start is not None and 2 * wide > len(rows) - start:
            return _table(str(path), rows[start:], delimiter)
    raise InputError(
        f"{path} has no header of two or more columns with scores below it. It needs columns such "
        "as arm, seed and score, or a column for each arm."
    )


def _decode(path: Path) -> str:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    if len(content) > MAX_BYTES:
        raise InputError(f"{path} is too large; the limit is {MAX_BYTES // 10**6} MB.")
    if content.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b", b"PAR1")):
        raise InputError(f"{path} is a workbook or an archive. Save the table as CSV.")
    encodings = ["utf-8", "cp1252"]
    if content.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        encodings = ["utf-32"]
    elif content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encodings = ["utf-16"]
    elif b"\0" in content[:100]:
        encodings = ["utf-16-be" if content[::2].count(0) > content[1::2].count(0) else "utf-16-le"]
    for encoding in encodings:
        try:
            text = content.decode(encoding).translate(_INVISIBLE).rstrip("\0")
        except UnicodeDecodeError:
            continue
        return unicodedata.normalize("NFC", re.sub(r"\r\n?", "\n", _COLOUR.sub("", text)))
    raise InputError(f"{path} is not text. Save the table as CSV, in UTF-8.")


def _rows(text: str, delimiter: str, path: Path) -> Iterator[Row]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    try:
        for line in reader:
            cells = [cell.strip() for cell in line]
            while cells and not cells[-1]:
                cells.pop()
            rule = all(re.fullmatch(r":?[-=]{2,}:?|", cell) for cell in cells)  # as in Markdown
            comment = cells and cells[0].startswith("# ") and len(cells) == 1
            if not rule and not comment:
                yield Row(f"row {reader.line_num}", cells)
    except csv.Error as error:
        raise InputError(f"{path}, row {reader.line_num}, cannot be read: {error}.") from None


def _header(rows: Sequence[Row]) -> int | None:
    """The widest row of names that has numbers below it. Titles above it are narrower."""
    widths = {}
    for number, row in enumerate(rows[: min(_MAX_TITLE_ROWS, len(rows) - 1)]):
        names = [cell for cell in row.cells if cell]
        named = not any(map(looks_numeric, names)) or "seed" in map(word, names)
        below = rows[number + 1 : number + 2 + ("seed" in map(word, names))]  # past a row of units
        if named and len(names) > 1 and any(looks_numeric(c) for r in below for c in r.cells):
            widths[number] = len(names)
    return max(widths, key=widths.__getitem__, default=None)


def _table(source: str, rows: Sequence[Row], delimiter: str) -> Table:
    header, *body = rows
    width, notes, kept = len(header.cells), [], []
    last = max(n for n, row in enumerate(body) if any(map(looks_numeric, row.cells)))
    firsts = Counter(next(filter(None, row.cells)) for row in body)
    for number, row in enumerate(body):
        filled = [cell for cell in row.cells if cell]
        if list(map(word, row.cells)) == list(map(word, header.cells)):
            continue  # files were joined, header and all
        # An arm may be called max, but then it has more than a row or two.
        summary = _SUMMARY.fullmatch(filled[0].rstrip(":")) and firsts[filled[0]] <= 2
        if summary or (number > last and len(filled) == 1):
            notes.append(
                f"{row.place.capitalize()} ({filled[0][:40]}) is not a run, and is left out."
            )
        elif len(row.cells) > width:
            raise InputError(
                f"{source}, {row.place}, has {len(row.cells)} cells, but the header has {width}. "
                "A decimal comma needs quotes around its number, or semicolons between columns."
            )
        else:
            kept.append(Row(row.place, [*row.cells, *[""] * (width - len(row.cells))]))
    return Table(source, header.cells, kept, delimiter, notes)

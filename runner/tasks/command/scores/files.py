"""Keeping the files that a run wrote, and the score in them: JSON, CSV or TensorBoard events."""

import csv
import glob
import io
import json
import os
import pickle
from collections.abc import Iterator, Mapping, Sequence
from decimal import Decimal
from pathlib import Path

from runner.analysis.errors import InputError, listed
from runner.analysis.logs.choosing import (
    NUMBER,
    SPLITS,
    NamedNumber,
    NoScoreError,
    ReportedScore,
    choose,
)
from runner.analysis.logs.history import ScoreQuery
from runner.store.files import write_whole

_SAYS_WHAT = ("split", "phase", "stage", "metric", "tag", "key")
EVENTS = "tfevents"
Versions = dict[str, tuple[int, bytes]]
"""Each file's time, and its content if a run might append to it."""


def score_in_files(files: Sequence[Path], pattern: str, query: ScoreQuery) -> ReportedScore:
    if not files:
        raise NoScoreError(f"The run wrote no file at task.score_file={pattern}.")
    scores: dict[str, ReportedScore] = {}
    missing = None
    for path in files:
        _, place = path.name.split("-", 1)
        try:
            score = choose(list(_numbers(path, pattern)), query, pattern)
        except NoScoreError as error:
            missing = missing or error
        else:  # one writer may start several event files in its folder
            scores[place.partition(f"-events.out.{EVENTS}")[0]] = score
    if not scores:
        raise missing or AssertionError
    if len({str(score.metrics[score.metric]) for score in scores.values()}) > 1:
        raise InputError(
            f"task.score_file={pattern} matches several files with different scores "
            f"({listed([name.strip('-') for name in scores], 4)}). Name one."
        )
    return list(scores.values())[-1]


def _numbers(path: Path, pattern: str) -> Iterator[NamedNumber]:
    if EVENTS in path.name:
        yield from _events(path)
        return
    text = path.read_text(encoding="utf-8-sig", errors="replace")
    try:
        records = _json_records(text) if text.lstrip()[:1] in "{[" else _rows(text)
        for number, record in enumerate(records):
            for name, value in _flat(record):
                yield NamedNumber(name, value, number, f"{name} in {pattern}", is_key=True)
    except (ValueError, csv.Error) as error:
        raise InputError(
            f"task.score_file={pattern} cannot be read as JSON or CSV: {error}"
        ) from None


def _json_records(text: str) -> Iterator[object]:
    decoder = json.JSONDecoder(parse_float=Decimal, parse_int=Decimal, parse_constant=Decimal)
    end = 0
    while rest := text[end : end + 4096].lstrip():
        value, end = decoder.raw_decode(text, text.index(rest[0], end))
        yield from value if isinstance(value, list) else [value]


def _rows(text: str) -> Iterator[object]:
    delimiter = max(",;\t", key=text.partition("\n")[0].count)
    header, *rows = filter(None, csv.reader(io.StringIO(text), delimiter=delimiter))
    if len(header) == 1 and not rows and NUMBER.fullmatch(header[0].strip()):
        yield {"score": header[0]}
    for row in rows:
        row = [cell.replace(",", ".") for cell in row] if delimiter == ";" else row
        cells = {name.strip(): cell.strip() for name, cell in zip(header, row, strict=False)}
        # A row may say which split or metric it is about.
        about = [
            cell
            for name, cell in cells.items()
            if name.lower() in _SAYS_WHAT or cell.lower() in SPLITS
        ]
        yield {
            " ".join(about if about and name.lower() == "value" else [*about, name]): cell
            for name, cell in cells.items()
        }


def _flat(tree: object, prefix: str = "") -> Iterator[tuple[str, Decimal]]:
    if isinstance(tree, Mapping):
        for key, value in tree.items():
            yield from _flat(value, f"{prefix}.{key}" if prefix else key)
    elif isinstance(tree, list):  # a history, whose last entry counts
        for value in tree:
            yield from _flat(value, prefix)
    elif tree is None or isinstance(tree, Decimal):
        yield prefix or "score", Decimal("nan") if tree is None else tree
    elif isinstance(tree, str) and NUMBER.fullmatch(text := tree.strip().removesuffix("%")):
        yield prefix, Decimal(text)


def _events(path: Path) -> Iterator[NamedNumber]:
    try:
        from tensorboard.backend.event_processing.event_file_loader import EventFileLoader
        from tensorboard.util.tensor_util import make_ndarray
    except ImportError:
        raise InputError("Reading TensorBoard events needs: pip install tensorboard") from None
    for number, event in enumerate(EventFileLoader(str(path)).Load()):
        for value in event.summary.value:
            if value.HasField("tensor") and (array := make_ndarray(value.tensor)).ndim == 0:
                if array.dtype.kind == "f":
                    line = f"{value.tag} at step {event.step}"
                    yield NamedNumber(value.tag, Decimal(float(array)), number, line, is_key=True)


def versions(pattern: str) -> Versions:
    matches = [pattern] if os.path.exists(pattern) else glob.glob(pattern, recursive=True)
    found = [Path(path) for path in matches if os.path.isfile(path)]
    for folder in filter(os.path.isdir, matches):
        found += Path(folder).rglob(f"*{EVENTS}*")
    return {
        str(path): (path.stat().st_mtime_ns, b"" if EVENTS in path.name else path.read_bytes())
        for path in found
    }


def keep_score_files(pattern: str, before: Versions, into: Path) -> None:
    """Copy what this run has written. An earlier run's rows or files must not stand in for it."""
    now = {path: v for path, v in versions(pattern).items() if before.get(path, (0,))[0] != v[0]}
    for number, path in enumerate(sorted(now, key=lambda path: now[path][0])):
        content, old = Path(path).read_bytes(), before.get(path, (0, b""))[1]
        if old.endswith(b"\n") and content.startswith(old) and content[len(old) :].strip():
            header = b"" if old.lstrip().startswith(b"{") else old.splitlines(keepends=True)[0]
            content = header + content[len(old) :].removeprefix(header)
        folder = Path(path).parent.name if len(now) > 1 else ""
        write_whole(into / f"{number:04}-{folder}-{Path(path).name}", content)


def note_before(pattern: str, note: Path) -> None:
    """In the run's process, before the code starts. `note` carries it to the job."""
    path = os.path.abspath(pattern)
    note.write_bytes(pickle.dumps((path, versions(path))))


def keep_since(note: Path, into: Path) -> None:
    path, before = pickle.loads(note.read_bytes())
    keep_score_files(path, before, into)

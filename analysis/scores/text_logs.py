"""A run's plain-text log as a table of one row, by the reader that trials use."""

import io
import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ..errors import InputError
from ..logs.choosing import NoScoreError
from ..logs.excerpts import blocks_of, excerpt
from ..logs.history import ScoreQuery, moment_in
from ..logs.reading import printed_score
from ..tables.formats import LOG_SUFFIXES, read_table, read_text
from ..tables.table import Table, of_rows
from .columns import Columns

_ENDED_EARLY = re.compile(
    r"Traceback \(most recent|CANCELLED|\bKilled\b|\bTerminated\b|Segmentation fault|oom.kill"
)
_FLAGS = {
    "task.pick=": "--",
    "task.in_line=": "--in-line ",
    "task.metric=": "--metric ",
    "task.metric": "--metric",
    "task.direction=max or min": "--higher-is-better or --lower-is-better",
    ", or name a file that it writes with task.score_file": "",
}


def is_text_log(path: Path, columns: Columns) -> bool:
    """A file of such a name may also be a table, as Keras's training.log is."""
    if path.suffix.lower() not in LOG_SUFFIXES:
        return False
    with suppress(InputError):
        table = read_table(path)
        named = table.find([columns.metric or ""]) if table.header[1:] else None
        scored = range(len(table.header)) if named is None else [named]
        is_plain = not any(re.search(r"[:=]", title) for title in table.header)
        return not (is_plain and all(map(table.is_numeric, scored[-1:])))
    return True


def read_log(path: Path, columns: Columns) -> Table:
    """A log that has no score, or that was ended by a fault after its last, is a missing run."""
    query = ScoreQuery(columns.metric, None, columns.row, columns.in_line)
    if columns.lower_is_better is not None:
        query = replace(query, direction="min" if columns.lower_is_better else "max")
    text = excerpt(blocks_of(io.StringIO(read_text(path))), query)
    try:
        score = printed_score(text, query)
    except InputError as error:
        message = str(error)
        for setting, flag in _FLAGS.items():
            message = message.replace(setting, flag)
        if not isinstance(error, NoScoreError):
            raise InputError(f"{path}: {message}") from None
        return replace(of_rows(str(path), ["status"], {"its end": ["missing"]}), notes=[message])
    before, last, after = text.rpartition(score.last_line or "\0")
    row = {score.metric: repr(score.metrics[score.metric])}
    row["status"] = "crashed" if _ENDED_EARLY.search(after) else "finished"
    lines = [*before[-100_000:].splitlines(), last]
    if moment := next(filter(None, map(moment_in, reversed(lines))), None):
        row[moment[0]] = f"{moment[1]:.0f}"
    return of_rows(str(path), list(row), {"its score": list(row.values())})

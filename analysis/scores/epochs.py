"""One score for each run, from a log with a row for each epoch."""

from dataclasses import replace

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ..errors import InputError
from ..statistics.direction import usual_direction
from ..tables.formats import LOG_SUFFIXES
from ..tables.table import FILE, Table, word
from .columns import Columns, Roles


def one_row_a_run(table: Table, roles: Roles, columns: Columns) -> tuple[Table, Roles]:
    moments = [n for n in roles.moments if table.is_numeric(n)]
    if not moments:
        return table, roles
    ids = [n for n in (roles.seed, roles.counter, roles.name) if n is not None]
    file = [table.header.index(FILE)] if FILE in table.header else []
    keys = [n for n in (roles.arm, *ids, *file, *roles.by) if n is not None]
    cells = table.cells.reset_index(drop=True)
    run = cells.groupby(keys, sort=False).ngroup() if keys else pd.Series(0, cells.index)
    is_log = (cells[moments].groupby(run).nunique() > 1).any(axis=1)
    if not is_log.any():  # a text log has been cut to one row already
        printed = any(cells[n].str.endswith(LOG_SUFFIXES).any() for n in file)
        return table, replace(roles, from_logs=printed)
    title = table.header[moments[0]]
    if not (columns.row or file):
        raise InputError(
            f"{table.source} seems to have a row for each {title}, and those are not separate "
            "runs. Pass --last or --best to take one row of each run. If each row is a run, add a "
            "seed or run column."
        )
    lower = columns.lower_is_better
    if lower is None:
        lower = usual_direction(columns.metric or table.header[roles.scored[0]]) == "min"
    times = np.nan_to_num(table.numbers(moments)[0], nan=-np.inf)
    values = table.numbers(roles.scored)[0] * (-1 if lower else 1)
    present, kept, notes = (cells != "").to_numpy(bool), [], []
    filled = present[:, roles.scored].T
    for number, rows in run.groupby(run).indices.items():
        scored = rows[filled[:, rows].any(0)]
        if not is_log[number] or not len(scored):
            kept += list(rows[-1:] if is_log[number] else rows)
            continue
        order = np.lexsort(times[::-1, scored])
        repeats = np.unique(times[:, scored], axis=1).shape[1] < len(scored)
        if (np.diff(order) < 0).any() and (repeats or not ids):
            position = scored[order[np.argmax(np.diff(order) < 0)]]
            raise InputError(
                f"{table.source}: {title} goes back at {table.place(position)}, as if there were "
                "several runs. Give each its own file, or add a seed or run column."
            )
        scored = scored[order]
        if columns.row != "best" and _ends_blank(present, times, rows, scored):
            kept.append(rows[-1])
            notes.append(
                f"The score is blank at the end of a run ({table.place(rows[-1])}), as pandas "
                "writes NaN. That is a missing run."
            )
            continue
        kept.append(scored[-1])
        for column, own, has in zip(roles.scored, values, filled, strict=True):
            if len(found := scored[has[scored]]):
                best = np.argmax(np.where(np.isfinite(own[found]), own[found], -np.inf))
                chosen = found[best] if columns.row == "best" else found[-1]
                if chosen != scored[-1]:
                    cells.loc[scored[-1], column] = cells.loc[chosen, column]
    note = f"Each run's score is from its last {title} that has one; --best takes its best."
    if columns.row == "best":
        note = (
            f"Each run's score is its {'lowest' if lower else 'highest'} of any {title}, which "
            "flatters the arm whose scores vary more."
        )
    # In a log, a learning rate is a schedule's value and not a setting.
    given = [n for n in roles.settings if word(table.header[n]).startswith("params.") or not file]
    cells = cells.set_axis(table.cells.index).iloc[sorted(kept)]
    table = replace(table, cells=cells, notes=[*table.notes, note, *notes])
    return table, replace(roles, settings=given, from_logs=True)


def _ends_blank(
    present: NDArray[np.bool_],
    times: NDArray[np.float64],
    rows: NDArray[np.intp],
    scored: NDArray[np.intp],
) -> bool:
    """Rows were scored at a steady pace, and then a later one of the same kind was due and is not.

    A closing row of test scores or totals is of another kind: it fills other columns.
    """
    places, last = np.searchsorted(rows, scored), rows[-1]
    paces = set(np.diff(places)) or {places[0] + 1}
    overdue = len(paces) == 1 and len(rows) - 1 - places[-1] >= min(paces)
    same_kind = not (present[last] & ~present[rows[: places[-1] + 1]].any(0)).any()
    return bool(overdue and same_kind and times[0, last] > times[0, scored[-1]])

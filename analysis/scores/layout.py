"""From a table of runs to each arm's scores."""

import functools
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pandas as pd

from ..errors import InputError, listed
from ..report.tables import ABOUT, unescaped
from ..statistics.interval import MIN_SEEDS
from ..tables.numbers import looks_numeric
from ..tables.table import Table, bare
from .columns import Columns, Roles, roles_in
from .epochs import one_row_a_run

MAX_SCORES = 400_000
_NO_RESULT = (
    "aborted", "canceled", "cancelled", "crashed", "error", "fail", "failed", "interrupted",
    "killed", "missing", "pending", "preempted", "preempting", "pruned", "queued", "running",
    "scheduled", "timeout",
)  # fmt: skip


class Score(NamedTuple):  # there may be 400,000, and a frozen dataclass is slow to make
    place: str
    arm: str
    seed: str | None
    """Empty for a run that died before it gave one."""
    counter: str | None
    """A run's number, which pairs it only if the user says so."""
    value: float | None
    """None is a missing run, and NaN one that diverged."""
    settings: tuple[str, ...] = ()
    ended_at: str = ""
    """Such as "epoch 10"."""


@dataclass
class Group:
    """Scores that may be compared with one another, and never with another group's."""

    settings: dict[str, str]
    metric: str
    scores: list[Score] = field(default_factory=list)
    lower_is_better: bool | None = None
    max_seeds: int | None = None
    ours: bool = False
    """It is from a trial, which leaves a variant out only where that does not apply."""
    other_settings: tuple[str, ...] = ()
    """The names of each score's `settings`."""
    from_logs: bool = False


@dataclass(frozen=True)
class Reading:
    groups: list[Group]
    sentences: list[str]
    percent: bool
    arms_from_names: bool


def read_scores(table: Table, columns: Columns) -> Reading:
    unfinished = [
        f"{n} {state}" for state, n in _states(table).value_counts().items() if state in _NO_RESULT
    ]
    notes = (
        [f"Runs that did not finish are missing runs: {', '.join(unfinished)}."]
        if unfinished
        else []
    )
    try:
        table, roles = roles_in(table, columns)
    except InputError as error:
        raise InputError(" ".join([str(error), *notes])) from None
    table, roles = one_row_a_run(table, roles, columns)
    if len(table.cells) * len(roles.scored) > MAX_SCORES:
        raise InputError(
            f"{table.source} has over {MAX_SCORES:,} scores, which is the limit for runs. If they "
            "are test items, pass --items."
        )
    table = _with_an_arm(table, roles, notes)
    states = _states(table)
    ended = ~states.isin(_NO_RESULT).to_numpy()
    values = np.full((len(roles.scored), len(states)), np.nan)
    values[:, ended], percent = table.where(ended).numbers(roles.scored)
    metric = columns.metric or "score" if roles.arm is None else table.header[roles.scored[0]]

    groups: dict[tuple[str, ...], Group] = {}
    rows = zip(
        table.cells.to_numpy().tolist(),
        states.tolist(),
        values.T.tolist(),
        table.places(),
        strict=True,
    )
    for row, state, numbers, place in rows:
        key = tuple(unescaped(row[n]) for n in roles.by) if roles.by else ()
        if key not in groups:
            groups[key] = _group(table, roles, row, metric)
        seed = None if roles.seed is None else _label(row[roles.seed])
        if seed == "" and state not in _NO_RESULT:
            raise InputError(f"{table.source}, {place}, has no seed. Fill it in.")
        counter = None if roles.counter is None else _label(row[roles.counter])
        settings = tuple(_label(row[n]) for n in roles.settings) if roles.settings else ()
        moment = ""
        if roles.moments and row[when := roles.moments[0]]:
            moment = f"{table.header[when]} {_label(row[when])}"
        for n, number in zip(roles.scored, numbers, strict=True):
            arm = unescaped(table.header[n] if roles.arm is None else row[roles.arm])
            value = number if row[n] and state not in _NO_RESULT else None
            value = math.nan if state == "diverged" else value
            groups[key].scores.append(Score(place, arm, seed, counter, value, settings, moment))
    if roles.arm is None:
        for group in groups.values():
            group.scores = list(_without_ragged_ends(group.scores))
    sentences = [_describe(table, roles), *table.notes, *notes]
    if percent:
        sentences.append("Percentages are read as fractions, so 1% is 0.01.")
    return Reading(list(groups.values()), sentences, percent, roles.arm_from_names)


def _states(table: Table) -> pd.Series:
    column = table.find(["status", "state"])
    return table.cells[0].str[:0] if column is None else table.cells[column].str.lower()


def _with_an_arm(table: Table, roles: Roles, notes: list[str]) -> Table:
    """Only a run that did not finish, or whose name does not fit, may lack one."""
    if roles.arm is None or not (lacks := (table.cells[roles.arm] == "").to_numpy(bool)).any():
        return table
    title = table.header[roles.arm]
    if not roles.arm_from_names:
        for position in np.flatnonzero(lacks & ~_states(table).isin(_NO_RESULT).to_numpy())[:1]:
            raise InputError(
                f"{table.source}, {table.place(position)}, has no {title}. Fill it in."
            )
    notes.append(f"These name no arm, and are left out: {listed(table.where(lacks).places(), 8)}.")
    return table.where(~lacks)


def _group(table: Table, roles: Roles, row: list[str], metric: str) -> Group:
    settings = {table.header[n]: unescaped(row[n]) for n in roles.by}
    named = (value for name, value in settings.items() if bare(name) == "metric")
    others = tuple(table.header[n] for n in roles.settings)
    group = Group(settings, next(named, metric), ours=roles.ours, other_settings=others)
    group.from_logs = roles.from_logs
    if roles.ours:  # what our own scores.csv says of its score
        name, direction, max_seeds = (row[table.header.index(title)] for title in ABOUT)
        if group.metric in ("score", unescaped(name)):
            group.metric, group.lower_is_better = unescaped(name), direction == "min"
        group.max_seeds = int(max_seeds) if max_seeds.isdecimal() else None
    return group


def _describe(table: Table, roles: Roles) -> str:
    if roles.arm is None:
        layout = f"a column for each arm ({table.names(roles.scored)})"
        used = (roles.seed, *roles.scored, *roles.by)
        if unused := table.names(
            n for n, name in enumerate(table.header) if name and n not in used
        ):
            layout += f", passing over {unused}"
    else:
        layout = f"arms from {table.names([roles.arm])} and scores from {table.names(roles.scored)}"
    apart = f", kept apart by {table.names(roles.by)}" if roles.by else ""
    return f"Read {table.source}: {layout}{apart}."


@functools.lru_cache(1 << 14)
def _label(cell: str) -> str:
    """7, 07 and 7.0 are one seed."""
    whole, _, fraction = cell.removeprefix("'").replace(",", ".").partition(".")
    plain = whole.isdecimal() and fraction in ("", "0", "00") and looks_numeric(cell)
    return str(int(whole)) if plain else cell.casefold()


def _without_ragged_ends(scores: list[Score]) -> Iterator[Score]:
    """A short column has fewer runs. With seeds, only a very short one is taken to be so."""
    present = [(n, score.arm) for n, score in enumerate(scores) if score.value is not None]
    last, counts = {arm: n for n, arm in present}, Counter(arm for _, arm in present)
    for n, score in enumerate(scores):
        planned = score.seed is not None and not 0 < counts[score.arm] < MIN_SEEDS
        if planned or n <= last.get(score.arm, -1):
            yield score

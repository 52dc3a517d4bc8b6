"""Working out which cells of a table are which arm's scores."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from ..errors import InputError
from ..report.tables import ABOUT, LEADING, unescaped
from .numbers import looks_numeric, read_numbers
from .table import Row, Table, word

_ARMS = (
    "arm", "variant", "method", "condition", "treatment", "group", "algorithm", "algo", "agent",
    "system", "model", "config",
)  # fmt: skip
_SEEDS = ("seed", "seeds", "random_seed", "rng_seed", "seed_id", "random_state")
_ROW_NUMBERS = {"", "unnamed:_0", "index", "batch"}
_MOMENTS = {"epoch", "iteration", "step"}
_COUNTERS = _ROW_NUMBERS | _MOMENTS | {
    "#", "fold", "id", "n", "no", "no.", "rep", "repeat", "replicate", "row", "run", "run_id",
    "subject", "trial",
}  # fmt: skip
_GROUPS = ("task", "dataset", "benchmark", "env", "environment", "split", "metric")
_NO_RESULT = {"crashed", "failed", "killed", "missing", "running", "scheduled"}


@dataclass(frozen=True)
class Columns:
    """What the user said about the table."""

    arm: str | None = None
    seed: str | None = None
    metric: str | None = None
    by: Sequence[str] = ()
    arms: Sequence[str] = ()
    """The arms that were asked for by name."""


@dataclass(frozen=True)
class Score:
    place: str
    arm: str
    seed: str | None
    counter: str | None
    """A run's number, which pairs it only if the user says so."""
    value: float | None
    """None is a missing run, and NaN one that diverged."""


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


@dataclass(frozen=True)
class Reading:
    groups: list[Group]
    sentences: list[str]
    percent: bool


@dataclass(frozen=True)
class _Roles:
    """Columns by their number. With no `arm`, each of `scored` is an arm."""

    arm: int | None
    seed: int | None
    counter: int | None
    by: list[int]
    scored: list[int]
    ours: bool


def read_scores(table: Table, columns: Columns) -> Reading:
    roles, status = _roles(table, columns), table.find(["status"])
    cells = [(row, n) for row in table.rows for n in roles.scored if row.cells[n]]
    places = [(f"{table.source}, {row.place},", row.cells[n]) for row, n in cells]
    numbers, percent = read_numbers(places, table.delimiter)
    values = {(row.place, n): number for (row, n), number in zip(cells, numbers, strict=True)}
    metric = columns.metric or "score" if roles.arm is None else table.header[roles.scored[0]]

    groups: dict[tuple[str, ...], Group] = {}
    for row in table.rows:
        key = tuple(unescaped(row.cells[n]) for n in roles.by)
        if key not in groups:
            settings = {table.header[n]: value for n, value in zip(roles.by, key, strict=True)}
            named = (value for name, value in settings.items() if word(name) == "metric")
            groups[key] = Group(settings, next(named, metric), ours=roles.ours)
            if roles.ours:
                _read_about(table, row, groups[key])
        state = word(row.cells[status]) if status is not None else ""
        for n in roles.scored:
            value = math.nan if state == "diverged" else values.get((row.place, n))
            score = Score(
                row.place,
                unescaped(
                    table.header[n] if roles.arm is None else _required(table, row, roles.arm)
                ),
                None if roles.seed is None else _label(_required(table, row, roles.seed)),
                None if roles.counter is None else _label(row.cells[roles.counter]),
                None if state in _NO_RESULT else value,
            )
            groups[key].scores.append(score)
    if roles.arm is None and roles.seed is None:
        for group in groups.values():
            group.scores = _without_ragged_ends(group.scores)
    sentences = [_describe(table, roles), *table.notes]
    if percent:
        sentences.append("Percentages are read as fractions, so 1% is 0.01.")
    return Reading(list(groups.values()), sentences, percent)


def _roles(table: Table, columns: Columns) -> _Roles:
    names = [word(name) for name in table.header]
    seed = table.require(columns.seed, "--seed-column") if columns.seed else table.find(_SEEDS)
    asked = {word(name) for name in (*columns.arms, columns.metric) if name}
    counters = [n for n, name in enumerate(names) if name in _COUNTERS - asked and n != seed]
    by = [table.require(name, "--by") for name in columns.by]
    ours = tuple(table.header[: len(LEADING)]) == LEADING and set(ABOUT) <= set(table.header)
    if ours:
        by += range(len(LEADING), table.header.index(ABOUT[0]))
    arm = _arm_column(table, columns, {seed, *counters, *by})
    free = [n for n in range(len(names)) if n not in (arm, seed, *counters, *by)]
    by += [
        n for n in free if names[n] in _GROUPS[: 1 if ours else None] and not table.is_numeric(n)
    ]
    free = [n for n in free if n not in by]
    if arm is not None:
        scored = [_score_column(table, columns, [n for n in free if table.is_numeric(n)])]
    else:  # an arm that mostly failed must not be passed over
        scored = [n for n in free if any(map(looks_numeric, table.column(n)))]
        if len(scored) < 2:
            raise InputError(
                f"{table.source} has neither a column that names the arm nor two columns of "
                f"scores. It has {', '.join(table.header)}; name the arm's with --arm-column."
            )
    runs = next((n for n in counters if names[n] not in _ROW_NUMBERS | _MOMENTS), None)
    for n in counters if seed is None else ():
        if names[n] in _MOMENTS and len(set(table.column(n))) > 1:
            keys = [
                tuple(row.cells[k] for k in (arm, runs, *by) if k is not None) for row in table.rows
            ]
            if runs is None or len(set(keys)) < len(keys):
                raise InputError(
                    f"{table.source} seems to have a row for each {table.header[n]}, and those are "
                    "not separate runs. Keep each run's last row, and add a seed or run column."
                )
    return _Roles(arm, seed, runs, by, scored, ours)


def _describe(table: Table, roles: _Roles) -> str:
    def names(numbers: Iterable[int]) -> str:
        return ", ".join(table.header[n] for n in numbers)

    if roles.arm is None:
        layout = f"a column for each arm ({names(roles.scored)})"
        used = (roles.seed, *roles.scored, *roles.by)
        if unused := names(n for n, name in enumerate(table.header) if name and n not in used):
            layout += f", passing over {unused}"
    else:
        layout = f"arms from {names([roles.arm])} and scores from {names(roles.scored)}"
    apart = f", kept apart by {names(roles.by)}" if roles.by else ""
    return f"Read {table.source}: {layout}{apart}."


def _arm_column(table: Table, columns: Columns, taken: set[int | None]) -> int | None:
    if columns.arm:
        return table.require(columns.arm, "--arm-column")
    free = [n for n in range(len(table.header)) if n not in taken and table.column(n)]
    texts = [n for n in free if not table.is_numeric(n) and len(set(table.column(n))) > 1]
    for name in _ARMS:
        # In a wide table, variant or treatment may be the name of an arm.
        if named := [n for n in texts if word(table.header[n]) == name]:
            return named[0]
    if (numbered := table.find(["arm"])) is not None:
        return numbered
    repeated = [
        n
        for n in texts
        if word(table.header[n]) not in (*_GROUPS, "status")
        and 2 * len(set(table.column(n))) <= len(table.rows) == len(table.column(n))
    ]
    if len(repeated) > 1:
        names = " and ".join(table.header[n] for n in repeated)
        raise InputError(f"In {table.source}, {names} could each name the arm. Pass --arm-column.")
    lone = [n for n in free if word(table.header[n]) in _ARMS[:2] and not table.is_numeric(n)]
    return next(iter(repeated + lone), None)


def _score_column(table: Table, columns: Columns, numeric: Sequence[int]) -> int:
    if columns.metric:
        return table.require(columns.metric, "--metric")
    if (named := table.find(["score"])) is not None:
        return named
    if len(numeric) != 1:
        names = ", ".join(table.header[n] for n in numeric) or "none holds numbers"
        raise InputError(
            f"{table.source} has {len(numeric)} columns that could be the score ({names}). Name "
            "one with --metric."
        )
    return numeric[0]


def _read_about(table: Table, row: Row, group: Group) -> None:
    """What our own scores.csv says of its score."""
    metric, direction, max_seeds = (row.cells[table.header.index(name)] for name in ABOUT)
    if group.metric in ("score", unescaped(metric)):
        group.metric, group.lower_is_better = unescaped(metric), direction == "min"
    group.max_seeds = int(max_seeds) if max_seeds.isdecimal() else None


def _required(table: Table, row: Row, column: int) -> str:
    if not row.cells[column]:
        raise InputError(f"{table.source}, {row.place}, has no {table.header[column]}. Fill it in.")
    return row.cells[column]


def _label(cell: str) -> str:
    """7, 07 and 7.0 are one seed."""
    whole, _, fraction = cell.removeprefix("'").replace(",", ".").partition(".")
    plain = looks_numeric(cell) and whole.isdecimal() and fraction in ("", "0", "00")
    return str(int(whole)) if plain else cell.casefold()


def _without_ragged_ends(scores: list[Score]) -> list[Score]:
    """A short column has fewer runs. Only a hole above a score is a missing run."""
    last = {score.arm: n for n, score in enumerate(scores) if score.value is not None}
    return [score for n, score in enumerate(scores) if n <= last.get(score.arm, -1)]

"""Working out which cells of a table are which arm's scores."""

import math
from collections.abc import Sequence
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
_COUNTERS = {
    "", "#", "batch", "epoch", "fold", "id", "index", "iteration", "n", "no", "no.", "rep", "repeat",
    "replicate", "row", "run", "run_id", "step", "subject", "trial", "unnamed:_0",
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


@dataclass(frozen=True)
class Reading:
    groups: list[Group]
    sentences: list[str]
    percent: bool


def read_scores(table: Table, columns: Columns) -> Reading:
    seed = table.require(columns.seed, "--seed-column") if columns.seed else table.find(_SEEDS)
    counters = [n for n, name in enumerate(table.header) if word(name) in _COUNTERS and n != seed]
    asked = {word(name) for name in (*columns.arms, columns.metric) if name}
    counters = [n for n in counters if word(table.header[n]) not in asked]
    by = [table.require(name, "--by") for name in columns.by]
    ours = tuple(table.header[: len(LEADING)]) == LEADING and set(ABOUT) <= set(table.header)
    if ours:
        by += range(len(LEADING), table.header.index(ABOUT[0]))
    arm = _arm_column(table, columns, {seed, *counters, *by})
    by += [
        n
        for name in _GROUPS
        if (n := table.find([name])) not in (None, arm, seed)
        and n is not None
        and not table.is_numeric(n)
    ]
    by = [n for n in dict.fromkeys(by) if not (ours and table.header[n] == "metric")]
    numeric = [
        n
        for n in range(len(table.header))
        if n not in (arm, seed, *counters, *by) and table.is_numeric(n)
    ]
    if arm is None:
        if len(numeric) < 2:
            raise InputError(
                f"{table.source} has neither a column that names the arm nor two columns of scores. "
                f"Its columns are {', '.join(table.header)}; name the arm's with --arm-column."
            )
        scored, metric = numeric, columns.metric or "score"
        layout = f"a column for each arm ({', '.join(table.header[n] for n in scored)})"
    else:
        scored = [_score_column(table, columns, numeric)]
        metric = table.header[scored[0]]
        layout = f"arms from {table.header[arm]} and scores from {metric}"
    if by:
        layout += f", kept apart by {', '.join(table.header[n] for n in by)}"

    status = table.find(["status"])
    cells = [(row, n) for row in table.rows for n in scored if row.cells[n]]
    places = [(f"{table.source}, {row.place},", row.cells[n]) for row, n in cells]
    numbers, percent = read_numbers(places, table.delimiter)
    values = {(id(row), n): number for (row, n), number in zip(cells, numbers, strict=True)}
    counter = next(
        (n for n in counters if word(table.header[n]) not in ("", "unnamed:_0", "index", "batch")),
        None,
    )

    groups: dict[tuple[str, ...], Group] = {}
    for row in table.rows:
        key = tuple(unescaped(row.cells[n]) for n in by)
        if key not in groups:
            settings = {table.header[n]: value for n, value in zip(by, key, strict=True)}
            groups[key] = Group(
                settings, next((v for k, v in settings.items() if word(k) == "metric"), metric)
            )
            if ours:
                _read_about(table, row, groups[key])
        state = word(row.cells[status]) if status is not None else ""
        for n in scored:
            value = math.nan if state == "diverged" else values.get((id(row), n))
            name = table.header[n] if arm is None else _required(table, row, arm)
            score = Score(
                row.place,
                unescaped(name),
                None if seed is None else _label(_required(table, row, seed)),
                None if counter is None else _label(row.cells[counter]),
                None if state in _NO_RESULT else value,
            )
            groups[key].scores.append(score)
    if arm is None and seed is None:
        for group in groups.values():
            group.scores = _without_ragged_ends(group.scores)
    sentences = [f"Read {table.source}: {layout}.", *table.notes]
    if percent:
        sentences.append("Percentages are read as fractions, so 1% is 0.01.")
    return Reading(list(groups.values()), sentences, percent)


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

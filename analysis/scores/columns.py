"""Which columns of a table hold the arm, the seed and the score, going by names and cells."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import permutations
from typing import Literal

import numpy as np
import pandas as pd

from ..errors import InputError
from ..report.tables import ABOUT, LEADING
from ..statistics.direction import usual_direction
from ..tables.numbers import looks_numeric
from ..tables.table import FILE, Table, bare, word

ARMS = (
    "arm", "variant", "method", "condition", "treatment", "group", "algorithm", "algo", "agent",
    "system", "model", "config",
)  # fmt: skip
GROUPS = ("task", "dataset", "benchmark", "env", "environment", "split", "metric")
ROW_NUMBERS = {"", "unnamed:_0", "index", "batch"}
_TIME = r"(run|wall|clock|cpu|gpu)?time(stamp)?|duration|elapsed|seconds?|secs?|minutes|hours|date"
_ABOUT_THE_RUN = (
    rf"(.*[_./(])?({_TIME})([_./)].*)?|(created|updated)(_at)?|notes?|tags|user|sweep|source.*|"
    r"host(name)?|comments?|description|state|status|.*(_id|uri|url|dir)|log_model.*"
)
_SETTING = (
    r"(.*[_./])?(lr|learning_rate|batch(_size)?|bs|weight_decay|wd|momentum|dropout(_rate)?|"
    r"(num|n|max)_[a-z]+|epochs|steps|warmup.*|hidden(_size|_dim)?|layers|imgsz)(/.*|_adamw?|_sgd)?"
)
_OUTCOME = r"(best|final|peak|total|train|val|valid|test|eval)[_./].*|.*(mem(ory)?|norm|seed).*"
_DERIVED = r"((abs|rel|pct)_)?(diff(erence)?|delta|gap|change|ratio|improvement|δ|mean|avg)[^a-z]*"
_SPLITS = {"train", "training", "val", "valid", "validation", "dev", "test", "eval"}
SEEDS = ("seed", "seeds", "random_seed", "rng_seed", "seed_id", "random_state", "seed_everything")
MOMENTS = ("epoch", "step", "global_step", "iteration", "iter")
RUNS = (
    "#", "fold", "id", "n", "no", "no.", "rep", "repeat", "replicate", "row", "run", "run_id",
    "subject", "trial",
)  # fmt: skip
_NAMES = ("name", "run_name", "runname", "display_name", "run", "run_id", "experiment", "id")
_SEED_IN_NAME = r"(?i)^(.*?)[\s_/=,.-]*(?:seed|(?<![a-z\d])s)[\s_=:-]?(\d+)(?![a-z\d])(.*)$"
_NUMBER_IN_NAME = r"(?i)^(.*?)[\s_/-]+(?:(?:run|rep|trial)[\s_=-]?)?(\d+)()$"


@dataclass(frozen=True)
class Columns:
    """What the user said about the table."""

    arm: str | None = None
    seed: str | None = None
    metric: str | None = None
    by: Sequence[str] = ()
    arms: Sequence[str] = ()
    """The arms that were asked for by name."""
    row: Literal["last", "best"] | None = None
    """Which counts, where a run has a row for each epoch."""
    lower_is_better: bool | None = None
    in_line: Literal["first", "last"] | None = None
    """Which counts, where a line of a text log has several values."""


def is_about_the_run(name: str) -> bool:
    """Such as its time, its owner or its notes."""
    return name == FILE or bool(re.fullmatch(_ABOUT_THE_RUN, bare(name)))


def is_named_setting(name: str) -> bool:
    prefixed = re.match(r"(params|config)[./]", word(name))
    return bool(prefixed or re.fullmatch(_SETTING, bare(name)))


def is_setting(table: Table, column: int) -> bool:
    """Something that was chosen for a run, and not measured on it."""
    name, filled = table.header[column], table.filled(column)
    if is_about_the_run(name) or "seed" in word(name) or word(name).startswith("metrics"):
        return False
    if not table.is_numeric(column):
        return not filled.is_unique  # else it names the run
    measured = usual_direction(name) or re.fullmatch(_OUTCOME, bare(name))
    return is_named_setting(name) or (not measured and 2 * filled.nunique() <= len(filled))


def score_column(table: Table, metric: str | None, numeric: Sequence[int]) -> int:
    if metric:
        return table.require(metric, "--metric")
    if (named := table.find(["score", "metrics/mAP50-95(B)"])) is not None:
        return named
    scores = [n for n in numeric if not _is_no_score(table.header[n])] or list(numeric)
    if len(scores) != 1:
        raise InputError(
            f"{table.source} has {len(scores)} columns that could be the score "
            f"({table.names(scores) or 'none holds numbers'}). Name one with "
            f"{table.flag('--metric')}."
            + ("" if scores else " If the rows are test items, pass --items.")
        )
    return scores[0]


def arms_in_columns(table: Table, columns: Columns, numeric: Sequence[int]) -> list[int]:
    """Those of the `numeric` columns that are each an arm. Fewer than two means that none is."""
    asked = [n for n in numeric if word(table.header[n]) in map(word, columns.arms)]
    if columns.metric and table.find([columns.metric]) not in (None, *asked):
        return []
    found = [n for n in numeric if n in asked or not _is_no_score(table.header[n])]
    if columns.metric:  # baseline_acc and fused_acc, beside their losses
        named = [n for n in found if word(columns.metric) in word(table.header[n])]
        found = named if len(named) > 1 else found
    found = [n for n in found if n in asked or not _is_derived(table, n, found)]
    measures = {_measure(table.header[n]) for n in found} - {None}
    exported = any(word(table.header[n]).startswith(("metrics.", "metrics/")) for n in found)
    return asked if len(measures) > 1 or exported else found


def _is_no_score(name: str) -> bool:
    bound = name.endswith(("__MIN", "__MAX"))  # of a line in a chart of W&B
    return bound or is_about_the_run(name) or is_named_setting(name)


def _measure(name: str) -> tuple[str, frozenset[str]] | None:
    """What a column's name says that it measures, and on which data."""
    words = re.findall(r"[^\W_]+", bare(name))
    metrics = [part for part in words if usual_direction(part)]
    return (metrics[-1], frozenset(words) & _SPLITS) if metrics else None


def _is_derived(table: Table, column: int, others: Sequence[int]) -> bool:
    """A difference or a ratio of two columns before it."""
    if re.fullmatch(_DERIVED, bare(table.header[column])):
        return True
    if len(before := [n for n in others if n < column][:6]) < 2:
        return False
    head = table.cells[[column, *before]].head(50)
    head = head.apply(lambda cells: cells.str.rstrip("% ").str.replace(",", "."))
    own, *earlier = head.apply(pd.to_numeric, errors="coerce").astype(float).dropna().to_numpy().T
    with np.errstate(all="ignore"):
        return len(set(own)) > 2 and any(
            np.abs(scale * derived - own).max() < 0.1 * own.std()
            and not any(np.abs(derived - arm).max() < arm.std() for arm in (a, b))
            for a, b in permutations(earlier, 2)
            for derived in (a - b, abs(a - b), a / b, a / b - 1, 1 - a / b)
            for scale in (1, 100)
        )


@dataclass(frozen=True)
class Roles:
    """Columns by their number. With no `arm`, each of `scored` is an arm."""

    arm: int | None
    seed: int | None
    counter: int | None
    name: int | None
    moments: list[int]
    by: list[int]
    scored: list[int]
    settings: list[int]
    ours: bool
    arm_from_names: bool
    """The arm's column was made from the runs' names."""
    from_logs: bool = False
    """Each row was chosen among those of a run."""


def roles_in(table: Table, columns: Columns) -> tuple[Table, Roles]:
    """The table may gain columns, from its runs' names."""
    seed = table.require(columns.seed, "--seed-column") if columns.seed else _seed_column(table)
    width, name = len(table.header), _name_column(table)
    table, has_seeds = (table, False) if name is None else _with_parts_of_names(table, name)
    from_names = width if len(table.header) > width else None
    if seed is None and has_seeds:
        seed = width + 1
    names = [bare(title).lstrip("_") for title in table.header]
    asked = {bare(title) for title in (*columns.arms, columns.metric, columns.arm) if title}
    numbering = {*ROW_NUMBERS, *MOMENTS, *RUNS} - asked
    counters = [n for n, title in enumerate(names) if title in numbering or n == width + 1]
    counters = [n for n in counters if n != seed]
    by = [table.require(title, "--by") for title in columns.by]
    ours = tuple(table.header[: len(LEADING)]) == LEADING and set(ABOUT) <= set(table.header)
    if ours:
        by += range(len(LEADING), table.header.index(ABOUT[0]))
    free = [n for n in range(width) if n not in (seed, *counters, *by) and len(table.filled(n))]
    arm = _arm_column(table, columns, free, name, from_names)
    if from_names and arm == name:
        arm = from_names
    if seed == width + 1 and arm != from_names and len(table.filled(seed)) < len(table.cells):
        seed = None
    free = [n for n in free if n != arm]
    by += [n for n in free if names[n] in GROUPS[: 1 if ours else None] and not table.is_numeric(n)]
    free = [n for n in free if n not in by]
    if arm is not None:
        scored = [score_column(table, columns.metric, [n for n in free if table.is_numeric(n)])]
    else:  # an arm that mostly failed must not be passed over
        numeric = [n for n in free if any(map(looks_numeric, table.sample(n)))]
        if len(scored := arms_in_columns(table, columns, numeric)) < 2:
            raise _no_arm(table, free)
    others = [n for n in (*free, from_names) if n is not None and n not in (arm, name, *scored)]
    runs = [n for n in counters if names[n] not in (*ROW_NUMBERS, *MOMENTS)]
    return table, Roles(
        arm=arm,
        seed=seed,
        counter=min(runs, key=lambda n: n < width, default=None),
        name=name if name != arm else None,
        moments=[n for moment in MOMENTS for n in counters if names[n] == moment],
        by=by,
        scored=scored,
        settings=[] if ours else [n for n in others if is_setting(table, n)],
        ours=ours,
        arm_from_names=arm == width,
    )


def _seed_column(table: Table) -> int | None:
    nested = [title for title in table.header if word(title).endswith((".seed", "/seed"))]
    return table.find([*SEEDS, *nested[:1]] if len(nested) == 1 else SEEDS)


def _name_column(table: Table) -> int | None:
    named = (n for name in _NAMES for n, title in enumerate(table.header) if bare(title) == name)
    return next((n for n in named if len(table.filled(n)) and not table.is_numeric(n)), None)


def _with_parts_of_names(table: Table, column: int) -> tuple[Table, bool]:
    """A column for each part of names like baseline-seed3 or baseline_3, and if those are seeds."""
    title, names = table.header[column], table.cells[column].astype(object)
    for pattern, kind in (_SEED_IN_NAME, "seed"), (_NUMBER_IN_NAME, "number"):
        parts = names.str.extract(pattern).fillna("")
        arms, matched = (parts[0] + parts[2]).str.strip(" _/=,.-"), parts[1] != ""
        repeats = pattern is _SEED_IN_NAME or 2 <= arms[matched].nunique() <= matched.sum() / 2
        if 3 * matched.sum() >= 2 * len(names) and repeats:
            table = table.with_column(f"{title} without its {kind}", arms.to_numpy())
            return table.with_column(
                f"the {kind} in {title}", parts[1].to_numpy()
            ), pattern is _SEED_IN_NAME
    return table, False


def _arm_column(
    table: Table, columns: Columns, free: list[int], name: int | None, from_names: int | None
) -> int | None:
    if columns.arm:
        return table.require(columns.arm, "--arm-column")
    texts = [n for n in free if not table.is_numeric(n) and table.filled(n).nunique() > 1]
    # In a wide table, variant or treatment may be the name of an arm.
    named = [n for title in ARMS for n in texts if bare(table.header[n]) == title]
    if named and bare(table.header[named[0]]) in ARMS[:2]:
        return named[0]
    if (numbered := table.find(["arm"])) is not None and not named:
        return numbered
    if name is not None and from_names and (count := table.filled(from_names).nunique()) > 1:
        if not named:
            return from_names
        pairs = table.cells[[named[0], from_names]].drop_duplicates()
        if not count == table.filled(named[0]).nunique() == (pairs != "").all(axis=1).sum():
            if not (columns.by or table.find(GROUPS) is not None):
                raise _either(table, [named[0], name])
    repeated = named[:1] or [
        n
        for n in texts
        if bare(table.header[n]) not in GROUPS
        and not is_about_the_run(table.header[n])
        and 2 * table.filled(n).nunique() <= len(table.cells) == len(table.filled(n))
    ]
    if len(repeated) > 1:
        raise _either(table, repeated)
    lone = [n for n in free if bare(table.header[n]) in ARMS[:2] and not table.is_numeric(n)]
    return next(iter(repeated + lone), None)


def _either(table: Table, candidates: list[int]) -> InputError:
    names = " and ".join(table.header[n] for n in candidates)
    return InputError(f"In {table.source}, {names} could each name the arm. Pass --arm-column.")


def _no_arm(table: Table, free: list[int]) -> InputError:
    varying = [n for n in free if is_setting(table, n) and table.filled(n).nunique() > 1]
    found = (
        f"Its runs differ in {table.names(varying)}" if varying else f"It has {table.names(free)}"
    )
    return InputError(
        f"{table.source} has neither a column that names the arm nor two columns of the same "
        f"score. {found}. Name the arm's column with --arm-column, or two columns that are arms "
        "with --baseline and --variant, or give a file for each arm."
    )

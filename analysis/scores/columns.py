"""What a column is, going by its name and its cells."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import permutations
from typing import Literal

import numpy as np
import pandas as pd

from ..errors import InputError
from ..statistics.direction import usual_direction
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

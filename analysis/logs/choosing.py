"""Numbers that a run reported, and choosing among them the one that `task.metric` means."""

import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from decimal import Decimal

from ..errors import InputError, listed, suggest
from .history import UNITS, Moment, ScoreQuery, is_history, moment_in, position_of_score

NOT_FINITE = r"[-+]?\b(?:nan|inf(?:inity)?)\b"
NUMBER = re.compile(rf"[-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?|{NOT_FINITE}", re.I)
COUNTERS = {"seed", "epoch", "epochs", "step", "steps", "iter", "iteration"}
SPLITS = {"train", "val", "test", "eval", "dev"}
FILLERS = {"the", "is", "was", "of", "at", "set", "value"}
_SAME = {
    "training": "train",
    "valid": "val",
    "validation": "val",
    "testing": "test",
    "evaluation": "eval",
}
_SUMS_UP = {"final", "mean", "average", "avg", "overall"}
_MOST_LISTED = 25


@dataclass(frozen=True)
class NamedNumber:
    name: str
    value: Decimal
    record: int
    """The same for the numbers of one line, dict or row, and larger for later ones."""
    line: str
    is_key: bool = False
    """The name is a key or a column, and so is spelt exactly."""
    about: str | None = None
    """In a phrase such as "accuracy on the test set", the word that names the metric."""
    out_of: int | None = None


@dataclass(frozen=True)
class ReportedScore:
    metric: str
    metrics: dict[str, float]
    """The score is the one under `metric`."""
    line: str | None = None
    precision: float = 0.0
    label: str | None = None
    out_of: int | None = None
    curve: Sequence[float] = field(default_factory=list)
    last_line: str | None = None
    """The last that has a value under this name. The best value may be in an earlier one."""


def last_digit(value: Decimal) -> float:
    exponent = value.as_tuple().exponent
    return float(Decimal(1).scaleb(min(exponent, 300))) if isinstance(exponent, int) else 0.0


def words_of(name: str) -> list[str]:
    words = (_SAME.get(word, word) for word in re.findall(r"[^\W_]+(?:[@-]\d+)?", name.lower()))
    return [word.replace("-", "") for word in words if word not in FILLERS]


def choose(found: Sequence[NamedNumber], query: ScoreQuery, source: str) -> ReportedScore:
    """The value of the one name that fits. `source` completes "... in", for errors."""
    metric = query.metric
    series = _series(found, metric, source) if metric else _only_series(found, source)
    name = metric or series[-1].name
    series = _one_a_line(series, query, name)
    moments = moments_of(series, found)
    chosen = series[position_of_score([float(n.value) for n in series], moments, query, name)]
    beside = [number for number in found if number.record == chosen.record]
    if sum(number.record == chosen.record for number in series) > 1:
        beside = []  # a list, whose other entries belong to other epochs
    return ReportedScore(
        metric=name,
        metrics={n.name: float(n.value) for n in beside if n.is_key} | {name: float(chosen.value)},
        line=chosen.line,
        precision=0.0 if chosen.out_of else last_digit(chosen.value),
        label=chosen.name,
        out_of=chosen.out_of,
        curve=[float(n.value) for n in series if n.name == chosen.name and is_history(moments)],
        last_line=series[-1].line,
    )


def _one_a_line(series: Sequence[NamedNumber], query: ScoreQuery, name: str) -> list[NamedNumber]:
    kept: list[NamedNumber] = []
    for record, group in itertools.groupby(series, lambda number: number.record):
        own = list(group)
        values = list(dict.fromkeys(n.value for n in own if n.value.is_finite()))
        counts = query.pick == "best" or record == series[-1].record
        if own[-1].is_key:
            kept += own
        elif len(values) > 1 and counts and not query.in_line:
            raise InputError(
                f"{name} has several values in the line {own[0].line[:300]!r}: "
                f"{' and '.join(f'{value:.8g}' for value in values)}. Choose with "
                "task.in_line=first or task.in_line=last."
            )
        else:
            kept.append(own[0 if query.in_line == "first" else -1])
    return kept


def moments_of(series: Sequence[NamedNumber], found: Sequence[NamedNumber]) -> list[Moment]:
    """The epoch, or else the step, of each value: from a key beside it, or from its line."""
    records = {number.record for number in series}
    for unit in UNITS:
        keys = [n for n in found if n.record in records and n.name.lower().split(".")[-1] == unit]
        if len(keys) == len(series):
            return [(unit, float(key.value)) for key in keys]
    return [moment_in(number.line) for number in series]


class NoScoreError(InputError):
    """Nothing fits, as opposed to too much."""


def _series(found: Sequence[NamedNumber], metric: str, source: str) -> list[NamedNumber]:
    asked = set(words_of(metric))
    by_words: dict[frozenset[str], list[NamedNumber]] = {}
    known: dict[str, list[str]] = {}
    for number in found:
        words = known.get(number.name) or known.setdefault(number.name, words_of(number.name))
        subject = [word for word in words if word not in SPLITS and word != "score"][-1:]
        if number.name == metric or (asked and asked == set(words)):
            by_words.setdefault(frozenset(asked), []).append(number)
        elif asked < set(words) and not asked.isdisjoint([*subject, number.about]):
            by_words.setdefault(frozenset(words), []).append(number)
    if not by_words:
        names = {number.name for number in found}
        hint = suggest(metric, names) if names else ""
        raise NoScoreError(
            f"There is no number named {metric} in {source}. "
            f"{f'{hint} ' if hint.startswith('Did') else ''}{_listing(found)}"
        )
    if exact := by_words.get(frozenset(asked)):
        # A bare name is often the training figure, or one fold's, and the real score follows it.
        later = _SUMS_UP | (SPLITS - {"train"} if SPLITS.isdisjoint(asked) else set())
        rivals = [
            series
            for words, series in by_words.items()
            if words - asked <= later
            and series[-1].record > exact[-1].record
            and str(series[-1].value) != str(exact[-1].value)
        ]
        if exact[-1].is_key or not rivals:
            return _without_echo([n for n in exact if n.name == metric and n.is_key], exact)
    if len(by_words) > 1:
        raise InputError(
            f"task.metric={metric} fits several names in {source}. Give one of them. "
            + _listing([series[-1] for series in by_words.values()])
        )
    return next(iter(by_words.values()))


def _without_echo(keys: list[NamedNumber], everything: list[NamedNumber]) -> list[NamedNumber]:
    """A sentence may repeat the last dict's score with fewer digits, or as a percentage."""
    last = everything[-1]
    if keys and (last.is_key or not (last.value.is_finite() and keys[-1].value.is_finite())):
        return keys if last.is_key else everything
    for scale in (1, 100) if keys else ():
        if abs(scale * keys[-1].value - last.value) <= last_digit(last.value):
            return keys
    return everything


def _only_series(found: Sequence[NamedNumber], source: str) -> list[NamedNumber]:
    keys = [number for number in found if number.is_key]
    last = [number for number in keys if number.record == keys[-1].record] or found
    names = {number.name for number in last if number.name.lower() not in COUNTERS}
    if len(names) != 1:
        raise (InputError if names else NoScoreError)(
            f"There are {len(names)} possible scores in {source}. Name one with task.metric=NAME. "
            + _listing(last)
        )
    return [number for number in keys or found if number.name in names]


def _listing(found: Sequence[NamedNumber]) -> str:
    latest: dict[str, NamedNumber] = {}
    for number in reversed(found):
        latest.setdefault(number.name, number)
    shown = [f"{name!r} = {float(number.value):g}" for name, number in latest.items()]
    return f"Found: {listed(shown, _MOST_LISTED)}." if shown else ""

"""Numbers that a run reported, and choosing among them the one that `task.metric` means."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from decimal import Decimal

from runner.analysis.errors import InputError, listed, suggest
from runner.secrets import redact
from runner.store.results import Outcome, Status
from runner.tasks.command.details import observed, with_observed

NOT_FINITE = r"[-+]?\b(?:nan|inf(?:inity)?)\b"
NUMBER = re.compile(rf"[-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?|{NOT_FINITE}", re.I)
_MOST_POINTS = 200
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


def scored(outcome: Outcome, score: ReportedScore) -> Outcome:
    finite = {name: value for name, value in score.metrics.items() if math.isfinite(value)}
    line, label = (text and redact(text)[-500:] for text in (score.line, score.label))
    how = observed(outcome).diverged
    ended_well = score.metric in finite and not how
    curve = [value for value in score.curve if math.isfinite(value)]
    reading = {
        "status": Status.FINISHED if ended_well else Status.DIVERGED,
        "metric": score.metric,
        "score": finite[score.metric] if ended_well else None,
        "score_precision": score.precision,
        "score_line": line if not how else None,
        "metrics": {} if how else finite,
        "score_curve": curve[:: -(len(curve) // _MOST_POINTS + 1)][::-1] if len(curve) > 1 else [],
        "error": how,
        "refused": False,
        "unread": False,
    }
    seen = {"precision": score.precision, "label": label, "out_of": score.out_of}
    return with_observed(outcome.model_copy(update=reading), **seen)


def last_digit(value: Decimal) -> float:
    exponent = value.as_tuple().exponent
    return float(Decimal(1).scaleb(min(exponent, 300))) if isinstance(exponent, int) else 0.0


def words_of(name: str) -> list[str]:
    words = (_SAME.get(word, word) for word in re.findall(r"[^\W_]+(?:[@-]\d+)?", name.lower()))
    return [word.replace("-", "") for word in words if word not in FILLERS]


def choose(found: Sequence[NamedNumber], metric: str | None, source: str) -> ReportedScore:
    """The last value of the one name that fits. `source` completes "... in", for errors."""
    series = _series(found, metric, source) if metric else _only_series(found, source)
    last = series[-1]
    beside = [number for number in found if number.record == last.record]
    if len({n.value for n in series if n.record == last.record and n.value.is_finite()}) > 1:
        if not last.is_key:
            raise InputError(
                f"task.metric={metric} has several values in the line {last.line[:300]!r}. Say "
                "which with task.pattern, a regular expression."
            )
    name = metric or last.name
    return ReportedScore(
        metric=name,
        metrics={n.name: float(n.value) for n in beside if n.is_key} | {name: float(last.value)},
        line=last.line,
        precision=0.0 if last.out_of else last_digit(last.value),
        label=last.name,
        out_of=last.out_of,
        curve=[float(number.value) for number in series if number.name == last.name],
    )


def returned_score(returned: Mapping[str, float] | float, metric: str | None) -> ReportedScore:
    if not isinstance(returned, Mapping):
        return ReportedScore(metric or "score", {metric or "score": returned})
    names = [name for name in returned if name.lower() not in COUNTERS]
    if metric is None and len(names) != 1:
        raise InputError(
            f"The returned dict has {len(names)} possible scores ({', '.join(names)}). Name one "
            "with task.metric."
        )
    if metric is not None and metric not in returned:
        raise InputError(
            f"The returned dict has no number under task.metric={metric}. "
            + suggest(metric, returned)
        )
    return ReportedScore(metric or names[0], dict(returned))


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
            f"There are {len(names)} possible scores in {source}. Name one with task.metric. "
            + _listing(last)
        )
    return [number for number in keys or found if number.name in names]


def _listing(found: Sequence[NamedNumber]) -> str:
    latest: dict[str, NamedNumber] = {}
    for number in reversed(found):
        latest.setdefault(number.name, number)
    shown = [f"{name!r} = {float(number.value):g}" for name, number in latest.items()]
    return f"Found: {listed(shown, _MOST_LISTED)}." if shown else ""

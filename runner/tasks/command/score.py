"""Reading a run's score from what it printed or returned."""

import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from decimal import Decimal, InvalidOperation

from runner.analysis.errors import InputError, suggest
from runner.secrets import redact
from runner.store.results import Outcome, Status
from runner.tasks.command.details import CommandDetails, observed

_COUNTERS = ("seed", "epoch", "epochs", "step", "steps", "iter", "iteration")
_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_NOT_FINITE = r"[-+]?\b(?:nan|inf(?:inity)?)\b"
_NUMBER = re.compile(rf"[-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?|{_NOT_FINITE}", re.I)


@dataclass(frozen=True)
class ReportedScore:
    metric: str
    metrics: dict[str, float]
    """The score is the one under `metric`."""
    line: str | None = None
    precision: float = 0.0
    label: str | None = None


def scored(outcome: Outcome, score: ReportedScore) -> Outcome:
    finite = {name: value for name, value in score.metrics.items() if math.isfinite(value)}
    line, label = (text and redact(text)[-500:] for text in (score.line, score.label))
    seen = observed(outcome).model_copy(update={"precision": score.precision, "label": label})
    reading = {
        "status": Status.FINISHED if score.metric in finite else Status.DIVERGED,
        "metric": score.metric,
        "score": finite.get(score.metric),
        "score_line": line,
        "metrics": finite,
    }
    return outcome.model_copy(update=reading).with_details(CommandDetails(observed=seen))


def returned_score(returned: Mapping[str, float] | float, metric: str | None) -> ReportedScore:
    if isinstance(returned, Mapping):
        return ReportedScore(_choose(returned, metric, "The returned dict"), dict(returned))
    return ReportedScore(metric or "score", {metric or "score": returned})


def printed_score(output: str, pattern: str | None, metric: str | None) -> ReportedScore:
    text = _COLOUR.sub("", output).replace("\r\n", "\n").replace("\r", "\n")
    return _matched(text, pattern, metric) if pattern else _from_json(text, metric)


def _matched(text: str, pattern: str, metric: str | None) -> ReportedScore:
    compiled, name = re.compile(pattern, re.MULTILINE), metric or "score"
    if compiled.groups > 1 and "score" not in compiled.groupindex:
        raise InputError(
            f"task.pattern={pattern} has {compiled.groups} groups. Name the score's with "
            "(?P<score>...), or write the others as (?:...)."
        )
    group = compiled.groupindex.get("score", compiled.groups)
    spans = [match.span(group) for match in compiled.finditer(text) if match[group]]
    if (position := _diverged(text, compiled, group, spans[-1] if spans else None)) is not None:
        return ReportedScore(
            name, {name: math.nan}, _line(text, position), label=_label(text, position)
        )
    if not spans:
        raise InputError(f"The script printed nothing that matches task.pattern={pattern}")
    start, end = spans[-1]
    numbers = list(_NUMBER.finditer(text, start, end))
    if len(numbers) != 1:
        raise InputError(
            f"task.pattern={pattern} matched {text[start:end]!r} in {_line(text, start)!r}, which "
            "is not one number. Put parentheses around the score."
        )
    number, start = numbers[0][0], numbers[0].start()
    if (whole := _NUMBER.match(text, start)) and whole[0].rstrip(".") != number.rstrip("."):
        raise InputError(f"task.pattern={pattern} reads only {number} of {whole[0]}. Widen it.")
    value = Decimal(number)
    return ReportedScore(
        name, {name: float(value)}, _line(text, start), _unit(value), _label(text, start)
    )


def _diverged(
    text: str, pattern: re.Pattern[str], group: int, last: tuple[int, int] | None
) -> int | None:
    """Where a later line would have matched but for a NaN; an earlier epoch must not stand in."""
    stand_in = text[slice(*last)].replace("\\", "") if last else "0.0"
    start = (text.find("\n", last[1]) + 1 or len(text)) if last else 0
    for line in reversed(list(re.compile(r".+").finditer(text, start))):
        if re.search(_NOT_FINITE, line[0], re.I):
            for number in (stand_in, "0.0000", "0"):
                if match := pattern.search(re.sub(_NOT_FINITE, number, line[0], flags=re.I)):
                    return line.start() + min(match.start(group), len(line[0]))
    return None


def _line(text: str, position: int) -> str:
    return (text[:position].rpartition("\n")[2] + text[position:].partition("\n")[0]).strip()


def _label(text: str, position: int) -> str:
    """The words since the number before: acc, in "loss: 0.3 acc: 0.9"."""
    before = text[:position].rpartition("\n")[2]
    return re.split(rf"(?<![\w@])(?:{_NUMBER.pattern})(?![a-z])|[|;,] ", before, flags=re.I)[
        -1
    ].strip()


def _from_json(text: str, metric: str | None) -> ReportedScore:
    """From the last line that holds a JSON object, and has the metric if one is named."""
    last = None
    for line in reversed(text.split("\n")):
        values = _json_numbers(line)
        if values and (metric is None or metric in values):
            name = _choose(values, metric, f"The line {line.strip()[:300]}")
            metrics = {key: float(value) for key, value in values.items()}
            return ReportedScore(name, metrics, line.strip(), _unit(values[name]))
        last = last or values
    if last:
        _choose(last, metric, "The script's last JSON line")
    raise InputError(
        'The script printed no score. Have it print a JSON line such as {"accuracy": 0.93}, or '
        "set task.pattern to a regular expression such as 'accuracy: ([0-9.]+)'."
    )


def _json_numbers(line: str) -> dict[str, Decimal]:
    line = re.sub(rf'(?<=":)\s*"?{_NOT_FINITE}"?', "NaN", line, flags=re.I)  # as f-strings print it
    start = line.find("{")  # a progress bar or a logger may have put text before it
    decoder = json.JSONDecoder(parse_float=Decimal, parse_int=Decimal, parse_constant=Decimal)
    try:
        found = decoder.raw_decode(line, start)[0] if start >= 0 else {}
    except (ValueError, InvalidOperation, RecursionError):
        return {}
    return _flat_numbers(found)


def _flat_numbers(tree: Mapping[str, object], prefix: str = "") -> dict[str, Decimal]:
    numbers: dict[str, Decimal] = {}
    for key, value in tree.items():
        if isinstance(value, Mapping):
            numbers |= _flat_numbers(value, f"{prefix}{key}.")
        elif value is None or isinstance(value, Decimal):  # strict JSON has null for NaN
            numbers[prefix + key] = Decimal("nan") if value is None else value
    return numbers


def _choose(values: Mapping[str, object], metric: str | None, source: str) -> str:
    if metric is None:
        candidates = [name for name in values if name.lower() not in _COUNTERS]
        if len(candidates) != 1:
            raise InputError(
                f"{source} has {len(candidates)} possible scores ({', '.join(candidates)}). Name "
                "one with task.metric."
            )
        return candidates[0]
    if metric not in values:
        raise InputError(
            f"{source} has no number under task.metric={metric}. {suggest(metric, values)}"
        )
    return metric


def _unit(value: Decimal) -> float:
    exponent = value.as_tuple().exponent
    return float(Decimal(1).scaleb(min(exponent, 300))) if isinstance(exponent, int) else 0.0

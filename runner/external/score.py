"""Reading a run's score from what it printed or returned."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from decimal import Decimal, InvalidOperation

from runner.analysis.errors import InputError, suggest
from runner.config.schema import ExternalTask, ScriptTask

_COUNTERS = ("seed", "epoch", "epochs", "step", "steps", "iter", "iteration")
_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_NUMBER = re.compile(r"[-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?|[-+]?\b(?:nan|inf(?:inity)?)\b", re.I)


@dataclass(frozen=True)
class Score:
    metric: str
    metrics: dict[str, float]
    """The score is the one under `metric`."""
    line: str | None = None
    precision: float = 0.0


def returned_score(returned: Mapping[str, float] | float, task: ExternalTask) -> Score:
    if isinstance(returned, Mapping):
        return Score(_choose(returned, task.metric, "The returned dict"), dict(returned))
    return Score(task.metric or "score", {task.metric or "score": returned})


def printed_score(output: str, task: ScriptTask) -> Score:
    text = _COLOUR.sub("", output).replace("\r\n", "\n").replace("\r", "\n")
    return (
        _matched(text, task.pattern, task.metric) if task.pattern else _from_json(text, task.metric)
    )


def _matched(text: str, pattern: str, metric: str | None) -> Score:
    matches = list(re.finditer(pattern, text, re.MULTILINE))
    if not matches:
        raise InputError(f"The script printed nothing that matches task.pattern={pattern}")
    match = matches[-1]
    if match.re.groups > 1 and "score" not in match.re.groupindex:
        raise InputError(
            f"task.pattern={pattern} has {match.re.groups} groups. Name the score's with "
            "(?P<score>...), or write the others as (?:...)."
        )
    start, end = match.span("score" if "score" in match.re.groupindex else match.re.groups)
    first, last = text.rfind("\n", 0, max(start, match.start())) + 1, text.find("\n", max(end, 0))
    line = text[first : last if last >= 0 else None]
    numbers = list(_NUMBER.finditer(text, start, end)) if start >= 0 else []
    if len(numbers) != 1:
        raise InputError(
            f"task.pattern={pattern} matched {text[start:end]!r} in {line!r}, which is not one "
            "number. Put parentheses around the score."
        )
    whole = _NUMBER.match(text, numbers[0].start())
    if whole and whole[0].rstrip(".") != numbers[0][0].rstrip("."):
        raise InputError(
            f"task.pattern={pattern} reads only {numbers[0][0]} of {whole[0]}. Widen it."
        )
    value = Decimal(numbers[0][0])
    return Score(metric or "score", {metric or "score": float(value)}, line.strip(), _unit(value))


def _from_json(text: str, metric: str | None) -> Score:
    """From the last line that holds a JSON object, and has the metric if one is named."""
    last = None
    for line in reversed(text.split("\n")):
        values = _json_numbers(line)
        if values and (metric is None or metric in values):
            name = _choose(values, metric, f"The line {line.strip()[:300]}")
            metrics = {key: float(value) for key, value in values.items()}
            return Score(name, metrics, line.strip(), _unit(values[name]))
        last = last or values
    if last:
        _choose(last, metric, "The script's last JSON line")
    raise InputError(
        'The script printed no score. Have it print a JSON line such as {"accuracy": 0.93}, or '
        "set task.pattern to a regular expression such as 'accuracy: ([0-9.]+)'."
    )


def _json_numbers(line: str) -> dict[str, Decimal]:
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

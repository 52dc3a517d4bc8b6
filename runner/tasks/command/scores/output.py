"""The score in all that a run printed, by its name or by a regular expression."""

import math
import re
from dataclasses import replace
from decimal import Decimal

from runner.analysis.errors import InputError
from runner.cache.run_folder import OTHER_RANKS
from runner.tasks.command.scores.printed import named_numbers
from runner.tasks.command.scores.reported import (
    NOT_FINITE,
    NUMBER,
    SPLITS,
    NoScoreError,
    ReportedScore,
    choose,
    last_digit,
    words_of,
)

_ESCAPES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_LOSS_NOT_FINITE = re.compile(
    r"(?<!best.)loss\W{1,3}(?:is |became |tensor\()?-?(nan|inf)\b|\bnan loss", re.I
)
_STRUCTURED = re.compile(r"[{}|│┃║\t]|\s\s|^\S+,\S+$|^[-+\d.e ]+$|^[^\d]+$")
_MOST_LINES, _LINES_LISTED, _LONGEST_LINE = 30_000, 2000, 200_000


def printed_score(output: str, pattern: str | None, metric: str | None) -> ReportedScore:
    """From rank 0's output, or failing that from the other ranks'."""
    text = _ESCAPES.sub("", output).replace("\r\n", "\n").replace("\r", "\n")
    first, _, others = text.partition(OTHER_RANKS)
    try:
        return _read(first, pattern, metric)
    except NoScoreError as error:
        try:
            return _read(others, pattern, metric)
        except NoScoreError:
            raise error from None


def _read(text: str, pattern: str | None, metric: str | None) -> ReportedScore:
    score = _by_pattern(text, pattern, metric) if pattern else _by_name(text, metric)
    if score.line and (
        stop := _LOSS_NOT_FINITE.search(text, text.rfind(score.line) + len(score.line))
    ):
        return replace(score, metrics={score.metric: math.nan}, line=_line(text, stop.start()))
    return score


def _by_name(text: str, metric: str | None) -> ReportedScore:
    lines = [line[-_LONGEST_LINE:] for line in text.split("\n")]
    words = [word for word in words_of(metric or "") if word not in SPLITS]
    clue = re.match(r"\D*", max(words, key=len, default=""))
    assert clue
    fitting = [line for line in lines if clue[0] in line.lower() or _STRUCTURED.search(line)]
    try:
        return choose(list(named_numbers(fitting[-_MOST_LINES:])), metric, "what it printed")
    except NoScoreError:
        if not (found := list(named_numbers(lines[-_LINES_LISTED:]))):
            raise NoScoreError(
                "It printed no score. Have it print a line such as accuracy: 0.93, or name a "
                "file that it writes with task.score_file."
            ) from None
        try:
            return choose(found, metric, "what it printed")
        except NoScoreError as error:
            raise NoScoreError(f"It printed no score. {error}") from None


def _by_pattern(text: str, pattern: str, metric: str | None) -> ReportedScore:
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
        raise NoScoreError(f"It printed nothing that matches task.pattern={pattern}")
    start, end = spans[-1]
    numbers = list(NUMBER.finditer(text, start, end))
    if len(numbers) != 1:
        raise InputError(
            f"task.pattern={pattern} matched {text[start:end]!r} in {_line(text, start)!r}, which "
            "is not one number. Put parentheses around the score."
        )
    number, start = numbers[0][0], numbers[0].start()
    if (whole := NUMBER.match(text, start)) and whole[0].rstrip(".") != number.rstrip("."):
        raise InputError(f"task.pattern={pattern} reads only {number} of {whole[0]}. Widen it.")
    value = Decimal(number)
    curve = [float(found[0]) for span in spans if (found := NUMBER.search(text, *span))]
    line, label = _line(text, start), _label(text, start)
    return ReportedScore(name, {name: float(value)}, line, last_digit(value), label, curve=curve)


def _diverged(
    text: str, pattern: re.Pattern[str], group: int, last: tuple[int, int] | None
) -> int | None:
    """Where a later line would have matched but for a NaN; an earlier epoch must not stand in."""
    stand_in = text[slice(*last)].replace("\\", "") if last else "0.0"
    start = (text.find("\n", last[1]) + 1 or len(text)) if last else 0
    for line in reversed(list(re.compile(r".+").finditer(text, start))):
        if re.search(NOT_FINITE, line[0], re.I):
            for number in (stand_in, "0.0000", "0"):
                if match := pattern.search(re.sub(NOT_FINITE, number, line[0], flags=re.I)):
                    return line.start() + min(match.start(group), len(line[0]))
    return None


def _line(text: str, position: int) -> str:
    return (text[:position].rpartition("\n")[2] + text[position:].partition("\n")[0]).strip()


def _label(text: str, position: int) -> str:
    """The words since the number before: acc, in "loss: 0.3 acc: 0.9"."""
    before = text[:position].rpartition("\n")[2]
    return re.split(rf"(?<![\w@])(?:{NUMBER.pattern})(?![a-z])|[|;,] ", before, flags=re.I)[
        -1
    ].strip()

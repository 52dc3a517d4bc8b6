"""The score in all that a run printed, by its name or by a regular expression."""

import math
import re
from dataclasses import replace
from decimal import Decimal

from ..errors import InputError
from .choosing import NOT_FINITE, NUMBER, NoScoreError, ReportedScore, choose, last_digit
from .excerpts import LEFT_OUT, OTHER_RANKS, clues_of
from .history import ScoreQuery, moment_in, position_of_score
from .printed import named_numbers

_ESCAPES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
# Python shows the line of source under a warning, after any further lines of the message.
_WARNING = re.compile(
    r"(?<!\S)(?:\S+\.py:\d+: \w*Warning: .*(?:(?:\n(?!  \S).*){1,12}\n  \S*warn\w*\(.*|\n  \S.*)?"
    r"|\S+:\d+: \w*Warning: .*)"
)
_LOSS_NOT_FINITE = re.compile(
    r"(?<!best.)loss\W{1,3}(?:is |became |tensor\()?-?(nan|inf)\b|\bnan loss", re.I
)
_STRUCTURED = re.compile(r"[{}|│┃║\t]|\s\s|^\S+,\S+$|^[-+\d.e ]+$|^[^\d]+$")
_MOST_LINES, _LINES_LISTED, _LONGEST_LINE = 30_000, 2000, 200_000


def printed_score(output: str, query: ScoreQuery) -> ReportedScore:
    """From rank 0's output, or failing that from the other ranks'."""
    if query.pick == "best" and LEFT_OUT in output:
        raise InputError(
            "It printed the score too often for the best to be found. Have it print the best, or "
            "name a file of scores with task.score_file."
        )
    text = _ESCAPES.sub("", output).replace("\r\n", "\n").replace("\r", "\n")
    first, _, others = (_WARNING.sub("", text) if "Warning: " in text else text).partition(
        OTHER_RANKS
    )
    try:
        return _read(first, query)
    except NoScoreError as error:
        try:
            return _read(others, query)
        except NoScoreError:
            raise error from None


def _read(text: str, query: ScoreQuery) -> ReportedScore:
    score = _by_pattern(text, query.pattern, query) if query.pattern else _by_name(text, query)
    last = score.last_line or score.line
    if last and (stop := _LOSS_NOT_FINITE.search(text, text.rfind(last) + len(last))):
        return replace(score, metrics={score.metric: math.nan}, line=_line(text, stop.start()))
    return score


def _by_name(text: str, query: ScoreQuery) -> ReportedScore:
    lines = [line[-_LONGEST_LINE:] for line in text.split("\n")]
    clues = clues_of(query.metric)

    def names_it(line: str) -> bool:
        return all(map(line.lower().__contains__, clues))

    fitting = [line for line in lines if names_it(line) or _STRUCTURED.search(line)]
    if query.pick != "best":  # the last lines will do, with the latest that name the score
        cut = max(len(fitting) - _MOST_LINES, 0)
        earlier = list(filter(names_it, fitting[:cut]))
        fitting = earlier[-_LINES_LISTED:] + fitting[cut:]
    try:
        return choose(list(named_numbers(fitting)), query, "what it printed")
    except NoScoreError:
        if not (found := list(named_numbers(lines[-_LINES_LISTED:]))):
            raise NoScoreError(
                "It printed no score. Have it print a line such as accuracy: 0.93, or name a "
                "file that it writes with task.score_file."
            ) from None
        try:
            return choose(found, query, "what it printed")
        except NoScoreError as error:
            raise NoScoreError(f"Its score was not found. {error}") from None


def _by_pattern(text: str, pattern: str, query: ScoreQuery) -> ReportedScore:
    compiled, name = re.compile(pattern, re.MULTILINE), query.metric or "score"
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
    matches = [NUMBER.search(text, *span) for span in spans]
    values = [float(match[0]) if match else math.nan for match in matches]
    moments = [moment_in(_line(text, start)) for start, _ in spans]
    start, end = spans[position_of_score(values, moments, query, name)]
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
    line, label, last = _line(text, start), _label(text, start), _line(text, spans[-1][0])
    return ReportedScore(
        name, {name: float(value)}, line, last_digit(value), label, curve=values, last_line=last
    )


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
    end = text.find("\n", position)
    return text[text.rfind("\n", 0, position) + 1 : end if end >= 0 else None].strip()


def _label(text: str, position: int) -> str:
    """The words since the number before: acc, in "loss: 0.3 acc: 0.9"."""
    before = text[:position].rpartition("\n")[2]
    return re.split(rf"(?<![\w@])(?:{NUMBER.pattern})(?![a-z])|[|;,] ", before, flags=re.I)[
        -1
    ].strip()

"""The score in all that a run printed."""

import math
import re
from dataclasses import replace

from runner.cache.run_folder import OTHER_RANKS
from runner.tasks.command.scores.found import ReportedScore
from runner.tasks.command.scores.names import SPLITS, NoScoreError, choose, words_of
from runner.tasks.command.scores.pattern import matched_score
from runner.tasks.command.scores.printed import named_numbers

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
    score = matched_score(text, pattern, metric) if pattern else _by_name(text, metric)
    if score.line and (
        stop := _LOSS_NOT_FINITE.search(text, text.rfind(score.line) + len(score.line))
    ):
        line = text[: stop.start()].rpartition("\n")[2] + text[stop.start() :].partition("\n")[0]
        return replace(score, metrics={score.metric: math.nan}, line=line.strip())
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

"""A few megabytes that stand for a log of any size, when its score is read."""

import re
from collections import deque
from collections.abc import Iterable, Iterator
from typing import TextIO

from .choosing import words_of
from .history import ScoreQuery

OTHER_RANKS = "--- printed by ranks above 0 ---\n"
LEFT_OUT = "--- earlier lines with the score are left out ---\n"
_BLOCK, _BLOCKS_KEPT = 1 << 20, 4


def blocks_of(file: TextIO) -> Iterator[str]:
    """Each ends with a line, unless that is very long."""
    while block := file.read(_BLOCK):
        yield block + file.readline(_BLOCK)


def clues_of(metric: str | None) -> list[str]:
    """Parts of words that any line has which names this metric, in lower case."""
    return [re.split(r"\d", word)[0] for word in words_of(metric or "")]


def excerpt(blocks: Iterable[str], query: ScoreQuery) -> str:
    """The end of the log, and before that only the lines that may have the score."""
    end: deque[str] = deque()
    earlier: deque[str] = deque()
    size, left_out = 0, ""
    for block in blocks:
        end.append(block)
        if len(end) > _BLOCKS_KEPT and (lines := _lines_with_score(end.popleft(), query)):
            earlier.append(lines)
            size += len(lines)
            while size > _BLOCKS_KEPT * _BLOCK:
                size, left_out = size - len(earlier.popleft()), LEFT_OUT
    return "".join([left_out, *earlier, *end])


def _lines_with_score(block: str, query: ScoreQuery) -> str:
    if query.pattern:
        pattern = re.compile(query.pattern, re.MULTILINE)
        lines = filter(pattern.search, block.splitlines() if pattern.search(block) else ())
        return "".join(f"{line}\n" for line in lines)
    clues, lower = clues_of(query.metric), block.lower()
    if not (clues and all(clue in lower for clue in clues)):
        return ""
    longest = max(clues, key=len)
    named = (line for line in block.splitlines() if longest in line.lower())
    return "".join(f"{line}\n" for line in named if all(clue in line.lower() for clue in clues))

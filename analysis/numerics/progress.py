"""Progress lines from slow comparisons, shown only inside `shown`. Imports no torch."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TypeVar

T = TypeVar("T")
_FIRST_LINE_SECONDS, _SECONDS_A_LINE = 1.5, 3


@dataclass
class _Display:
    say: Callable[[str], None]
    due: float


_display: ContextVar[_Display | None] = ContextVar("display", default=None)


@contextmanager
def shown(say: Callable[[str], None]) -> Iterator[None]:
    token = _display.set(_Display(say, time.monotonic() + _FIRST_LINE_SECONDS))
    try:
        yield
    finally:
        _display.reset(token)


def doing(what: str, *, now: bool = False) -> None:
    if (display := _display.get()) and (now or time.monotonic() > display.due):
        display.due = time.monotonic() + _SECONDS_A_LINE
        display.say(what)


def over(items: Sequence[T], what: str) -> Iterator[T]:
    for number, item in enumerate(items, 1):
        doing(f"{what}: {number}/{len(items)}")
        yield item

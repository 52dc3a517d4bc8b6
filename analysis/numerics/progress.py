"""Signs of life from slow comparisons. Nothing is said unless a caller asks. Imports no torch."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TypeVar

T = TypeVar("T")
_FIRST_LINE_SECONDS, _SECONDS_A_LINE = 1.5, 3


@dataclass
class _Audience:
    say: Callable[[str], None]
    due: float


_listener: ContextVar[_Audience | None] = ContextVar("listener", default=None)


@contextmanager
def shown(say: Callable[[str], None]) -> Iterator[None]:
    token = _listener.set(_Audience(say, time.monotonic() + _FIRST_LINE_SECONDS))
    try:
        yield
    finally:
        _listener.reset(token)


def doing(what: str, *, now: bool = False) -> None:
    if (listener := _listener.get()) and (now or time.monotonic() > listener.due):
        listener.due = time.monotonic() + _SECONDS_A_LINE
        listener.say(what)


def over(items: Sequence[T], what: str) -> Iterator[T]:
    for number, item in enumerate(items, 1):
        doing(f"{what}: {number}/{len(items)}")
        yield item

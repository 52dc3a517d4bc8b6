"""Lines that show how far a slow decoding has got."""

import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import TypeVar

T = TypeVar("T")
_FIRST_LINE_SECONDS, _SECONDS_A_LINE = 3, 15


def with_progress(items: Sequence[T], doing: str) -> Iterator[T]:
    """Plain lines, since a run process shares the terminal with the driver's progress bar."""
    due = time.monotonic() + _FIRST_LINE_SECONDS
    for done, item in enumerate(items):
        if time.monotonic() > due:
            due = time.monotonic() + _SECONDS_A_LINE
            with suppress(OSError):
                print(f"{doing}: {done}/{len(items)}", file=sys.stderr, flush=True)
        yield item

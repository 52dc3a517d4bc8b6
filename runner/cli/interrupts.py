"""Ctrl-C and SIGTERM, taken up where it is safe to stop."""

import os
import signal
from types import TracebackType

from runner.cli.exits import Exit

SIGNALS = (signal.SIGINT, signal.SIGTERM)


class Interrupts:
    """Inside this, a signal only sets `requested`. A third one ends the process on the spot."""

    def __init__(self) -> None:
        self._count = 0

    @property
    def requested(self) -> bool:
        return self._count > 0

    def __enter__(self) -> "Interrupts":
        self._before = [signal.signal(number, self._receive) for number in SIGNALS]
        return self

    def __exit__(self, kind: object, error: object, trace: TracebackType | None) -> None:
        for number, handler in zip(SIGNALS, self._before, strict=True):
            signal.signal(number, handler)

    def _receive(self, *_: object) -> None:
        self._count += 1
        if self._count > 2:  # timeout(1) sends two for one request
            os._exit(Exit.INTERRUPTED)

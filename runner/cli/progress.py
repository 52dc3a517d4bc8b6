"""A progress bar on a terminal, and plain lines elsewhere."""

import sys
import time
from typing import NoReturn

from tqdm import tqdm

from runner.cli.console import say

_SECONDS_A_LINE = 15


class Progress:
    def __init__(self) -> None:
        self._bar: tqdm[NoReturn] | None = None
        self._done, self._started, self._last_line = 0, 0.0, 0.0

    def show(self, done: int, total: int) -> None:
        now = time.monotonic()
        if self._bar is None:
            self._bar = tqdm(total=total, unit="run", smoothing=0.05, disable=None, leave=False)
            self._started = self._last_line = now
        advanced, self._done, self._bar.total = done - self._done, done, total
        self._bar.update(advanced)
        due = done in (1, total) or now - self._last_line > _SECONDS_A_LINE
        if advanced and due and not sys.stderr.isatty():
            self._last_line, elapsed = now, now - self._started
            line = f"{done}/{total} runs in {tqdm.format_interval(elapsed)}"
            left = tqdm.format_interval(elapsed / done * (total - done))
            say(f"{line}, about {left} left" if 1 < done < total else line)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()

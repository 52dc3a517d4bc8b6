"""A progress bar on a terminal, and plain lines elsewhere."""

import sys
import time

from tqdm import tqdm

from runner.console import say

_SECONDS_A_LINE = 15


class Progress:
    def __init__(self, total: int) -> None:
        self._done, self._total = 0, total
        self._started = self._last_line = time.monotonic()
        self._bar = tqdm(total=total, unit="run", smoothing=0.05, disable=None, leave=False)

    def expect(self, runs_left: int) -> None:
        self._total = self._bar.total = self._done + runs_left

    def advance(self) -> None:
        self._done += 1
        self._bar.update()
        now = time.monotonic()
        due = self._done in (1, self._total) or now - self._last_line > _SECONDS_A_LINE
        if due and not sys.stderr.isatty():
            self._last_line, elapsed = now, now - self._started
            left = elapsed / self._done * max(self._total - self._done, 0)
            estimate = f", about {tqdm.format_interval(left)} left" * (1 < self._done < self._total)
            say(f"{self._done}/{self._total} runs in {tqdm.format_interval(elapsed)}{estimate}")

    def close(self) -> None:
        self._bar.close()

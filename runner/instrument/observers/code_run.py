"""Which lines of the user's code ran, and with which packages: proof that a change was in force."""

import linecache
import os
import re
import sys
from collections.abc import Sequence
from types import CodeType, FrameType
from typing import Any

import torch

from runner.cache.fingerprints import fingerprint
from runner.cache.origins import is_users, package_versions
from runner.cache.recording import unrecorded
from runner.instrument.events import Call, Observer

_STEPS_TRACED, _MOST_EVENTS = 20, 1_000_000
_ONLY_LEADS_TO_WORK = re.compile(r"@|(if|elif|def|class|import|from|try|except|raise)\b")


class CodeRun(Observer):
    """Lines are traced in an arm's first run alone: in its first steps, and while it evaluates."""

    def start(self) -> None:
        self._lines: set[tuple[str, int]] = set()
        self._is_users: dict[CodeType, bool] = {}
        self._events = 0
        is_free = sys.gettrace() is None and not (self.spec.compiles or self.spec.runtime)
        self._traces = is_free and self.spec.seed_check is not None and not self.spec.rewrites
        self._switch(on=True)

    def before_call(self, call: Call) -> None:
        if self.tap.steps >= _STEPS_TRACED and not (
            torch.is_grad_enabled() and call.module.training
        ):
            self._switch(on=True)
        elif self.tap.calls == 1:
            self._events = 0
            self._switch(on=True)

    def before_backward(self, roots: Sequence[torch.Tensor], *, keeps_graph: bool) -> None:
        if self.tap.steps >= _STEPS_TRACED:
            self._switch(on=False)

    def forked(self) -> None:
        self._switch(on=False)

    def at_exit(self) -> None:
        self._switch(on=False)

    def report(self, *, ended: bool) -> dict[str, Any]:
        if not ended:
            return {}
        entered = [code for code, is_own in self._is_users.items() if is_own]
        lines = {(code.co_filename, n) for code in entered for *_, n in code.co_lines() if n}
        with unrecorded():
            ran = dict(map(_described, self._lines))
            skipped = {
                key: f"{os.path.basename(path)}:{number}" if works else None
                for path, number in sorted(lines - self._lines)
                for key, works in [_described((path, number))]
                if key not in ran
            }
            return {"lines_run": ran, "lines_skipped": skipped, "packages": package_versions()}

    def _switch(self, *, on: bool) -> None:
        on &= self._events < _MOST_EVENTS
        if self._traces and sys.gettrace() == (None if on else self._hear_call):
            sys.settrace(self._hear_call if on else None)
            frame: FrameType | None = sys._getframe()
            while on and frame:
                frame.f_trace = self._hear_call(frame, "call", None) or frame.f_trace
                frame = frame.f_back

    def _hear_call(self, frame: FrameType, *_: object) -> Any:
        if (is_own := self._is_users.get(frame.f_code)) is None:
            is_own = self._is_users[frame.f_code] = is_users(frame)
        return self._hear_line if is_own else None

    def _hear_line(self, frame: FrameType, event: str, _: object) -> Any:
        if event == "line":
            self._lines.add((frame.f_code.co_filename, frame.f_lineno))
            self._events += 1
            if self._events == _MOST_EVENTS:
                self._switch(on=False)
        return self._hear_line


def _described(line: tuple[str, int]) -> tuple[str, bool]:
    """A fingerprint of its text, and whether it does work itself."""
    text = linecache.getline(*line).partition("  #")[0].strip()
    return fingerprint(text)[:10], not _ONLY_LEADS_TO_WORK.match(text)

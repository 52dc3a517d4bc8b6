"""Importing the user's modules again for each run."""

import importlib
import sys
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from types import ModuleType
from typing import ClassVar, TypeVar

from runner.worker.origins import local_modules
from runner.worker.watch import Watch

T = TypeVar("T")


class Reloader:
    """Gives each run in a warm worker the user's modules afresh.

    Then a run records only the files that it used, as it found them, and no state kept in a module
    passes from one seed to the next.
    """

    _imported: ClassVar[set[str]] = set()
    """By any run in this process; the launcher's own modules stay."""

    def __init__(self) -> None:
        self._shelf: dict[str, ModuleType] = {}
        self._everything = Watch([])
        self._reloads = True

    def call(self, run: Callable[[], T], skip: Sequence[Path]) -> tuple[T, Watch]:
        if self._reloads:
            self._forget()
        watch, before = Watch(skip), local_modules().keys()
        try:
            with watch.watching():
                answer = run()
        except Exception as error:
            if not (self._reloads and _raised_importing(error, self._shelf)):
                raise
            # Some modules register an op or a name, and can be imported only once.
            self._reloads = False
            sys.modules.update(self._shelf)
            return self.call(run, skip)
        finally:
            self._imported.update(local_modules().keys() - before)
        if self._reloads:
            self._shelf |= {n: sys.modules[n] for n in self._imported & sys.modules.keys()}
        else:
            watch.include(self._everything)
        self._everything.include(watch)
        return answer, watch

    def _forget(self) -> None:
        for name in self._imported:
            sys.modules.pop(name, None)
        self._imported.clear()
        importlib.invalidate_caches()


def _raised_importing(error: BaseException | None, modules: Collection[str]) -> bool:
    while error:
        trace = error.__traceback__
        while trace:
            frame, trace = trace.tb_frame, trace.tb_next
            if frame.f_code.co_name == "<module>" and frame.f_globals.get("__name__") in modules:
                return True
        error = error.__context__
    return False

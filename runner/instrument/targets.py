"""Looking up each rewrite's target as soon as it exists, and never by running the script again."""

import os
import sys
from collections.abc import Iterator
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any

from runner.analysis.errors import InputError
from runner.analysis.numerics.state import random_state_kept
from runner.instrument.spec import RunSpec
from runner.patches import when_imported
from runner.rewriting.names import is_loaded
from runner.rewriting.resolved import Swap
from runner.rewriting.swaps import Swaps

_MAIN = ("__main__", "__mp_main__")


class Targets:
    def __init__(self, swaps: Swaps, spec: RunSpec) -> None:
        self._swaps, self._spec = swaps, spec
        self._waiting = list(swaps.all)
        self._main_names: list[str] = []
        self.classes: tuple[type, ...] = ()
        """Those of the module swaps so far."""

    def watch(self) -> None:
        self._look_up_loaded()
        for swap in self._waiting:
            parts = swap.rewrite.target.replace(":", ".").split(".")
            for end in range(1, len(parts)):
                if (name := ".".join(parts[:end])) not in sys.modules:
                    when_imported(name, self._look_up_loaded)
        if self._waiting:  # it may be defined in the script itself, which no import announces
            sys.settrace(self._on_call)
            frame: FrameType | None = sys._getframe()
            while frame:
                if trace := self._on_call(frame):
                    frame.f_trace = trace
                frame = frame.f_back

    def look_up_all(self, *, patient: bool) -> None:
        """With `patient`, what the script itself may yet define is left for later."""
        if self._swaps.all:
            self.make_importable()
        for swap in list(self._waiting):
            if not (patient and self._in_main(swap)):
                with random_state_kept():
                    self._look_up(swap)
        if not any(map(self._in_main, self._waiting)):
            self._stop_tracing()

    def _stop_tracing(self) -> None:
        if sys.gettrace() == self._on_call:
            sys.settrace(None)

    def make_importable(self) -> None:
        """A rewrite may be in the current folder, and may import from the script."""
        main = sys.modules["__main__"]
        for name in _names_of(main):
            sys.modules.setdefault(name, main)
        if self._spec.cwd not in sys.path:
            sys.path.append(self._spec.cwd)

    def _look_up_loaded(self) -> None:
        for swap in list(self._waiting):
            if is_loaded(swap.rewrite.target):
                self._look_up(swap)
        if not self._waiting:
            self._stop_tracing()

    def _look_up(self, swap: Swap) -> None:
        if swap in self._waiting:
            self._waiting.remove(swap)
            if self._spec.cwd not in sys.path:
                sys.path.append(self._spec.cwd)
            try:
                self._swaps.put_in_force(swap)
            except InputError as error:
                self._spec.refuse(error)
            self.classes += (swap.target,) if swap.is_module else ()

    def _in_main(self, swap: Swap) -> bool:
        name = swap.rewrite.target.replace(":", ".")
        return name.startswith(tuple(f"{main}." for main in self._main_names))

    def _on_call(self, frame: FrameType, event: str = "call", value: object = None) -> Any:
        if frame.f_code.co_name != "<module>" or frame.f_globals.get("__name__") not in _MAIN:
            return None
        main = sys.modules[frame.f_globals["__name__"]]
        if vars(main) is not frame.f_globals or "__file__" not in frame.f_globals:
            return None
        before, self._main_names = self._main_names, ["__main__", *_names_of(main)]
        if not any(map(self._in_main, self._waiting)):  # a launcher, perhaps
            self._main_names = before
            return None
        for name in self._main_names:
            sys.modules.setdefault(name, main)
        return self._on_line

    def _on_line(self, frame: FrameType, event: str, value: object) -> Any:
        self._look_up_loaded()
        return self._on_line


def _names_of(main: ModuleType) -> Iterator[str]:
    """Those by which the script could have been imported."""
    if spec := getattr(main, "__spec__", None):
        yield spec.name
    elif file := getattr(main, "__file__", None):
        yield Path(file).stem
        if (path := Path(os.path.relpath(file)).with_suffix("")).parts[0] != "..":
            yield ".".join(path.parts)

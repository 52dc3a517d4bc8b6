"""Running the user's models in the arm's runtime. What that cannot run ends the whole run."""

import functools
from collections.abc import Callable
from typing import Any

from torch import nn

from runner.analysis.errors import InputError
from runner.analysis.outputs.inside import Inside
from runner.analysis.report.run_notes import word
from runner.analysis.tensors.gpus import is_capturing
from runner.analysis.tensors.torch_internals import allow_compiling
from runner.cache.recording import unrecorded
from runner.cache.run_folder import append_line
from runner.instrument.spec import RunSpec
from runner.runtimes.choice import runtime_for
from runner.runtimes.interface import Forward, Runtime


class ArmRuntime:
    """It is made for the first model, since a process that runs none needs none."""

    def __init__(self, spec: RunSpec, note: Callable[..., None]) -> None:
        self._spec, self._note = spec, note
        self._say_once = functools.cache(self._say)
        self._runtime: Runtime | None = None
        self._last: tuple[nn.Module, Forward, Any, Any] | None = None

    @property
    def shows_layers(self) -> bool:
        return self._runtime is None or self._runtime.shows_layers

    def prepare(self, model: nn.Module, *, is_called_whole: bool) -> None:
        if not self._spec.runtime:
            return
        if not is_called_whole:
            self._note("runtime_gets_layers", type(model).__name__)
        allow_compiling(model)
        try:
            with unrecorded():
                self._runtime = self._runtime or runtime_for(self._spec.runtime)
            self._runtime.prepare(model)
        except InputError as error:
            self._spec.refuse(error)

    def run(self, model: nn.Module, forward: Forward, args: Any, kwargs: Any) -> Any:
        if not self._runtime:
            return forward(*args, **kwargs)
        if not self.shows_layers and is_capturing():
            self._spec.refuse(
                "The code captures its model in a CUDA graph, which cannot hold another runtime. "
                "Turn its graphs off for this comparison."
            )
        try:
            returned = self._runtime(model, forward, args, kwargs)
        except InputError as error:
            self._spec.refuse(error)
        self._last = None if self.shows_layers else (model, forward, args, kwargs)
        for note in self._runtime.notes:
            self._note(note.code, *note.values)
            if note.code == "output_lacking":  # the code may crash on that, and leave no notes
                self._say_once(word(note))
        return returned

    def look_inside(self) -> Inside | None:
        """Where the last call parted from PyTorch's, in a runtime that hides the modules."""
        return self._runtime.look_inside(*self._last) if self._runtime and self._last else None

    def _say(self, line: str) -> None:
        with unrecorded():
            append_line(self._spec.folder.notes, line)

"""Running the user's models in the arm's runtime. What that cannot run ends the whole run."""

from collections.abc import Callable
from typing import Any

from torch import nn

from runner.analysis.errors import InputError
from runner.cache.recording import unrecorded
from runner.instrument.spec import RunSpec
from runner.runtimes.choice import runtime_for
from runner.runtimes.interface import Forward, Runtime


class ArmRuntime:
    """It is made for the first model, since a process that runs none needs none."""

    def __init__(self, spec: RunSpec, warn: Callable[[str], None]) -> None:
        self._spec, self._warn = spec, warn
        self._runtime: Runtime | None = None

    @property
    def is_in_use(self) -> bool:
        return self._runtime is not None

    @property
    def shows_layers(self) -> bool:
        return self._runtime is None or self._runtime.shows_layers

    def prepare(self, model: nn.Module, *, is_called_whole: bool) -> None:
        if not is_called_whole:
            self._warn(
                f"The code runs {type(model).__name__} through a method, so the runtime gets its "
                "layers one by one, and what lies between them runs as it is written."
            )
        try:
            with unrecorded():
                self._runtime = self._runtime or runtime_for(self._spec.runtime)
            assert self._runtime
            self._runtime.prepare(model)
        except InputError as error:
            self._spec.refuse(error)

    def run(self, model: nn.Module, forward: Forward, args: Any, kwargs: Any) -> Any:
        assert self._runtime
        try:
            return self._runtime(model, forward, args, kwargs)
        except InputError as error:
            self._spec.refuse(error)

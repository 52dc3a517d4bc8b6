"""The script's calls of `torch.compile`: turned off, unless they are what the arms differ in."""

import functools
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from runner.analysis.tensors.torch_internals import compile_in_one_thread, compile_in_place
from runner.cache.recording import unrecorded
from runner.cache.run_folder import shared_scratch
from runner.instrument.methods import is_wrapper
from runner.patches import suspended

if TYPE_CHECKING:
    from runner.instrument.tap import Tap


class Compiling:
    def __init__(self, tap: "Tap") -> None:
        self._tap = tap
        self.calls: list[str] = []
        """The options of each."""

    def compile(self, native: Any, /, model: Any = None, **options: Any) -> Any:
        """A module still gets its wrapper, since the keys of its state dict depend on that."""
        if options.get("disable"):
            return native(model, **options)
        if model is None:
            return functools.partial(self.compile, native, **options)
        self.calls.append(repr(sorted(o for o in options.items() if isinstance(o[1], str | int))))
        if not self._tap.spec.compiles:
            self._tap.note("compile_off")
            return torch.compiler.disable(model) if isinstance(model, nn.Module) else model
        with unrecorded():
            os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(shared_scratch() / "inductor"))
            compile_in_one_thread()

        def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
            return functools.partial(_without_the_tap, native(function, **options))

        if not isinstance(model, nn.Module):
            return self._function(model, compiled)
        compile_in_place(getattr(model, "module", model) if is_wrapper(model) else model, compiled)
        return torch.compiler.disable(model)

    def _function(
        self, function: Callable[..., Any], compiled: Callable[[Any], Callable[..., Any]]
    ) -> Callable[..., Any]:
        """One that calls a model would hide that call, so the model is compiled in its place."""
        tap, whole, chosen = self._tap, compiled(function), list[Callable[..., Any]]()

        @functools.wraps(function)
        def run(*args: Any, **kwargs: Any) -> Any:
            if tap.in_a_model() or chosen:
                return (whole if tap.in_a_model() else chosen[0])(*args, **kwargs)
            before = tap.calls
            returned = function(*args, **kwargs)
            chosen.append(whole if tap.calls == before else function)
            for model in tap.in_use if tap.calls > before else ():
                tap.note("compiled_the_model", getattr(function, "__name__", "a function"))
                compile_in_place(model, compiled)
            return returned

        return run


def _without_the_tap(compiled: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with unrecorded(), suspended("torch.nn:Module.__call__"):
        return compiled(*args, **kwargs)

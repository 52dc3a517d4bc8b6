"""A model under `torch.compile`, with its default compiler."""

import os
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn

from runner.analysis.errors import InputError, one_line
from runner.analysis.tensors.torch_internals import (
    compiler_errors,
    configure_compiler,
    has_compiled_a_graph,
)
from runner.cache.recording import unrecorded
from runner.cache.run_folder import shared_scratch
from runner.patches import suspended
from runner.runtimes.interface import Forward, Runtime

_FORMS_COMPILED = 64


class Compiled(Runtime):
    def __init__(self) -> None:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(shared_scratch() / "inductor")
        configure_compiler(most_forms=_FORMS_COMPILED)
        self._compiled: WeakKeyDictionary[nn.Module, Any] = WeakKeyDictionary()
        self._compile = getattr(torch.compile, "__wrapped__", torch.compile)

    def __call__(self, model: nn.Module, forward: Forward, args: Any, kwargs: Any) -> Any:
        try:  # without the tap, which would be compiled too
            with unrecorded(), suspended("torch.nn:Module.__call__"):
                if model not in self._compiled:
                    self._compiled[model] = self._compile(_call)
                output = self._compiled[model](model, *args, **kwargs)
        except compiler_errors() as error:
            raise InputError(
                f"torch.compile cannot compile the model ({one_line(error)})."
            ) from None
        if not has_compiled_a_graph():
            raise InputError(
                "torch.compile made no graph of the model, so this would change nothing. Is "
                "TORCHDYNAMO_DISABLE or TORCH_COMPILE_DISABLE set?"
            )
        return output


def _call(model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return model(*args, **kwargs)

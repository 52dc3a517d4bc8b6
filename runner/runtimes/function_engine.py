"""The user's own runtime: a function from a model and example inputs to a callable."""

import copy
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from runner.analysis.errors import InputError, one_line
from runner.analysis.numerics.state import random_state_kept
from runner.analysis.tensors.walking import leaves
from runner.rewriting.names import resolve
from runner.runtimes.exporting import Form, TensorsOnly, TorchCall
from runner.runtimes.interface import Engine, Tensors


class UsersFunction(Engine):
    """The function is called again for a shape on which its callable raises."""

    title = "The runtime"

    def __init__(self, name: str, call: TorchCall) -> None:
        self.name, self._model, self._call = name, call.model, Form.of((call.args, call.kwargs))
        self.inputs = dict.fromkeys(call.inputs, ())
        self._is_plain = not call.kwargs and all(isinstance(x, Tensor) for x in call.args)
        self._function = resolve(name, "runtime")
        self._loaded: dict[object, Callable[..., Any]] = {}

    def compute(self, inputs: Tensors) -> Sequence[Any]:
        shapes, given = tuple(x.shape for x in inputs.values()), tuple(inputs.values())
        if shapes not in self._loaded and self._loaded:
            with suppress(Exception):
                return self._outputs(next(iter(self._loaded.values())), given)
        if shapes not in self._loaded:
            self._loaded[shapes] = self._load(given)
        return self._outputs(self._loaded[shapes], given)

    def _load(self, examples: tuple[Tensor, ...]) -> Callable[..., Any]:
        with random_state_kept(), torch.inference_mode(False), torch.no_grad():
            model = copy.deepcopy(self._model).cpu()
            if not self._is_plain:
                model = TensorsOnly(model, None, self._call, list(self.inputs))
            try:
                loaded = self._function(model, tuple(x.clone() for x in examples))
            except Exception as error:
                raise InputError(f"The runtime {self.name} raised {one_line(error)}.") from None
        if not callable(loaded):
            raise InputError(
                f"The runtime {self.name} returned {type(loaded).__name__}. It must take a model "
                "and a tuple of example inputs, and return a callable that takes such inputs."
            )
        return loaded  # type: ignore[no-any-return]

    def _outputs(self, loaded: Callable[..., Any], given: tuple[Tensor, ...]) -> list[Any]:
        returned = loaded(*given)
        found = [x for x in leaves(returned) if isinstance(x, Tensor | np.ndarray)]
        if not found:
            raise TypeError(f"it gave {type(returned).__name__}, and no tensors or arrays")
        return [torch.as_tensor(x).clone() for x in found]  # a runtime may reuse its buffers

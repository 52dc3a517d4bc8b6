"""A model that the user's code compiles with TorchScript, where no hook of ours runs."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from runner.instrument.spec import RunSpec
from runner.rewriting.replacements import replacements_in, without_counting
from runner.rewriting.swaps import Swaps


class Scripting:
    def __init__(self, swaps: Swaps, spec: RunSpec) -> None:
        self._swaps, self._spec = swaps, spec
        self._classes_run: set[str] = set()
        self._swapped: weakref.WeakKeyDictionary[nn.Module, list[Any]] = weakref.WeakKeyDictionary()

    def script(
        self, adopt: Callable[[nn.Module], nn.Module], native: Any, obj: Any, *args: Any, **kw: Any
    ) -> Any:
        """Swaps its modules first. The hooks that count their calls cannot be compiled."""
        if not isinstance(obj, nn.Module) or isinstance(obj, torch.jit.ScriptModule):
            return native(obj, *args, **kw)
        model = adopt(obj)
        found = list(replacements_in(model))
        with without_counting(model):
            scripted = native(model, *args, **kw)
        self._swapped[scripted] = [(rewrite, place) for rewrite, place, _ in found]
        return scripted

    def is_swapped(self, model: nn.Module) -> bool:
        """For a model's first call. Refuses a compiled copy that has an original function."""
        if not isinstance(model, torch.jit.ScriptModule):
            self._classes_run.add(type(model).__name__)
            return False
        traced = isinstance(model, torch.jit._trace.TopLevelTracedModule)  # under the rewrites
        is_a_copy = getattr(model, "original_name", None) in self._classes_run
        for swap in self._swaps.all:
            for rewrite, place in self._swapped.get(model, ()):
                if rewrite == swap.rewrite:
                    self._swaps.count(swap, place)
            op = f"aten::{getattr(swap.target, '__name__', '')}("
            if is_a_copy and not (traced or swap.is_loss or swap.is_module):
                if swap.is_python or op in str(model.inlined_graph):
                    self._spec.refuse(
                        f"The code runs a TorchScript copy of its model, which has the original "
                        f"{swap.rewrite.target}. PYTORCH_JIT=0 runs scripted code as Python."
                    )
        return model in self._swapped

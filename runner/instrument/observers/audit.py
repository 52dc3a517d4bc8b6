"""Checking that the original op does not run where the variant should have replaced it.

A torch function is swapped while a model runs. This looks at the script's own lines in between.
`graphs.py` checks the graphs and quantized layers that a model is made of.
"""

import weakref
from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from runner.analysis.tensors.torch_internals import is_making_a_graph, modes_off
from runner.analysis.tensors.walking import leaves, tensors_in
from runner.instrument.events import Call, Observer
from runner.instrument.spec import FIRST_STEPS, RunSpec
from runner.patches import patch
from runner.rewriting.in_force import inside_the_model
from runner.rewriting.resolved import Swap

_CALLS_FOLLOWED, _OPS_FOLLOWED = 4, 2000


class SwapAudit(Observer):
    @classmethod
    def is_wanted(cls, spec: RunSpec) -> bool:
        return bool(spec.rewrites or spec.shadow) and not (spec.sampling or spec.lockstep)

    def start(self) -> None:
        self._swaps, self._holders = self.tap.swaps, self.tap.swapper.holders
        self._calls: weakref.WeakKeyDictionary[nn.Module, Counter[bool]] = (
            weakref.WeakKeyDictionary()
        )
        self._part: weakref.ref[nn.Module] | None = None
        """The last part of a model that the script called by itself."""
        self._flow: dict[int, tuple[weakref.ref[Tensor], frozenset[Swap]]] = {}
        """What was computed from its output, each with the swaps whose original it came through."""
        self._ops = 0
        self._between: set[tuple[Swap, str]] = set()
        """Each swap whose original ran between two layers, and each forward that was bypassed."""
        self._after: set[tuple[Swap, str]] = set()
        """The same, where it ran on a layer's output."""
        if not (self.spec.runtime or self.spec.shadow):
            patch("torch:save", partial(self._saving, "torch.save"))
            patch("torch.onnx:export", partial(self._saving, "torch.onnx.export"))
            patch("torch.export:export", partial(self._saving, "torch.export"))

    def before_call(self, call: Call) -> None:
        self.tap.ops.listen(self._follow, on=False)
        self.tap.ops.listen(self._see_in_training, on=False)
        if swaps := self._came_through(call.inputs):
            first, second = self._above_the_part(), list(self._holders.above(call.module))
            if shared := [module for module in first if module in second]:
                bypassed = {*first, *second} - {*shared[1:]}
                self._between |= {(s, self._swaps.place_of(m)) for s in swaps for m in bypassed}
        self._part, self._flow = None, {}

    def after_call(self, call: Call, outputs: Sequence[Tensor]) -> None:
        if not self._swaps.by_function or inside_the_model() or is_making_a_graph():
            return
        gradients = torch.is_grad_enabled()
        calls = self._calls.setdefault(call.module, Counter())
        calls[gradients] += 1
        if calls[gradients] > _CALLS_FOLLOWED:
            return
        self.tap.ops.listen(self._see_in_training, on=gradients and self.tap.steps < FIRST_STEPS)
        if next(self._holders.above(call.module), None) is not None:
            self._part, self._ops = weakref.ref(call.module), 0
            self._flow = {id(x): (weakref.ref(x), frozenset()) for x in outputs}
            self.tap.ops.listen(self._follow)

    def at_exit(self) -> None:
        for swap, place in self._between:
            if swap.fired[place]:
                self.spec.refuse(
                    f"The code also runs its model's layers one by one, with the original "
                    f"{swap.rewrite.target} between them, where the forward has the rewrite. So "
                    "its score may not be the variant's. Call the model, or move those lines into "
                    "a method of it."
                )
            if swap.covers([place]):
                self._swaps.note_missed("op_between_parts", swap.rewrite.target)
        for swap, place in self._after:
            if swap.fired[place]:
                self._swaps.note_missed("op_after_part", swap.rewrite.target)

    def _follow(self, function: Any, args: Any, kwargs: Any, result: Any) -> None:
        self._ops += 1
        given = tensors_in((args, kwargs)) if self._ops <= _OPS_FOLLOWED else []
        if not (given := [tensor for tensor in given if self._origin(tensor) is not None]):
            return
        unswapped = self._unswapped(function)
        for holder in self._above_the_part()[:1] if unswapped else ():
            self._after |= {(swap, self._swaps.place_of(holder)) for swap in unswapped}
        through = self._came_through(given).union(unswapped)
        with modes_off():
            for tensor in tensors_in(result):
                if tensor.is_floating_point():  # a token that was sampled is data again
                    self._flow[id(tensor)] = weakref.ref(tensor), through

    def _above_the_part(self) -> list[nn.Module]:
        part = self._part() if self._part else None
        return [] if part is None else list(self._holders.above(part))

    def _origin(self, tensor: Tensor) -> frozenset[Swap] | None:
        known, through = self._flow.get(id(tensor), (None, None))
        return through if known and known() is tensor else None

    def _came_through(self, tensors: Sequence[Tensor]) -> frozenset[Swap]:
        return frozenset(swap for x in tensors for swap in self._origin(x) or ())

    def _unswapped(self, function: Any) -> list[Swap]:
        outside = not (inside_the_model() or self._swaps.paused)
        swaps = self._swaps.by_function.get(function, ()) if outside else ()
        return [swap for swap in swaps if swap.applies_now()]

    def _see_in_training(self, function: Any, args: Any, kwargs: Any, _: Any) -> None:
        for swap in self._unswapped(function):
            if any(x.grad_fn for x in tensors_in((args, kwargs))):
                self._swaps.note_missed("op_outside_model", swap.rewrite.target)

    def _saving(self, name: str, native: Any, /, *args: Any, **kwargs: Any) -> Any:
        """A model that is saved or exported does not take a function swap with it."""
        saved = args[0] if args else list(kwargs.values())
        functions = [swap for swap in self._swaps.all if not (swap.is_module or swap.is_loss)]
        if functions and any(isinstance(leaf, nn.Module) for leaf in leaves(saved)):
            self.tap.note("saved_without_swap", name, str(functions[0].rewrite))
        return native(*args, **kwargs)

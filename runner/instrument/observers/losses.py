"""Keeping a rewritten loss from computing the score.

Without gradients the original loss runs. But a script may print its training loss, or evaluate
with gradients on. So the rewrite's output gets the original's value, and keeps its own gradient.
That leaves training as it is only where the objective is linear in the loss, which the first
backward pass shows.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from runner.analysis.numerics.difference import ROOT
from runner.analysis.numerics.state import random_state_kept
from runner.analysis.tensors.walking import tensors_in
from runner.instrument.events import Call, Observer
from runner.rewriting.in_force import OUTSIDE, running
from runner.rewriting.resolved import Swap
from runner.rewriting.swaps import Computation

_LINEAR = (
    "Add", "Sub", "Neg", "Mean", "Sum", "Stack", "Cat", "Clone", "View", "Squeeze", "Unsqueeze",
    "ToCopy", "Alias", "_DDPSink",
)  # fmt: skip


class LossValues(Observer):
    def start(self) -> None:
        self.tap.swapper.after_rewrite = self._after_rewrite
        self._linear: dict[Swap, bool] = {}
        self._undecided: dict[Any, Swap] = {}
        """By their outputs' nodes in the graph."""
        self._scalars: dict[int, tuple[Swap, Tensor]] = {}
        self._at_the_root = False
        self._own_values: set[Swap] = set()
        """The losses whose last value was the rewrite's."""
        self._surely_scores = self._evaluated = False

    def _after_rewrite(self, swap: Swap, place: str, output: Any, original: Computation) -> Any:
        when = swap.rewrite.when
        scalar = isinstance(output, Tensor) and output.ndim == 0 and output.is_floating_point()
        if scalar and when is None and not swap.is_loss:
            swap.is_loss = place == OUTSIDE
            self._scalars[id(output)] = swap, output
        if not swap.is_loss:
            self._at_the_root |= place == ROOT
            self._surely_scores |= (
                place == OUTSIDE and isinstance(output, float) and not torch.is_grad_enabled()
            )
            return output
        if when in ("always", "no_grad"):
            self._surely_scores = True
            return output
        if not any(tensor.requires_grad for tensor in tensors_in(output)):
            return NotImplemented
        if self._linear.get(swap) and isinstance(output, Tensor):
            with torch.no_grad(), random_state_kept():
                value = original()
            if isinstance(value, Tensor) and value.shape == output.shape:
                self._own_values.discard(swap)
                return value.to(output.dtype) + (output - output.detach())
        self._own_values.add(swap)
        if swap not in self._linear and isinstance(output, Tensor) and len(self._undecided) < 64:
            self._undecided[output.grad_fn] = swap
        return output

    def before_call(self, call: Call) -> None:
        self._evaluated |= bool(self.tap.steps) and not torch.is_grad_enabled()
        for swap in running.swaps:  # the original would run the model a second time
            self._linear[swap] = False
        self._scalars.clear()
        self._at_the_root = False

    def after_call(self, call: Call, outputs: Sequence[Tensor]) -> None:
        for output in outputs:
            if id(output) in self._scalars:
                self._scalars[id(output)][0].is_loss = True
            elif output.ndim == 0 and self._at_the_root and not torch.is_grad_enabled():
                self._surely_scores = True  # the op may be part of a loss that is written out

    def before_backward(self, roots: Sequence[Tensor], *, keeps_graph: bool) -> None:
        for node, linear in _paths(roots, self._undecided) if self._undecided else ():
            swap = self._undecided[node]
            self._linear[swap] = self._linear.get(swap, True) and linear
        self._undecided.clear()

    def report(self, *, ended: bool) -> dict[str, Any]:
        may_score = self._surely_scores or (bool(self._own_values) and not self._evaluated)
        return {"rewrite_may_score": may_score}


def _paths(roots: Sequence[Tensor], ends: Any) -> Iterator[tuple[Any, bool]]:
    """Each of the `ends` that the roots depend on, and whether they do so linearly."""
    waiting = [(root.grad_fn, True) for root in roots if root.grad_fn]
    seen = set(waiting)
    while waiting:
        node, linear = waiting.pop()
        if node in ends:
            yield node, linear
            continue
        inputs, name = [before for before, _ in node.next_functions], node.name()
        by_a_constant = name.startswith("Mul") or (name.startswith("Div") and inputs[0] is not None)
        kind = name.partition("Backward")[0]
        linear &= kind in _LINEAR or (by_a_constant and sum(n is not None for n in inputs) == 1)
        new = {(before, linear) for before in inputs if before is not None} - seen
        seen |= new
        waiting += new

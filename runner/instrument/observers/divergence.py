"""Whether a process's training has diverged, by its weights, losses and outputs.

Nothing here waits for the device until the run has ended.
"""

import itertools
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from runner.analysis.report.run_notes import worded
from runner.analysis.tensors.values import stored_parts
from runner.instrument.events import Call, Observer

_OVERFLOWS_IN_A_ROW = 10
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_Checks = tuple[list[str], Tensor]
"""The names of a model's weights, and for each whether it is not finite."""


class Divergence(Observer):
    def start(self) -> None:
        self._losses: deque[Tensor] = deque(maxlen=_OVERFLOWS_IN_A_ROW)
        self._scaled = self._evaluating = False
        self._unscaled: Sequence[Tensor] | None = None
        self._last_outputs: Sequence[Tensor] = ()
        """Of a forward pass with gradients that no backward pass has followed."""
        self._nan_outputs: Tensor | None = None
        """In the last stretch of evaluation."""
        self._masks: WeakKeyDictionary[nn.Module, dict[str, Tensor]] = WeakKeyDictionary()
        """For each weight, whether it had infinite values from the start."""
        self._earlier_weights: list[_Checks] = []

    def forked(self) -> None:
        self.start()

    def new_model(self, model: nn.Module, weights_before_swaps: set[Tensor]) -> None:
        """The earlier ones are looked at now, so that they need not be kept alive."""
        self._earlier_weights += self._check_weights()
        self._masks[model] = {name: weight.isinf().any() for name, weight in _weights(model)}

    def after_capture(self) -> None:
        """The calls that warmed up may have been given any memory as their input."""
        self._nan_outputs, self._last_outputs = None, ()

    def after_call(self, call: Call, outputs: Sequence[Tensor]) -> None:
        floats = [output.detach() for output in outputs if output.is_floating_point()]
        if torch.is_grad_enabled() and call.module.training:
            self._last_outputs = floats
            return
        if not self._evaluating:
            self._evaluating, self._nan_outputs = True, None
        for output in floats:
            found, before = output.isnan().any(), self._nan_outputs
            self._nan_outputs = found if before is None else before | found.to(before.device)

    def before_scaling(self, losses: Sequence[Tensor]) -> None:
        self._unscaled = [loss.detach() for loss in losses]

    def before_backward(self, roots: Sequence[Tensor], *, keeps_graph: bool) -> None:
        self._scaled, self._evaluating = self._unscaled is not None, False
        self._losses.extend(root.detach() for root in self._unscaled or roots if root.numel() == 1)
        self._unscaled, self._last_outputs, self._earlier_weights = None, (), []

    def report(self, *, ended: bool) -> dict[str, Any]:
        with suppress(RuntimeError):  # a device that has failed cannot be asked
            return {"diverged": self._how() if ended else None}
        return {}

    def _how(self) -> str | None:
        losses = list(self._losses)[0 if self._scaled else -1 :]
        for names, failed in (*self._check_weights(), *self._earlier_weights):
            if name := next(itertools.compress(names, failed.tolist()), None):
                return worded("weights_not_finite", name)
        if losses and not any(loss.isfinite() for loss in losses):
            return worded("loss_not_finite", losses[-1].item())
        if self._nan_outputs is not None and self._nan_outputs:
            return worded("scored_on_nan")
        if any(output.isnan().any() for output in self._last_outputs):
            return worded("ended_on_nan")
        return None

    def _check_weights(self) -> Iterator[_Checks]:
        for model in self.tap.in_use:
            names, failed, masks = [], [], self._masks.get(model, {})
            for name, weight in _weights(model):
                infinite = weight.isinf().any()
                is_mask = masks[name].to(infinite.device) if name in masks else infinite & False
                names.append(name)
                failed.append(weight.isnan().any() | (infinite & ~is_mask))
            if failed:
                yield names, torch.stack([one.to(failed[0].device) for one in failed])


def _weights(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    for name, weight in model.named_parameters():
        yield from ((name, part) for part in stored_parts(weight) if part.dtype in _FLOATS)

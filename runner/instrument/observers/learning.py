"""What shows whether a run learnt: its training loss, and the number of classes that it scores.

Nothing here waits for the device until the run has ended.
"""

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from runner.instrument.events import Call, Observer

_MOST_POINTS = 40


class Learning(Observer):
    def start(self) -> None:
        self._losses: dict[int, Tensor] = {}
        """By the number of the backward pass, at every `_stride`th."""
        self._stride = 1
        self._unscaled: Sequence[Tensor] = ()
        self._classes: int | None = None

    def forked(self) -> None:
        self.start()

    def after_call(self, call: Call, outputs: Sequence[Tensor]) -> None:
        if not call.module.training:
            is_logits = len(outputs) == 1 and outputs[0].dim() == 2 and not outputs[0].is_nested
            self._classes = outputs[0].shape[1] if is_logits else None

    def before_scaling(self, losses: Sequence[Tensor]) -> None:
        self._unscaled = [loss.detach() for loss in losses]

    def before_backward(self, roots: Sequence[Tensor], *, keeps_graph: bool) -> None:
        losses, self._unscaled = self._unscaled or roots, ()
        if (self.tap.steps - 1) % self._stride or len(losses) != 1:
            return
        if type(losses[0]) is Tensor and losses[0].numel() == 1:
            self._losses[self.tap.steps] = losses[0].detach().reshape(()).clone()
        if len(self._losses) > _MOST_POINTS:
            self._stride *= 2
            self._losses = {n: x for n, x in self._losses.items() if (n - 1) % self._stride == 0}

    def report(self, *, ended: bool) -> dict[str, Any]:
        curve = []
        if ended and (losses := list(self._losses.values())):
            with suppress(RuntimeError):  # a device that has failed cannot be asked
                values = torch.stack([x.float().to(losses[0].device) for x in losses]).tolist()
                points = zip(self._losses, values, strict=True)
                curve = [(step, loss) for step, loss in points if math.isfinite(loss)]
        return {"loss_curve": curve, "classes": self._classes}

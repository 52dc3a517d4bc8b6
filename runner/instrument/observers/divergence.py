"""Whether a process's training has diverged, by its weights, losses and outputs.

Nothing here waits for the device until it is asked.
"""

import weakref
from collections import deque
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

_OVERFLOWS_IN_A_ROW = 10


class Health:
    def __init__(self) -> None:
        self._losses: deque[Tensor] = deque(maxlen=_OVERFLOWS_IN_A_ROW)
        self._scaled = False
        self._unscaled: Sequence[Tensor] | None = None
        self._last_outputs: Sequence[Tensor] = ()
        """Of a forward pass with gradients that no backward pass has followed."""
        self._nan_outputs: Tensor | None = None
        """In the last stretch of evaluation."""
        self._evaluating = False
        self._masks: weakref.WeakKeyDictionary[nn.Module, set[str]] = weakref.WeakKeyDictionary()
        self._earlier_weights: str | None = None

    def new_model(self, model: nn.Module, earlier: Sequence[nn.Module]) -> None:
        """The `earlier` ones are looked at now, so that they need not be kept alive."""
        self._earlier_weights = self._earlier_weights or self._bad_weights(earlier)
        self._masks[model] = {name for name, p in _weights(model) if p.isinf().any()}

    def forward(self, outputs: Sequence[Tensor], *, training: bool) -> None:
        floats = [output.detach() for output in outputs if output.is_floating_point()]
        if training:
            self._last_outputs = floats
            return
        if not self._evaluating:
            self._evaluating, self._nan_outputs = True, None
        for output in floats:
            found, before = output.isnan().any(), self._nan_outputs
            self._nan_outputs = found if before is None else before | found.to(before.device)

    def scaling(self, losses: Sequence[Tensor]) -> None:
        self._unscaled = [loss.detach() for loss in losses]

    def backward(self, roots: Sequence[Tensor]) -> None:
        self._scaled, self._evaluating = self._unscaled is not None, False
        self._losses.extend(root.detach() for root in self._unscaled or roots if root.numel() == 1)
        self._unscaled, self._last_outputs, self._earlier_weights = None, (), None

    def diverged(self, models: Sequence[nn.Module]) -> str | None:
        losses = list(self._losses)[0 if self._scaled else -1 :]
        if name := self._bad_weights(models) or self._earlier_weights:
            return f"It ended on weights that are not finite, such as {name}."
        if losses and not any(loss.isfinite() for loss in losses):
            return f"It ended on a loss of {losses[-1].item()}."
        if self._nan_outputs is not None and self._nan_outputs:
            return "It was scored on outputs that hold NaN."
        if any(output.isnan().any() for output in self._last_outputs):
            return "It ended on outputs that hold NaN."
        return None

    def _bad_weights(self, models: Sequence[nn.Module]) -> str | None:
        for model in models:
            for name, weight in _weights(model):
                masks = name in self._masks.get(model, ())
                if weight.isnan().any() if masks else not weight.isfinite().all():
                    return name
        return None


def _weights(model: nn.Module) -> list[tuple[str, Tensor]]:
    named = ((n, getattr(p, "_local_tensor", p)) for n, p in model.named_parameters())
    return [
        (name, weight.detach())
        for name, weight in named
        if not (is_lazy(weight) or weight.is_meta)
        and weight.dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64)
    ]

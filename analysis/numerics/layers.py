"""Recording each layer's output, to show how a difference grows through a model."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import takewhile
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..tensors.distances import finite, relative_error
from ..tensors.torch_internals import modes_off
from ..tensors.values import dense
from ..tensors.walking import tensors_in
from .difference import ROOT, Difference, Layer

_VALUES_KEPT = 1 << 13
Activations = dict[str, "Sketch"]


class Sketch:
    """A layer's values from all of its calls, in little memory.

    Rows of them are summed with random weights. That keeps a relative error, wherever it lies. And
    four calls on a clip each line up with one call on all four.
    """

    def __init__(self) -> None:
        self.count = 0
        self.values = torch.zeros(_VALUES_KEPT, dtype=torch.float64)

    def add(self, tensor: Tensor) -> None:
        for part in dense(tensor).flatten().split(1 << 18):
            first, offset = divmod(self.count, _VALUES_KEPT)
            self.count += len(part)
            rows = F.pad(part.double(), (offset, -self.count % _VALUES_KEPT)).view(-1, _VALUES_KEPT)
            turns = torch.arange(first, first + len(rows), dtype=torch.float64) ** 2
            self.values += (turns * math.sqrt(2)).cos() @ rows


@contextmanager
def watching(model: nn.Module) -> Iterator[Activations]:
    """Each module's output meanwhile, in the order in which they first end."""
    found: Activations = {}

    def keep(name: str, *hooked: Any) -> None:
        with modes_off(), torch.autocast("cpu", enabled=False):
            for first in tensors_in(hooked[-1])[:1]:
                if first.layout == torch.strided and not first.is_nested:
                    found.setdefault(name, Sketch()).add(first)

    hooks = []
    for name, module in model.named_modules():
        if not isinstance(module, nn.Sequential | torch.jit.ScriptModule) or not name:
            hooks.append(module.register_forward_hook(partial(keep, name or ROOT)))
    try:
        yield found
    finally:
        for hook in hooks:
            hook.remove()


def errors(reference: Activations, candidate: Activations) -> list[Layer]:
    """Of each layer that both have, with as many values."""
    return [
        Layer(name, finite(relative_error(old.values, candidate[name].values)))
        for name, old in reference.items()
        if name in candidate and candidate[name].count == old.count
    ]


def with_layers(found: Difference, each_mode: Sequence[Sequence[Layer]]) -> Difference:
    """With the first of these that shows any difference."""
    layers = next((own for own in each_mode if any(one.relative != 0 for one in own)), [])
    equal = tuple(layer.name for layer in takewhile(lambda layer: layer.relative == 0, layers))
    return replace(found, equal_layers=equal, layers=tuple(layers[len(equal) :]))

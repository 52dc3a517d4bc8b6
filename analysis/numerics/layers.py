"""How a difference grows on its way through a model."""

import math
from collections import defaultdict
from collections.abc import Callable
from itertools import dropwhile
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from .difference import ROOT, Layer
from .pair import relative_error

_VALUES_KEPT = 1 << 20


def activations(model: nn.Module, run: Callable[[], Any]) -> dict[str, Tensor]:
    """Each module's output during `run`, in the order in which they first end."""
    outputs = defaultdict(list)

    def keeper(name: str) -> Callable[..., None]:
        def keep(_: nn.Module, __: Any, output: Any) -> None:
            with torch._C.DisableTorchFunction():
                first = next(
                    (leaf for leaf in tree_leaves(output) if isinstance(leaf, Tensor)), None
                )
                if first is not None:
                    outputs[name].append(
                        first.detach().flatten()[:_VALUES_KEPT].to("cpu", copy=True)
                    )

        return keep

    hooks = [
        module.register_forward_hook(keeper(name or ROOT))
        for name, module in model.named_modules()
        if not isinstance(module, nn.Sequential | torch.jit.ScriptModule) or not name
    ]
    try:
        run()
    finally:
        for hook in hooks:
            hook.remove()
    # Joined, four calls on a clip each line up with one call on all four.
    return {name: torch.cat(parts) for name, parts in outputs.items()}


def growth(reference: dict[str, Tensor], candidate: dict[str, Tensor]) -> tuple[Layer, ...]:
    """From the first module whose output differs."""
    errors = (
        (name, relative_error(old, candidate[name]))
        for name, old in reference.items()
        if name in candidate and candidate[name].shape == old.shape
    )
    after = dropwhile(lambda item: item[1] == 0, errors)
    return tuple(Layer(name, error if math.isfinite(error) else None) for name, error in after)

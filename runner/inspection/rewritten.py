"""A model together with its rewrites, as one module."""

import sys
from collections.abc import Sequence
from typing import Any

from torch import nn

from runner.analysis.numerics.difference import ROOT
from runner.analysis.numerics.state import copy_module
from runner.rewriting.rewrite import Rewrite
from runner.rewriting.swaps import Swaps

_KEPT_WHOLE = "runner.models.rewrites.whole.KeptWhole"
_HANDWRITTEN = {"runner.models.layers.L2Norm": "runner.models.rewrites.l2norm.Fused"}


def keeping_whole(
    model: nn.Module, classes: Sequence[str], *, handwritten: bool = True
) -> tuple[list[Rewrite], list[str]]:
    """Rewrites that keep these classes one node each; and those of them that the model lacks."""
    kinds = {f"{type(m).__module__}.{type(m).__qualname__}": type(m) for m in model.modules()}
    rewrites, absent = [], []
    for name in classes:
        exported = getattr(sys.modules.get(name.rpartition(".")[0]), name.rpartition(".")[2], None)
        named = [
            full
            for full, kind in kinds.items()
            if kind is exported
            or f".{full}".endswith(f".{name}")
            or (kind.__module__ == "__main__" and name.endswith(f".{kind.__name__}"))
        ]
        absent += [] if named else [name]
        for full in named:
            own = _HANDWRITTEN.get(full, _KEPT_WHOLE) if handwritten else _KEPT_WHOLE
            rewrites.append(Rewrite(own, module=full))
    return rewrites, absent


class Rewritten(nn.Module):
    """A copy of `model`, whose forward runs with the rewrites in force."""

    def __init__(self, model: nn.Module, rewrites: Sequence[Rewrite], method: str = "") -> None:
        """With a `method`, that is called in place of the model itself."""
        super().__init__()
        self._method = method
        self.swaps = Swaps(rewrites)
        # A replacement may be made by changing the old module's weights.
        swapped = {
            weight
            for swap in self.swaps.all
            for name, module in model.named_modules(remove_duplicate=False)
            if swap.is_module and isinstance(module, swap.target) and swap.covers([name or ROOT])
            for weight in module.parameters()
        }
        shared = [weight for weight in model.parameters() if weight not in swapped]
        self.model = self.swaps.adopt(copy_module(model, shared))

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        with self.swaps:
            return getattr(self.model, self._method or "__call__")(*args, **kwargs)

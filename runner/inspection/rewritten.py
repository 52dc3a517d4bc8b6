"""A model together with its rewrites, as one module."""

from collections.abc import Sequence
from typing import Any

from torch import nn

from runner.analysis.numerics.difference import ROOT
from runner.analysis.numerics.state import copy_module
from runner.rewriting.rewrite import Rewrite
from runner.rewriting.swaps import Swaps


class Rewritten(nn.Module):
    """A copy of `model`, whose forward runs with the rewrites in force."""

    def __init__(self, model: nn.Module, rewrites: Sequence[Rewrite]) -> None:
        super().__init__()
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
            return self.model(*args, **kwargs)

"""A model together with its rewrites, as one module."""

from collections.abc import Sequence
from typing import Any

from torch import nn

from runner.analysis.numerics.state import copy_module
from runner.rewriting.rewrite import Rewrite
from runner.rewriting.swaps import Swaps


class Rewritten(nn.Module):
    """A copy of `model`, whose forward runs with the rewrites in force."""

    def __init__(self, model: nn.Module, rewrites: Sequence[Rewrite]) -> None:
        super().__init__()
        self.swaps = Swaps(rewrites)
        classes = tuple(swap.target for swap in self.swaps.all if swap.is_module)
        # A replacement may be made by changing the old module's weights.
        swapped = {w for m in model.modules() if isinstance(m, classes) for w in m.parameters()}
        shared = [weight for weight in model.parameters() if weight not in swapped]
        self.model = self.swaps.adopt(copy_module(model, shared))

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        with self.swaps:
            return self.model(*args, **kwargs)

"""A module that stands in for another, marked by the hook that counts its calls."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from torch import nn

from runner.analysis.tensors.torch_internals import pre_hooks
from runner.rewriting.constructing import factory_for
from runner.rewriting.in_force import OUTSIDE, current
from runner.rewriting.modules import build_replacement
from runner.rewriting.places import names_of, set_names
from runner.rewriting.resolved import Swap
from runner.rewriting.rewrite import Rewrite


@dataclass(frozen=True)
class _Count:
    """The hook on a replacement module. Scripts copy and pickle models, so it is plain data."""

    rewrite: Rewrite
    place: str

    def __call__(self, module: nn.Module, *_: Any) -> None:
        if (swaps := current()) and not isinstance(module, _Either):
            for swap in swaps.all:
                if swap.rewrite is self.rewrite or swap.rewrite == self.rewrite:
                    swaps.count(swap, self.place)


class _Either(nn.Module):
    """Stands for a module whose rewrite is in force only with gradients, or only without."""

    def __init__(self, old: nn.Module, new: nn.Module, rewrite: Rewrite, place: str) -> None:
        super().__init__()
        self.old, self.new, self._rewrite, self._place = old, new, rewrite, place
        self.training = old.training

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        old, new = (functools.partial(module, *args, **kwargs) for module in (self.old, self.new))
        swaps, output = current(), NotImplemented
        for swap in swaps.all if swaps else ():
            if swaps and swap.rewrite == self._rewrite and swap.applies_now():
                output = swaps.fire(swap, self._place, new, old)
        return old() if output is NotImplemented else output


def replacement_for(swap: Swap, old: nn.Module, place: str, model: nn.Module) -> nn.Module | None:
    factory = factory_for(swap.replacement, old)
    new = build_replacement(old, factory, swap.rewrite.replacement, model)
    if new is None:
        return None
    may_be_a_loss = swap.is_loss or place == OUTSIDE
    if (swap.rewrite.when or ("grad" if may_be_a_loss else "always")) != "always":
        new = _Either(old, new, swap.rewrite, str(place))
    for name, value in vars(old).items():  # such as fc.in_features
        if isinstance(value, int | float | str | tuple) and not hasattr(new, name):
            setattr(new, name, value)
    set_names(new, names_of(old))
    return new


def count_calls(replacement: nn.Module, rewrite: Rewrite, place: str) -> None:
    replacement.register_forward_pre_hook(_Count(rewrite, str(place)))


def is_replacement(module: nn.Module, rewrite: Rewrite) -> bool:
    hooks = pre_hooks(module).values()
    return any(isinstance(hook, _Count) and hook.rewrite == rewrite for hook in hooks)


def replacements_in(model: nn.Module) -> Iterator[tuple[Rewrite, str, nn.Module]]:
    for module in model.modules():
        for hook in pre_hooks(module).values():
            if isinstance(hook, _Count):
                yield hook.rewrite, hook.place, module


@contextmanager
def without_counting(model: nn.Module) -> Iterator[None]:
    hooks = [pre_hooks(module) for module in model.modules()]
    ours = [(h, key, hook) for h in hooks for key, hook in h.items() if isinstance(hook, _Count)]
    for held, key, _ in ours:
        del held[key]
    try:
        yield
    finally:
        for held, key, hook in ours:
            held[key] = hook

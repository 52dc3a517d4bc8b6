"""A rewrite whose names have been looked up, and the count of its calls."""

import functools
import gc
import inspect
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any

import torch
from torch import nn

from runner.analysis.errors import InputError
from runner.analysis.numerics.state import random_state_kept
from runner.analysis.tensors.torch_internals import is_torch_loss, without_modes
from runner.rewriting.names import resolve
from runner.rewriting.places import is_named, is_within
from runner.rewriting.rewrite import Rewrite
from runner.rewriting.spellings import Function

_LOSS = re.compile(r"(loss(es|_?fn|_?func(tion)?)?|criterion|cross_?entropy\w*|kl_div)$", re.I)


@dataclass(eq=False)
class Swap:
    rewrite: Rewrite
    target: Any = None
    """None until it has been looked up."""
    only_for: type | None = None
    """The class on which an inherited method was named. Its siblings keep theirs."""
    bound_to: object = None
    """The class of a class method, such as an autograd function's `apply`."""
    is_loss: bool = False
    fired: Counter[str] = field(default_factory=Counter)

    def look_up(self) -> None:
        name = self.rewrite.target
        target = resolve(name, "The rewrite's target")
        is_module = is_module_class(target)
        if self.rewrite.either is None and is_module != bool(self.rewrite.module):
            kind, key = ("a module", "module") if is_module else ("not a module", "function")
            raise InputError(f"{name} is {kind}: name it with {key}: in the variant.")
        if isinstance(target, type) and not is_module:
            raise InputError(
                f"{name} is a class but no torch module, and cannot be swapped. Name one of its "
                "methods, such as apply, or make the change in the source and use --against."
            )
        if _has_a_native_alias(target):
            raise InputError(
                f"{name} was given a second name before the swap was made, and this torch has no "
                "way to reach that. Swap a Python function that calls it."
            )
        self.target = target.__func__ if inspect.ismethod(target) else target
        self.bound_to = target.__self__ if inspect.ismethod(target) else None
        path, _, leaf = name.replace(":", ".").rpartition(".")
        if self.is_python and "." in target.__qualname__ and not inspect.ismethod(target):
            owner = resolve(path, "The rewrite's target", of_any_kind=True)
            if isinstance(owner, type) and leaf not in vars(owner):
                inherited = inspect.getattr_static(owner, leaf)
                self.only_for = None if isinstance(inherited, staticmethod) else owner
        self.is_loss = is_loss(target) or (leaf == "forward" and bool(_LOSS.search(path)))

    @functools.cached_property
    def replacement(self) -> Function:
        with random_state_kept(), without_modes():  # a package may run ops as it is imported
            found: Function = resolve(self.rewrite.replacement, "The rewrite's replacement")
            if self.is_module or not is_module_class(found):
                return found
            try:
                module = found()
            except TypeError:
                module = None
        if module is None or module.state_dict():
            raise InputError(
                f"{self.rewrite.replacement} needs arguments or has weights, so it cannot stand "
                f"for the function {self.rewrite.target}. Swap the module that calls it."
            )
        return module  # type: ignore[no-any-return]

    @property
    def is_module(self) -> bool:
        return is_module_class(self.target)

    @property
    def is_python(self) -> bool:
        """A function whose calls torch does not dispatch."""
        if not isinstance(self.target, FunctionType):
            return False
        torchs = str(self.target.__module__).partition(".")[0] == "torch"
        return not (torchs and self.target in _dispatched())

    def takes(self, args: Sequence[Any]) -> bool:
        """Whether a call of a method is one on the class that was named."""
        if self.bound_to is not None:
            first = args[0]
            return first is self.bound_to or self.bound_to in getattr(first, "__mro__", ())
        return not self.only_for or (bool(args) and isinstance(args[0], self.only_for))

    def applies_now(self) -> bool:
        when = self.rewrite.when or ("grad" if self.is_loss else "always")
        return when == "always" or torch.is_grad_enabled() == (when == "grad")

    @functools.cached_property
    def _left_out(self) -> tuple[set[str], list[str]]:
        """Plain names, of which `blame` makes thousands, and globs."""
        globs = [pattern for pattern in self.rewrite.left_out if re.search(r"[*?[]", pattern)]
        return set(self.rewrite.left_out).difference(globs), globs

    def covers(self, scope: Sequence[str]) -> bool:
        """Whether it acts where these modules are running. The innermost is the first."""
        names, globs = self._left_out
        aliases = getattr(scope[0], "known_as", {})
        patterns = (*globs, *(name for name in (scope[0], *aliases) if name in names))
        if any(is_named(scope[0], pattern) for pattern in patterns):
            return False
        patterns = self.rewrite.limited_to
        return self.rewrite.where is None or any(
            is_within(place, pattern) for place in scope for pattern in patterns
        )


def _has_a_native_alias(target: Any) -> bool:
    """For an autograd function's `apply`, from before `give_apply_python_code`."""
    owner = getattr(target, "__self__", None)
    if not (isinstance(owner, type(torch.autograd.Function)) and target.__name__ == "apply"):
        return False
    methods = filter(inspect.isbuiltin, gc.get_referrers(owner))
    return any(method.__name__ == "apply" for method in methods)


def is_module_class(value: object) -> bool:
    return isinstance(value, type) and issubclass(value, nn.Module)


def is_loss(target: Any) -> bool:
    if isinstance(target, type) and is_torch_loss(target):
        return True
    return bool(_LOSS.search(getattr(target, "__name__", "")))


def swaps_a_module(rewrite: Rewrite) -> bool:
    swap = Swap(rewrite)
    swap.look_up()
    return swap.is_module


@functools.cache
def _dispatched() -> set[Function]:
    listed = {f for group in torch.overrides.get_overridable_functions().values() for f in group}
    return listed | {nn.functional.hardsigmoid, nn.functional.hardswish}  # its list lacks these

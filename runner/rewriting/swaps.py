"""A variant's rewrites, in force while a model's forward runs."""

import functools
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from types import FrameType, FunctionType
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack

from runner.analysis.errors import InputError
from runner.analysis.numerics.difference import ROOT
from runner.rewriting import nested
from runner.rewriting.calling import call_replacement
from runner.rewriting.modules import build_replacement
from runner.rewriting.names import resolve
from runner.rewriting.rewrite import Rewrite
from runner.rewriting.spellings import Function, out_of_reach, spellings

_MODULE_CALL = nn.Module._call_impl.__code__


@dataclass
class _Swap:
    rewrite: Rewrite
    target: Any
    replacement: Function
    fired: Counter[str] = field(default_factory=Counter)

    def covers(self, scope: Sequence[str]) -> bool:
        """Whether `where` matches one of these modules, or one that holds them."""
        where = self.rewrite.where
        if where is None:
            return True
        paths = [name.split(".") for name in scope]
        names = {".".join(path[: end + 1]) for path in paths for end in range(len(path))}
        patterns = [where] if isinstance(where, str) else where
        return any(fnmatchcase(name, pattern) for name in names for pattern in patterns)


@dataclass(frozen=True)
class _Count:
    """The hook on a replacement module. Scripts copy and pickle models, so it is plain data."""

    rewrite: Rewrite
    place: str

    def __call__(self, *_: Any) -> None:
        if (swaps := active()) and swaps._recomputing is None:
            for swap in swaps._swaps:
                if swap.rewrite == self.rewrite:
                    swap.fired[self.place] += 1


class Swaps(TorchFunctionMode):
    """Swaps modules in `adopt`, and functions inside `with swaps:`. Counts where each fires.

    The baseline runs under one too, with nothing to swap: a mode turns off torch's fused fast
    paths, and both arms must lose them alike.
    """

    def __init__(self, rewrites: Sequence[Rewrite]) -> None:
        super().__init__()
        self._swaps = [_resolved(rewrite) for rewrite in rewrites]
        self._by_function: dict[Function, list[_Swap]] = {}
        self._unreached: dict[Function, _Swap] = {}
        for swap in self._swaps:
            if swap.rewrite.function:
                for spelling in spellings(swap.target):
                    self._by_function.setdefault(spelling, []).append(swap)
                self._unreached |= dict.fromkeys(out_of_reach(swap.target), swap)
        self._names: WeakKeyDictionary[nn.Module, str] = WeakKeyDictionary()
        self.replaced: dict[nn.Module, nn.Module] = {}
        """Each swapped module's replacement."""
        self.before_call: Callable[..., Callable[[], None]] = lambda *_: lambda: None
        """Sees each call before a replacement does. What it returns is called if that fires."""
        self._missed: dict[str, None] = {}
        self._entered: list[Function] = []
        self._recomputing: list[str] | None = None

    def adopt(self, model: nn.Module) -> nn.Module:
        """Swap the model's modules in place, and learn their names. Returns the model to call."""
        for swap in self._swaps:
            if swap.rewrite.module:
                model = self._swap_modules(swap, model, "", model, {})
        self._learn_names(model)
        return model

    def attach(self, model: nn.Module) -> nn.Module:
        """`adopt` for a model whose modules have been swapped already."""
        for rewrite, place, _ in self.replacements_in(model):
            for swap in self._swaps:
                swap.fired.update({place: 0} if swap.rewrite == rewrite else {})
        self._learn_names(model)
        return model

    def _learn_names(self, model: nn.Module) -> None:
        self._names.update({module: name or ROOT for name, module in model.named_modules()})

    def replacements_in(self, model: nn.Module) -> Iterator[tuple[Rewrite, str, nn.Module]]:
        for module in model.modules():
            for hook in module._forward_pre_hooks.values():
                if isinstance(hook, _Count):
                    yield hook.rewrite, hook.place, module

    def knows(self, module: nn.Module) -> bool:
        return module in self._names or module in self.replaced

    @property
    def fired(self) -> dict[str, dict[str, int]]:
        """For each rewrite, how many calls it took in each module."""
        return {swap.rewrite.label: dict(+swap.fired) for swap in self._swaps}

    @property
    def missed(self) -> list[str]:
        """Sentences on what the rewrites could not reach."""
        idle = [
            f"{swap.rewrite.target} was replaced at {place}, but its forward never ran there."
            for swap in self._swaps
            for place, calls in swap.fired.items()
            if not calls
        ]
        return [*self._missed, *idle]

    def count_as(self, other: "Swaps") -> None:
        """Take the counts of the swaps under which this model was trained, as one of a stack."""
        for own, others in zip(self._swaps, other._swaps, strict=True):
            own.fired = others.fired.copy()
        self._missed = dict(other._missed)

    def note_missed(self, sentence: str) -> None:
        if self._swaps:
            self._missed[sentence] = None

    def __torch_function__(
        self, func: Function, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if not self._by_function or (self._entered and self._entered[-1] is func):
            return func(*args, **kwargs)
        if func in self._by_function:
            scope = self._scope()
            for swap in self._by_function[func]:
                if swap.covers(scope):
                    replacement = functools.partial(
                        call_replacement, swap.rewrite, swap.replacement, func
                    )
                    fired = self.before_call(
                        swap.rewrite, scope[0], func, replacement, args, kwargs
                    )
                    output = replacement(*args, **kwargs)
                    if output is not NotImplemented:
                        fired()
                        swap.fired[scope[0]] += self._recomputing is None
                        return output
        elif (unreached := self._unreached.get(func)) and unreached.covers(scope := self._scope()):
            if not any(
                outer in self._unreached or outer in self._by_function for outer in self._entered
            ):
                self.note_missed(
                    f"{func.__name__} in {scope[0]} also computes {unreached.rewrite.target}, and "
                    "the rewrite does not reach it. Give it a rewrite of its own."
                )
        plain = all(
            kind in (torch.Tensor, nn.Parameter) or "Fake" in kind.__name__ for kind in types
        )
        if plain and isinstance(func, FunctionType) and (body := nested.body(func)):
            self._entered.append(func)
            try:
                with self:
                    return body(*args, **kwargs)
            finally:
                self._entered.pop()
        return func(*args, **kwargs)

    def _scope(self) -> list[str]:
        """The names of the modules that are running, innermost first."""
        names = []
        frame: FrameType | None = sys._getframe(1)
        while frame:
            if frame.f_code is _MODULE_CALL and (name := self._names.get(frame.f_locals["self"])):
                names.append(name)
            frame = frame.f_back
        return names + (self._recomputing or []) or [ROOT]

    def _swap_modules(
        self,
        swap: _Swap,
        module: nn.Module,
        name: str,
        model: nn.Module,
        done: dict[nn.Module, nn.Module],
    ) -> nn.Module:
        if module in done:  # one module that is used in two places stays one
            return done[module]
        hooks = module._forward_pre_hooks.values()
        if any(isinstance(hook, _Count) and hook.rewrite == swap.rewrite for hook in hooks):
            return module  # a copy of a model that was swapped before
        if isinstance(module, torch.jit.ScriptModule):
            self.note_missed(f"{name or ROOT} is TorchScript, which no rewrite can reach inside.")
            return module
        for child_name, child in list(module._modules.items()):
            if child is not None:
                path = f"{name}.{child_name}" if name else child_name
                module._modules[child_name] = self._swap_modules(swap, child, path, model, done)
        place, new = name or ROOT, None
        if isinstance(module, swap.target) and swap.covers([place]):
            new = build_replacement(module, swap.replacement, swap.rewrite.replacement, model)
        if new is not None:
            swap.fired[place] += 0
            new.register_forward_pre_hook(_Count(swap.rewrite, place))
            self.replaced[module] = new
        done[module] = module if new is None else new
        return done[module]

    @contextmanager
    def _recompute(self, scope: list[str]) -> Iterator[None]:
        outer, self._recomputing = self._recomputing, scope
        try:
            with self:
                yield
        finally:
            self._recomputing = outer


def active() -> Swaps | None:
    return next((m for m in _get_current_function_mode_stack() if isinstance(m, Swaps)), None)


def _resolved(rewrite: Rewrite) -> _Swap:
    target = resolve(rewrite.target, "The rewrite's target")
    is_module = isinstance(target, type) and issubclass(target, nn.Module)
    if is_module != bool(rewrite.module):
        kind, key = ("a module", "module") if is_module else ("not a module", "function")
        raise InputError(f"{rewrite.target} is {kind}: name it with {key}: in the variant.")
    if isinstance(target, FunctionType) and not target.__module__.startswith("torch"):
        raise InputError(
            f"{rewrite.target} is plain Python, and only torch's functions can be swapped. Name "
            "the torch function that it calls, or with module: the layer that calls it."
        )
    return _Swap(rewrite, target, resolve(rewrite.replacement, "The rewrite's replacement"))


def _keep_in_force(function: Function) -> Function:
    swaps = active()
    if swaps is None:
        return function
    scope = swaps._scope()

    def checkpointed(*args: Any, **kwargs: Any) -> Any:
        if active():
            return function(*args, **kwargs)
        with swaps._recompute(scope):
            return function(*args, **kwargs)

    return checkpointed


def _note_torchscript(name: str) -> None:
    if (swaps := active()) and swaps._by_function:
        swaps.note_missed(
            f"{name} in {swaps._scope()[0]} is TorchScript, which no rewrite can reach inside. "
            "PYTORCH_JIT=0 runs scripted code as Python."
        )


nested.wrap_checkpointed(_keep_in_force)
nested.watch_torchscript(_note_torchscript)

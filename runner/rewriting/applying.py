"""A model that keeps its rewrites: when it is called, copied, saved or exported."""

import functools
import inspect
import os
import threading
import warnings
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from types import FunctionType
from typing import Any, TypeVar, cast

from torch import nn

from runner.analysis.errors import InputError, suggest
from runner.analysis.numerics.state import copy_module
from runner.analysis.tensors.torch_internals import pre_hooks
from runner.cache.origins import is_local
from runner.rewriting.catalogue import EXTRA_VARIANTS
from runner.rewriting.in_force import active
from runner.rewriting.method_names import SCORES, SETS_UP
from runner.rewriting.rewrite import Rewrite, never_fired, rewrite_from_text
from runner.rewriting.rewrite_settings import parse_rewrite
from runner.rewriting.swaps import Swaps
from runner.rewriting.variant_files import read_rewrites

M = TypeVar("M", bound=nn.Module)
Named = str | os.PathLike[str]
_HOLDER = "_seedtrial_rewrites"
_entered = threading.local()


def apply(model: M, variant: Named | Sequence[Named]) -> M:
    """A copy of `model` with a variant's rewrites in it, to train, save or export.

    `variant` is a variant file's path, a built-in variant's name, "OLD=NEW" as for --swap, or a
    list of those. Loading the copy from `torch.save` needs seedtrial and the replacements' modules.
    Raises `ValueError` on bad input.
    """
    if not isinstance(model, nn.Module):
        raise InputError(f"model must be a torch module, not a {type(model).__name__}.")
    named = [variant] if isinstance(variant, str | os.PathLike) else variant
    rewrites = [rewrite for one in named for rewrite in _rewrites_of(one)]
    swaps = Swaps(rewrites)
    copy = swaps.adopt(copy_module(model))
    for swap in (swap for swap in swaps.all if swap.is_module and not swap.fired):
        raise InputError(str(never_fired({swap.rewrite.label: {}}, swaps.missed)))
    if earlier := vars(copy).get(_HOLDER):
        earlier.add(rewrites)
    else:
        vars(copy)[_HOLDER] = _InForce(copy, rewrites)
        kind: Any = type(copy)
        copy.__class__ = _subclass(kind)
    vars(copy)[_HOLDER].hook_parts()
    return cast(M, copy)


def _rewrites_of(variant: Named) -> Sequence[Rewrite]:
    if isinstance(variant, str) and not variant.endswith((".yaml", ".yml")):
        if "=" in variant:
            return [parse_rewrite(rewrite_from_text(variant))]
        folders = EXTRA_VARIANTS.parents[1] / "variant", EXTRA_VARIANTS
        known = {path.stem: path for folder in folders for path in folder.glob("*.yaml")}
        if variant not in known:
            raise InputError(f"There is no built-in variant {variant}. {suggest(variant, known)}")
        return read_rewrites(known[variant])
    return read_rewrites(Path(variant))


class _InForce:
    """Its swaps are made anew after it is copied or loaded."""

    def __init__(self, model: nn.Module, rewrites: Sequence[Rewrite]) -> None:
        self._model, self._rewrites, self._checked = model, list(rewrites), False

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "swaps"}

    @functools.cached_property
    def swaps(self) -> Swaps:
        swaps = Swaps(self._rewrites)
        swaps.attach(self._model)
        return swaps

    def add(self, rewrites: Sequence[Rewrite]) -> None:
        self._rewrites, self._checked = [*self._rewrites, *rewrites], False

    def hook_parts(self) -> None:
        """For code that calls one by itself, as `generate` does an encoder."""
        for part in list(self._model.modules())[1:]:
            if self.enter not in pre_hooks(part).values():
                part.register_forward_pre_hook(self.enter, prepend=True)
                part.register_forward_hook(self.leave, always_call=True)

    def context(self) -> AbstractContextManager[Any]:
        return nullcontext() if active() is self.swaps else self.swaps

    def enter(self, *_: Any) -> None:
        context = self.context()
        vars(_entered).setdefault("stack", []).append(context)
        context.__enter__()

    def leave(self, *_: Any) -> None:
        _entered.stack.pop().__exit__(None, None, None)

    def check_once(self) -> None:
        if not self._checked:
            self._checked = True
            idle = [s.rewrite.label for s in self.swaps.all if not +s.fired and s.applies_now()]
            if idle:
                warnings.warn(f"The rewrite {idle[0]} did not fire in this call.", stacklevel=5)


@functools.cache
def _subclass(kind: Any) -> Any:
    """Its forward and its own public methods run with the rewrites in force."""

    def in_force(method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def wrapped(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if (holder := vars(self).get(_HOLDER)) is None:  # a slice of a Sequential
                return method(self, *args, **kwargs)
            with holder.context():
                output = method(self, *args, **kwargs)
            if method.__name__ == "forward":
                holder.check_once()
            return output

        return wrapped

    def reduced(self: nn.Module, _: int) -> Any:
        return _empty, (kind,), self.__getstate__()

    methods = {name: in_force(getattr(kind, name)) for name in _computing_methods(kind)}
    names = {"__module__": kind.__module__, "__qualname__": kind.__qualname__}
    return type(kind)(kind.__name__, (kind,), methods | names | {"__reduce_ex__": reduced})


def _empty(kind: Any) -> Any:
    return object.__new__(_subclass(kind))


def _computing_methods(kind: type[nn.Module]) -> set[str]:
    own = {name for base in kind.__mro__ if _is_users_class(base) for name in vars(base)}
    plain = (n for n in own if isinstance(inspect.getattr_static(kind, n), FunctionType))
    return {"forward"} | {n for n in plain if not (SCORES.search(n) or SETS_UP.search(n))}


def _is_users_class(kind: type) -> bool:
    file = getattr(inspect.getmodule(kind), "__file__", None)
    return kind.__module__ == "__main__" or (file is not None and is_local(file))

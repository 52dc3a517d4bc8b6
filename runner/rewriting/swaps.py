"""A variant's rewrites, in force while a model's forward runs."""

import functools
import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import FunctionType
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from runner.analysis.errors import InputError
from runner.analysis.notes import Note
from runner.analysis.numerics.difference import ROOT
from runner.analysis.numerics.state import copy_module
from runner.analysis.report.run_notes import word
from runner.analysis.tensors.torch_internals import (
    children,
    own_weights,
    running_modules,
)
from runner.rewriting.additions import holds, take_the_place_of
from runner.rewriting.calling import CallArguments, call_replacement, in_place
from runner.rewriting.constructing import record_arguments
from runner.rewriting.in_force import OUTSIDE, SwapMode, current, running
from runner.rewriting.interception import (
    as_written,
    give_apply_python_code,
    intercept,
    undispatched,
)
from runner.rewriting.outside_modes import patch_torch
from runner.rewriting.places import Place, names_of
from runner.rewriting.replacements import (
    count_calls,
    is_replacement,
    replacement_for,
    replacements_in,
)
from runner.rewriting.resolved import Swap
from runner.rewriting.rewrite import Rewrite
from runner.rewriting.spellings import Function, in_place_spellings, out_of_reach, spellings

Computation = Callable[[], Any]
_THIN_WRAPPERS = F.batch_norm, F.dropout, F.layer_norm, F.relu, F.silu, F.softmax
"""Common Python functions of torch that compute nothing but the ops that they name."""


class Swaps(SwapMode):
    """Swaps modules in `adopt`, and functions inside `with swaps:`. Counts where each fires.

    In our own loop the baseline runs under one too, with nothing to swap: a mode turns off torch's
    fused fast paths, and both arms must lose them alike.
    """

    def __init__(self, rewrites: Sequence[Rewrite], *, look_up: bool = True) -> None:
        """Without `look_up`, each rewrite waits for `put_in_force`."""
        super().__init__()
        self.all = [Swap(rewrite) for rewrite in rewrites]
        if not all(rewrite.target.startswith("torch.nn.") for rewrite in rewrites):
            give_apply_python_code()  # now, before the script takes another name for one
        self._nests = any(rewrite.in_replacements for rewrite in rewrites)
        self.by_function: dict[Function, list[Swap]] = {}
        self._by_python_function: dict[Function, list[Swap]] = {}
        self._in_place: set[Function] = set()
        self._unreached: dict[Function, Swap] = {}
        self._passed_on: set[Function] = set()
        """Torch's functions that have been found to concern no swap."""
        self._names: WeakKeyDictionary[nn.Module, Place] = WeakKeyDictionary()
        self.replaced: WeakKeyDictionary[nn.Module, nn.Module] = WeakKeyDictionary()
        """Each swapped module's replacement, for as long as something holds the old one."""
        self.on_replaced: Callable[[Swap, nn.Module, nn.Module, nn.Module], None] = lambda *_: None
        """Is given the old module, the new one and the model."""
        self.before_call: Callable[..., Callable[[], None]] = lambda *_: lambda: None
        """Sees each call before a replacement does. What it returns is called if that fires."""
        self.after_call: Callable[[Swap, str, Any, Computation], Any] = lambda _, __, out, ___: out
        """Is given the place, the output and the original's computation. Returns the output."""
        self.on_bad_input: Callable[[InputError], None] = lambda _: None
        self.keeps_objects = False
        """A swapped module's object becomes the replacement, unless that holds it."""
        self.is_always_a_mode = True
        """Otherwise only where torch's functions are swapped, since a mode slows every op."""
        self.ops = 0
        self.paused = False
        """Whatever is called meanwhile is ours, and no part of the user's run."""
        self._missed: dict[Note, None] = {}
        for swap in self.all if look_up else ():
            self.put_in_force(swap)
            _ = swap.replacement

    def put_in_force(self, swap: Swap) -> None:
        patch_torch()
        swap.look_up()
        self._passed_on.clear()
        if swap.is_module:
            record_arguments(swap.target)
        elif swap.is_python or (swap.is_loss and isinstance(swap.target, FunctionType)):
            self._by_python_function.setdefault(swap.target, []).append(swap)
            intercept(swap.target, functools.partial(_take_call, swap.target), "swap")
        else:
            self._in_place |= (writing := in_place_spellings(swap.target))
            for spelling in spellings(swap.target) | writing:
                self.by_function.setdefault(spelling, []).append(swap)
                if isinstance(spelling, FunctionType):
                    intercept(spelling, functools.partial(_take_call, spelling), "swap")
            self._unreached |= dict.fromkeys(out_of_reach(swap.target), swap)

    def adopt(self, model: nn.Module, *, place: str = "") -> nn.Module:
        """Swap the model's modules in place, and learn their names. Returns the model to call.

        With a `place` it is no model, but a loss or a layer that is called by itself.
        """
        for swap in self.all:
            if swap.is_module:
                model = self._swap_modules(swap, model, place, model, {})
        if not place:
            self.learn_names(model)
        return model

    def separate_shared_layers(self, model: nn.Module) -> None:
        """One activation may serve many places, of which a pattern names only some."""
        if not any(swap.rewrite.where or swap.rewrite.left_out for swap in self.all):
            return
        uses = [(m, k, c) for m in model.modules() for k, c in children(m).items() if c is not None]
        counts = Counter(child for _, _, child in uses)
        for parent, key, child in uses:
            is_empty = not (
                children(child) or own_weights(child) or any(True for _ in child.buffers())
            )
            if counts[child] > 1 and is_empty and not names_of(child):
                children(parent)[key] = copy_module(child)

    def attach(self, model: nn.Module) -> nn.Module:
        """`adopt` for a model whose modules have been swapped already."""
        for rewrite, place, _ in replacements_in(model):
            for swap in self.all:
                swap.fired.update({place: 0} if swap.rewrite == rewrite else {})
        self.learn_names(model)
        return model

    def learn_names(self, model: nn.Module) -> None:
        self._names.update(
            {module: Place.of(module, name) for name, module in model.named_modules()}
        )

    def share_names(self, model: nn.Module, replica: nn.Module) -> None:
        for module, copy in zip(model.modules(), replica.modules(), strict=False):
            if module in self._names:
                self._names[copy] = self._names[module]

    def forget_names(self, model: nn.Module) -> None:
        for module in model.modules():
            self._names.pop(module, None)

    def place_of(self, module: nn.Module) -> str:
        return self._names.get(module, ROOT)

    def knows(self, module: nn.Module) -> bool:
        return module in self._names

    @property
    def fired(self) -> dict[str, dict[str, int]]:
        """For each rewrite, how many calls it took in each module."""
        return {swap.rewrite.label: dict(+swap.fired) for swap in self.all}

    @property
    def notes(self) -> list[Note]:
        """On what the rewrites could not reach."""
        idle = [
            Note("replacement_never_ran", (swap.rewrite.target, place))
            for swap in self.all
            for place, calls in swap.fired.items()
            if not calls
        ]
        return [*self._missed, *idle]

    @property
    def missed(self) -> list[str]:
        """The notes, in words."""
        return list(map(word, self.notes))

    def note_missed(self, code: str, *values: str) -> None:
        if self.all:
            self._missed[Note(code, tuple(map(str, values)))] = None

    def count(self, swap: Swap, place: str) -> None:
        swap.fired[str(place)] += running.recomputing is None

    def count_as(self, other: "Swaps") -> None:
        """Take the counts of the swaps under which this model was trained, as one of a stack."""
        for own, others in zip(self.all, other.all, strict=True):
            own.fired = others.fired.copy()
        self._missed = dict(other._missed)

    @contextmanager
    def outside_the_model(self) -> Iterator[None]:
        before, SwapMode.everywhere = SwapMode.everywhere, self
        try:
            yield
        finally:
            SwapMode.everywhere = before

    def finish(self) -> None:
        """The run has ended."""

    def fire(self, swap: Swap, place: str, new: Computation, old: Computation) -> Any:
        """The replacement's output, or NotImplemented if the original must run."""
        running.swaps.append(swap)
        try:
            output = new()
            if output is not NotImplemented:
                output = self.after_call(swap, place, output, old)
        except InputError as error:
            self.on_bad_input(error)
            raise
        finally:
            running.swaps.pop()
        if output is not NotImplemented:
            self.count(swap, place)
        return output

    def __enter__(self) -> "Swaps":
        if self.is_always_a_mode or self.by_function:
            running.inside.append(None)
            super().__enter__()  # type: ignore[no-untyped-call]
        else:
            running.inside.append(self)
        return self

    def __exit__(self, *error: Any) -> None:
        if running.inside.pop() is None:
            super().__exit__(*error)  # type: ignore[no-untyped-call]

    def __torch_function__(
        self, func: Function, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, entered = kwargs or {}, running.entered
        self.ops += 1
        if func in self._passed_on or not self.by_function or (entered and entered[-1] is func):
            return func(*args, **kwargs)
        if swaps := self.by_function.get(func):
            passed = running.passed.pop(func, None)
            call, filled = (passed, (args, kwargs)) if passed else ((args, kwargs), None)
            if running.in_replacement:
                swaps = [swap for swap in swaps if swap.rewrite.in_replacements]
            if (output := self._replace(swaps, func, call, filled)) is not NotImplemented:
                return output
        elif (unreached := self._unreached.get(func)) and unreached.covers(scope := self.scope()):
            if not any(outer in self._unreached or outer in self.by_function for outer in entered):
                self.note_missed("fused_op", func.__name__, scope[0], unreached.rewrite.target)
        elif func not in self._unreached and not self._may_call_a_target(func):
            self._passed_on.add(func)
        plain = all(kind in (Tensor, nn.Parameter) or "Fake" in kind.__name__ for kind in types)
        if plain and isinstance(func, FunctionType) and (body := undispatched(func)):
            entered.append(func)
            try:
                with self:
                    return body(*args, **kwargs)
            finally:
                entered.pop()
        return func(*args, **kwargs)

    def _may_call_a_target(self, function: Function) -> bool:
        if not isinstance(function, FunctionType):
            return False
        targets = {getattr(one, "__name__", "") for one in (*self.by_function, *self._unreached)}
        names = as_written(function).__code__.co_names
        return function not in _THIN_WRAPPERS or not targets.isdisjoint(names)

    def _replace(
        self,
        swaps: Sequence[Swap],
        original: Function,
        call: CallArguments,
        filled: CallArguments | None = None,
    ) -> Any:
        args, kwargs = call
        writes = original in self._in_place or bool(filled and filled[1].get("inplace"))
        if writes and not (args and isinstance(args[0], Tensor) and args[0].is_floating_point()):
            return NotImplemented  # a counter, such as BatchNorm's
        scope = self.scope(None if any(swap.rewrite.where for swap in swaps) else 1)
        for swap in swaps:
            if swap in running.swaps or not (swap.applies_now() and swap.covers(scope)):
                continue
            if not swap.takes(args):
                continue
            replacement = functools.partial(_call, swap, original, call, filled)
            if writes:
                replacement = functools.partial(in_place, replacement)
            fired = self.before_call(
                swap.rewrite, str(scope[0]), original, replacement, args, kwargs
            )
            new, old = (functools.partial(f, *args, **kwargs) for f in (replacement, original))
            if self._nests and swap.target not in self._by_python_function:
                new = functools.partial(self._with_the_mode_on, new)
            if (output := self.fire(swap, str(scope[0]), new, old)) is not NotImplemented:
                fired()
                return output
        return NotImplemented

    def _with_the_mode_on(self, replacement: Computation) -> Any:
        before, entered = running.in_replacement, running.entered
        running.in_replacement, running.entered = True, []
        try:
            with self:
                return replacement()
        finally:
            running.in_replacement, running.entered = before, entered

    def scope(self, most: int | None = None) -> list[Place]:
        """The places of the modules that are running, innermost first."""
        places = [
            *itertools.islice(filter(None, map(self._names.get, running_modules())), most),
            *(running.recomputing or ()),
        ]
        outside = SwapMode.everywhere is self and not running.inside
        return places or [Place(OUTSIDE if outside else ROOT)]

    def _swap_modules(
        self,
        swap: Swap,
        module: nn.Module,
        name: str,
        model: nn.Module,
        done: dict[nn.Module, nn.Module],
    ) -> nn.Module:
        if module in done:  # one module that is used in two places stays one
            return done[module]
        if is_replacement(module, swap.rewrite):
            return module  # a copy of a model that was swapped before
        if isinstance(module, torch.jit.ScriptModule):
            self.note_missed("torchscript_module", name or ROOT)
            return module
        for child_name, child in list(children(module).items()):
            if child is not None:
                path = f"{name}.{child_name}" if name else child_name
                children(module)[child_name] = self._swap_modules(swap, child, path, model, done)
        place, new = Place.of(module, name), None
        if isinstance(module, swap.target) and swap.covers([place]):
            known = self.replaced.get(module)  # it is part of another model too
            new = known if known is not None and is_replacement(known, swap.rewrite) else None
            if new is None and (new := replacement_for(swap, module, place, model)) is not None:
                swap.fired[str(place)] += 0
                count_calls(new, swap.rewrite, place)
                if self.keeps_objects and not holds(new, module):
                    was, new = take_the_place_of(module, new), module
                    self.on_replaced(swap, was, new, model)
                else:
                    self.replaced[module] = new
                    self.on_replaced(swap, module, new, model)
        done[module] = module if new is None else new
        return done[module]


def _call(
    swap: Swap,
    original: Function,
    call: CallArguments,
    filled: CallArguments | None,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """`args` may hold other tensors than the `call`: a copy, or those that `diff` probes with."""
    if filled:
        pairs = zip((*call[0], *call[1].values()), (*args, *kwargs.values()), strict=False)
        now = {id(old): new for old, new in pairs if isinstance(old, Tensor)}
        filled = (
            tuple(now.get(id(value), value) for value in filled[0]),
            {name: now.get(id(value), value) for name, value in filled[1].items()},
        )
    code = getattr(swap.replacement, "__code__", None)
    if swap.bound_to is not None and not (code and code.co_varnames[:1] == ("cls",)):
        args = args[1:]  # the caller did not pass the class
    return call_replacement(swap.rewrite, swap.replacement, original, filled, *args, **kwargs)


def _take_call(
    function: FunctionType, original: FunctionType, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    swaps = current()
    if swaps and (own := swaps._by_python_function.get(function)):
        output = swaps._replace(own, original, (args, kwargs))
        return original(*args, **kwargs) if output is NotImplemented else output
    running.passed[function] = args, kwargs
    try:
        return original(*args, **kwargs)
    finally:
        running.passed.pop(function, None)

"""Module swaps that add, drop or rename weights, in code that handles those weights itself.

A module is swapped at the model's first call, when any pretrained weights are in place. But a list
of parameters, a copy, a DDP wrapper or a checkpoint from before then would have the old weights.
So such a swap is made as soon as one of those is asked for.
"""

import sys
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn

from runner.analysis.errors import InputError
from runner.analysis.numerics.state import copy_module
from runner.analysis.tensors.torch_internals import (
    all_weights,
    children,
    set_state_dict_notes,
    state_dict_notes,
    without_modes,
)
from runner.analysis.tensors.values import weights_fingerprint
from runner.cache.origins import is_users
from runner.instrument.spec import RunSpec
from runner.patches import patch
from runner.rewriting.additions import computed_weights, holds
from runner.rewriting.modules import named_tensors
from runner.rewriting.places import Place
from runner.rewriting.replacements import is_replacement, replacement_for
from runner.rewriting.resolved import Swap
from runner.rewriting.swaps import Swaps

_REPLACES, _MARK = "_seedtrial_replaces", "seedtrial"
_KEEP_NAMES = (
    "Have the replacement keep the old module's weights under their names, or make the change in "
    "the source and use --against."
)


class ChangedWeights:
    def __init__(self, swaps: Swaps, spec: RunSpec, steps: Callable[[], int]) -> None:
        self._swaps, self._spec, self._steps = swaps, spec, steps
        self._optimizers: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()
        self._filled: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._swapped: dict[tuple[object, ...], str] = {}
        """The structure of each model that was swapped, and its weights' fingerprint before."""
        self._changes: dict[tuple[Swap, type], bool] = {}
        self._new: list[tuple[Swap, nn.Module, nn.Module]] = []
        self._unowned: list[tuple[Swap, list[nn.Parameter], str]] = []
        self._lost: list[InputError] = []
        """Refusals for a run that trains."""
        self.is_busy = False

    def install(self) -> None:
        self._swaps.on_replaced = lambda swap, old, new, _: self._new.append((swap, old, new))
        patch("torch.optim:Optimizer.__init__", self._make_optimizer)
        patch("torch.nn.parallel:DistributedDataParallel.__init__", self._make_ddp)
        patch("torch.nn:Module.__getstate__", self._copy)
        for method in ("parameters", "named_parameters", "requires_grad_"):
            patch(f"torch.nn:Module.{method}", self._list_parameters)
        patch("torch.nn:Module.state_dict", self._save)
        patch("torch.nn:Module.load_state_dict", self._load)

    def is_left_untrained(self, copy: nn.Module, original: nn.Module) -> bool:
        """Its weights take no gradients, or the optimizers have only the original's."""
        learning = {weight for weight in all_weights(copy) if weight.requires_grad}
        held = {w for one in self._optimizers for each in one.param_groups for w in each["params"]}
        return not learning or (bool(held & all_weights(original)) and not held & learning)

    def adopt(self, model: nn.Module, *, place: str = "", at_call: bool = True) -> nn.Module:
        """`Swaps.adopt`, with all that follows from any change to the weights."""
        with self._working():
            structure, untouched = _structure(model), model not in self._filled
            twin = self._swapped.get(structure)
            before = weights_fingerprint(model) if self._would_change(model) else ""
            adopted = self._swaps.adopt(model, place=place)
            for entry in self._new:
                self._check_additions(*entry)
            new, self._new = [entry for entry in self._new if _differ(*entry[1:])], []
            for swap, old, module in new:
                vars(module)[_REPLACES] = old
                self._check_ties(swap, old, module, adopted)
                self._add_to_optimizer(swap, old, module, adopted, late=at_call)
            if new:
                self._swapped.setdefault(structure, before)
            evaluates = (
                at_call and self._steps() and not (model.training and torch.is_grad_enabled())
            )
            if new and twin not in (None, before) and untouched and evaluates:
                raise InputError(
                    f"The rewrite {new[0][0].rewrite} changes the weights' names or shapes, and "
                    f"the code evaluates a new {type(model).__name__} that seedtrial did not see "
                    f"receive the trained weights. {_KEEP_NAMES}"
                )
            if at_call and not place:
                self._check_places(adopted)
        return adopted

    def check_trained(self) -> None:
        """For the end of a run in which other weights have changed."""
        for refusal in self._lost:
            self._spec.refuse(refusal)
        for swap, weights, before in self._unowned:
            if weights_fingerprint(weights) == before:
                self._spec.refuse(
                    f"The weights that {swap.rewrite} adds were never trained: the code had "
                    f"listed the parameters before the swap. {_KEEP_NAMES}"
                )

    @contextmanager
    def _working(self) -> Iterator[None]:
        before, self.is_busy = self.is_busy, True
        try:
            with without_modes():
                yield
        except InputError as error:
            self._spec.refuse(error)
        finally:
            self.is_busy = before

    def _swap_early(self, model: nn.Module, *, asked: bool, loading: bool = False) -> None:
        """Unless the user's code `asked`, only a model like one that is swapped already."""
        if self.is_busy or not children(model) or self._swaps.knows(model):
            return
        with self._working():
            if not (asked or (self._swapped and _structure(model) in self._swapped)):
                return
            is_empty = not loading and any(weight.is_meta for weight in model.parameters())
            if is_empty or _being_built(model):
                return
            self._swaps.separate_shared_layers(model)
            if self._would_change(model):
                self.adopt(model, at_call=False)
                self._swaps.forget_names(model)  # it may yet become part of a larger one

    def _would_change(self, model: nn.Module) -> bool:
        for swap in (swap for swap in self._swaps.all if swap.is_module):
            for name, module in _unswapped(model, swap):
                if (
                    isinstance(module, swap.target)
                    and name
                    and swap.covers([Place.of(module, name)])
                ):
                    if (swap, type(module)) not in self._changes:
                        old = copy_module(module)
                        if (new := replacement_for(swap, old, name, model)) is None:
                            continue
                        self._changes[swap, type(module)] = _differ(old, new)
                    if self._changes[swap, type(module)]:
                        return True
        return False

    def _make_optimizer(self, original: Any, optimizer: Any, *args: Any, **kwargs: Any) -> None:
        original(optimizer, *args, **kwargs)
        self._optimizers.add(optimizer)

    def _make_ddp(self, original: Any, ddp: Any, module: nn.Module, *args: Any, **kw: Any) -> None:
        self._swap_early(module, asked=True)
        original(ddp, module, *args, **kw)

    def _copy(self, original: Any, model: nn.Module) -> Any:
        self._swap_early(model, asked=True)
        return original(model)

    def _list_parameters(self, original: Any, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        self._swap_early(model, asked=not self.is_busy and is_users(sys._getframe(2)))
        return original(model, *args, **kwargs)

    def _save(self, original: Any, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if args or "destination" in kwargs:
            return original(model, *args, **kwargs)
        self._swap_early(model, asked=False)
        state = original(model, **kwargs)
        if self._swapped and (notes := state_dict_notes(state)) and any(_replacements(model)):
            notes.setdefault("", {})[_MARK] = True
        return state

    def _load(
        self, original: Any, model: nn.Module, state_dict: Mapping[str, Any], *args: Any, **kw: Any
    ) -> Any:
        if not self.is_busy and isinstance(state_dict, Mapping):
            self._filled.update(model.modules())
            marked = (state_dict_notes(state_dict) or {}).get("", {}).get(_MARK, False)
            with self._working():
                own = _shapes(model.state_dict())
            asked = marked or not _shapes(state_dict).items() <= own.items()
            self._swap_early(model, asked=asked, loading=asked)
            with self._working():
                state_dict = state_dict if marked else self._converted(model, state_dict)
        return original(model, state_dict, *args, **kw)

    def _converted(self, model: nn.Module, state: Mapping[str, Any]) -> Mapping[str, Any]:
        """Weights that were saved without the rewrite, as the rewrite makes them."""
        converted = OrderedDict(state)
        set_state_dict_notes(converted, state_dict_notes(state))
        for name, new, old in _replacements(model):
            prefix = f"{name}." if name else ""
            given = {k[len(prefix) :]: v for k, v in state.items() if k.startswith(prefix)}
            fits_old, fits_new = (_shapes(given) == _shapes(m.state_dict()) for m in (old, new))
            if fits_old and not (fits_new and self._steps()):
                [swap] = (s for s in self._swaps.all if is_replacement(new, s.rewrite))
                old.load_state_dict(given)
                fresh = replacement_for(swap, copy_module(old), name, model) if given else new
                for key in given:
                    del converted[prefix + key]
                converted.update((fresh if fresh is not None else new).state_dict(prefix=prefix))
        return converted

    def _check_additions(self, swap: Swap, old: nn.Module, new: nn.Module) -> None:
        """What the script added to the old module, and could not be carried over."""
        if holds(new, old):
            return
        if "forward" in vars(old) and "_hf_hook" not in vars(old):  # that one only moves tensors
            raise InputError(
                f"The code has set the forward of a {type(old).__name__} that {swap.rewrite} "
                "replaces, and the replacement would lose that. Make the change in the source and "
                "use --against."
            )
        lost = set(computed_weights(old)) - set(computed_weights(new))
        if lost and any(weight.requires_grad for weight in all_weights(old)):
            self._lost.append(
                InputError(
                    f"The code computes the {min(lost)} of a {type(old).__name__}, as "
                    f"spectral_norm does, and {swap.rewrite} would train without that. "
                    f"{_KEEP_NAMES}"
                )
            )

    def _check_ties(self, swap: Swap, old: nn.Module, new: nn.Module, model: nn.Module) -> None:
        dropped = set(old.parameters()) - set(new.parameters())
        for name, weight in model.named_parameters() if dropped else ():
            if weight in dropped:
                raise InputError(
                    f"The rewrite {swap.rewrite} replaces a weight that is tied to {name}, and "
                    f"would untie them. {_KEEP_NAMES}"
                )

    def _check_places(self, model: nn.Module) -> None:
        for name, new, _ in _replacements(model):
            for swap in self._swaps.all:
                if (
                    is_replacement(new, swap.rewrite)
                    and name
                    and not swap.covers([Place.of(new, name)])
                ):
                    raise InputError(
                        f"The rewrite {swap.rewrite.label} had to be made before the model was "
                        f"whole, and so reached {name} too. {_KEEP_NAMES}"
                    )

    def _add_to_optimizer(
        self, swap: Swap, old: nn.Module, new: nn.Module, model: nn.Module, *, late: bool
    ) -> None:
        """An optimizer that was made before the swap lacks any weight that the swap added."""
        groups = [group for optimizer in self._optimizers for group in optimizer.param_groups]
        held = {weight for group in groups for weight in group["params"]}
        own, everything = set(old.parameters()), set(model.parameters())
        added = [p for p in new.parameters() if p.requires_grad and p not in held and p not in own]
        for group in groups:
            if not (own or everything).isdisjoint(group["params"]):
                group["params"] += added
                return
        trains = model.training and torch.is_grad_enabled()
        if added and late and trains and held.isdisjoint(everything) and not self._steps():
            self._unowned.append((swap, added, weights_fingerprint(added)))


def weights_before_swaps(model: nn.Module) -> set[Tensor]:
    weights = all_weights(model)
    for _, new, old in _replacements(model):
        weights -= all_weights(new)
        weights |= weights_before_swaps(old) if old is not new else set()
    return weights


def _replacements(model: nn.Module) -> Iterator[tuple[str, nn.Module, nn.Module]]:
    """Those with other weights than the modules that they replace, with names and those modules."""
    return ((n, m, vars(m)[_REPLACES]) for n, m in model.named_modules() if _REPLACES in vars(m))


def _unswapped(module: nn.Module, swap: Swap, name: str = "") -> Iterator[tuple[str, nn.Module]]:
    if not is_replacement(module, swap.rewrite):
        yield name, module
        for child_name, child in module.named_children():
            yield from _unswapped(child, swap, f"{name}.{child_name}" if name else child_name)


def _differ(old: nn.Module, new: nn.Module) -> bool:
    before, after = ({n: id(t) for n, t in named_tensors(m).items()} for m in (old, new))
    return before != after


def _shapes(state: Mapping[str, Any]) -> dict[str, object]:
    tensors = ((n, t) for n, t in state.items() if isinstance(t, Tensor))
    return {name: None if nn.parameter.is_lazy(t) else tuple(t.shape) for name, t in tensors}


def _structure(model: nn.Module) -> tuple[object, ...]:
    return tuple((name, type(module)) for name, module in model.named_modules())


def _being_built(model: nn.Module) -> bool:
    frame: FrameType | None = sys._getframe(1)
    while frame:
        if frame.f_code.co_name == "__init__" and frame.f_locals.get("self") is model:
            return True
        frame = frame.f_back
    return False

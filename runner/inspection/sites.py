"""Recording each call that a rewrite replaces, with the real inputs that it gets."""

import functools
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from runner.analysis.numerics.call import Call, InputSlot
from runner.analysis.numerics.difference import ROOT
from runner.analysis.numerics.layers import Activations, watching
from runner.analysis.numerics.observe import BUFFER, Side
from runner.analysis.numerics.pair import Pair
from runner.analysis.numerics.state import copy_module, copy_values, seed_everything
from runner.analysis.tensors.torch_internals import modes_off
from runner.analysis.tensors.walking import leaves
from runner.inspection.rewritten import Rewritten
from runner.instrument.model_calls import ModelCall
from runner.rewriting.interception import as_written
from runner.rewriting.replacements import replacements_in, without_counting
from runner.rewriting.rewrite import Rewrite
from runner.rewriting.spellings import Function
from runner.rewriting.swaps import Swaps

_ALIKE_CALLS_KEPT = 8  # at one place; after those, only the 16th, the 32nd and so on


@dataclass(frozen=True)
class Site:
    """One call that a rewrite replaced: where, both forms of the op, and the arguments."""

    place: str
    rewrite: Rewrite
    pair: Pair
    call: Call
    bare: Pair | None = None
    """The two functions with nothing of ours around them, to be timed."""

    @functools.cached_property
    def options(self) -> str:
        """All that the call has besides its tensors."""
        args, kwargs = self.call.arguments
        given = [*(("", value) for value in args), *((f"{k}=", v) for k, v in kwargs.items())]
        return ", ".join(key + _shown(v) for key, v in given if not isinstance(v, InputSlot))

    @functools.cached_property
    def form(self) -> tuple[object, ...]:
        """Equal for calls that differ only in their values."""
        call, held = self.call, (self.pair.reference, *leaves(self.call.arguments))
        modules = [_settings(one) for one in held if isinstance(one, nn.Module)]
        tensors = [(x.shape, x.dtype, x.stride()) for x in call.inputs]
        gradients = call.gradients != "none" and call.differentiable
        layout = self.options, *tensors, tuple(call.strides.items()), gradients, call.autocast
        return self.rewrite.target, *layout, *modules, bool(modules) and call.mode


class SiteRecorder:
    """Collects the sites of a forward pass."""

    def __init__(self, swaps: Swaps) -> None:
        self.sites: list[Site] = []
        self._swaps, self._counts = swaps, Counter[tuple[object, ...]]()
        self._state: Mapping[int, str] = {}
        self._how: dict[str, Any] = {}

    def start(self, modules: Iterable[nn.Module], **how: Any) -> None:
        """A new pass through these. `how` has fields of each `Call`."""
        self.sites, self._how, self._state = [], how, _state_names(modules)
        self._counts.clear()

    def function(
        self,
        rewrite: Rewrite,
        place: str,
        original: Function,
        replacement: Function,
        args: Any,
        kwargs: Any,
    ) -> Callable[[], None]:
        """For `Swaps.before_call`."""

        def as_swapped(*args: Any, **kwargs: Any) -> Any:
            output = replacement(*args, **kwargs)
            return original(*args, **kwargs) if output is NotImplemented else output

        own = next(swap.replacement for swap in self._swaps.all if swap.rewrite == rewrite)
        bare = Pair(as_written(original) if isinstance(original, FunctionType) else original, own)
        site = self._site(place, rewrite, Pair(original, as_swapped), args, kwargs)
        return lambda: self.sites.extend([replace(site, bare=bare)] if site else [])

    def module(self, place: str, rewrite: Rewrite, pair: Pair, args: Any, kwargs: Any) -> None:
        self.sites.extend(filter(None, [self._site(place, rewrite, pair, args, kwargs)]))

    def _site(
        self, place: str, rewrite: Rewrite, pair: Pair, args: Any, kwargs: Any
    ) -> Site | None:
        with modes_off():
            given = leaves((args, kwargs))
            key = place, rewrite, *(x.shape if isinstance(x, Tensor) else _shown(x) for x in given)
            self._counts[key] += 1
            if self._counts[key] > _ALIKE_CALLS_KEPT and self._counts[key].bit_count() > 1:
                return None
            casting = [device for device in ("cpu", "cuda") if torch.is_autocast_enabled(device)]
            autocast = torch.get_autocast_dtype(casting[0]) if casting else None
            call = replace(Call.of(args, kwargs, self._state), autocast=autocast, **self._how)
        return Site(place, rewrite, pair, call)


@dataclass(frozen=True)
class ForwardPass:
    sites: list[Site]
    layers: Activations


class ArmModel:
    """A copy of one model under one arm's rewrites. It keeps what each pass did to its buffers."""

    def __init__(self, model: nn.Module, rewrites: Sequence[Rewrite]) -> None:
        self._rewritten = Rewritten(model, rewrites)
        self.swaps = self._rewritten.swaps
        self._recorder = SiteRecorder(self.swaps)
        self.swaps.before_call = self._recorder.function
        for place, rewrite, pair, new in _module_pairs(model, self._rewritten):
            new.register_forward_pre_hook(self._hook(place, rewrite, pair), with_kwargs=True)

    def forward(self, call: ModelCall, *, differentiated: bool) -> ForwardPass:
        mode = "train" if call.training else "eval"
        gradients = "all" if differentiated else "none"
        self._recorder.start(self._rewritten.modules(), mode=mode, gradients=gradients)
        self._rewritten.train(call.training)
        seed_everything(0)
        args, kwargs = copy_values(call.batch)
        device = next((w.device.type for w in self._rewritten.parameters()), "cpu")
        casting = torch.autocast(device, call.autocast, enabled=call.autocast is not None)
        gradient_mode = torch.set_grad_enabled(call.gradients)
        with gradient_mode, casting, watching(self._rewritten.model) as layers:
            self._rewritten(*args, **kwargs)
        sites, self._recorder.sites = self._recorder.sites, []
        return ForwardPass(sites, layers)

    def _hook(self, place: str, rewrite: Rewrite, pair: Pair) -> Callable[..., None]:
        """A plain function, which copying the module does not copy."""
        return lambda _, args, kwargs: self._recorder.module(place, rewrite, pair, args, kwargs)


def _module_pairs(
    model: nn.Module, rewritten: Rewritten
) -> list[tuple[str, Rewrite, Pair, nn.Module]]:
    """For each swapped module: its place, the rewrite, both forms, and the one in `rewritten`."""
    olds: dict[str, Side] = {name or ROOT: module for name, module in model.named_modules()}
    found = []
    for rewrite, place, new in list(replacements_in(rewritten.model)):
        if place in olds:
            with without_counting(new):
                pair = Pair(olds[place], copy_module(new, new.parameters()))
            found.append((place, rewrite, pair, new))
    return found


def _state_names(modules: Iterable[nn.Module]) -> dict[int, str]:
    names: dict[int, str] = {}
    for module in modules:
        names |= {id(weight): name for name, weight in module.named_parameters(recurse=False)}
        names |= {id(one): BUFFER + name for name, one in module.named_buffers(recurse=False)}
    return names


def _shown(argument: Any) -> str:
    if isinstance(argument, InputSlot):
        return "tensor"
    if isinstance(argument, tuple | list):
        return f"({', '.join(map(_shown, argument))})"
    plain = isinstance(argument, int | float | str | torch.dtype | slice | None)
    return repr(argument) if plain else type(argument).__name__


def _settings(module: nn.Module) -> str:
    """Its structure and its options, but not its number among the layers."""
    return repr(module) + " ".join(
        f"{name}={value}"
        for part in module.modules()
        for name, value in vars(part).items()
        if isinstance(value, int | float | str | None) and name not in ("training", "layer_idx")
    )

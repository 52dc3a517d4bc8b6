"""Each place where a rewrite fires, with the real inputs that it gets there."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import nn

from runner.analysis.numerics.difference import ROOT
from runner.analysis.numerics.layers import activations
from runner.analysis.numerics.observe import BUFFER, Call, Side
from runner.analysis.numerics.state import copy_module, seed_everything
from runner.inspection.rewritten import Rewritten
from runner.rewriting.rewrite import Rewrite
from runner.rewriting.spellings import Function
from runner.tasks.interface import Batch


@dataclass
class Site:
    place: str
    rewrite: Rewrite
    original: Side
    replacement: Side
    calls: dict[str, Call] = field(default_factory=dict)
    """The first in each mode."""


@dataclass
class ForwardPasses:
    """What one arm's forward passes showed."""

    sites: dict[tuple[str, ...], Site] = field(default_factory=dict)
    layers: dict[str, dict[str, torch.Tensor]] = field(default_factory=dict)
    """Each module's output, in each mode."""
    fired: dict[str, dict[str, int]] = field(default_factory=dict)
    missed: list[str] = field(default_factory=list)
    may_act_outside: Rewrite | None = None
    """One that did not fire here, and that a trial also makes outside the model."""


def run_forward(
    model: nn.Module, rewrites: Sequence[Rewrite], batch: Batch, modes: Sequence[str]
) -> ForwardPasses:
    """Evaluation follows training, so that it uses the statistics that training kept."""
    found, rewritten, mode = ForwardPasses(), Rewritten(model, rewrites), ""
    state = {id(p): name.rpartition(".")[2] for name, p in rewritten.named_parameters()}
    state |= {id(b): BUFFER + name.rpartition(".")[2] for name, b in rewritten.named_buffers()}

    def record(site: Site, args: Any, kwargs: Any) -> Callable[[], None]:
        call = replace(Call.of(args, kwargs, state), mode=mode)
        key = site.place, site.rewrite.target, *(str(tuple(x.shape[1:])) for x in call.inputs)
        return lambda: found.sites.setdefault(key, site).calls.update(
            {mode: call} | found.sites[key].calls
        )

    def before_function(
        rewrite: Rewrite,
        place: str,
        original: Function,
        replacement: Function,
        args: Any,
        kwargs: Any,
    ) -> Callable[[], None]:
        def as_swapped(*args: Any, **kwargs: Any) -> Any:
            output = replacement(*args, **kwargs)
            return original(*args, **kwargs) if output is NotImplemented else output

        return record(Site(place, rewrite, original, as_swapped), args, kwargs)

    def before_module(site: Site, _: nn.Module, args: Any, kwargs: Any) -> None:
        with torch._C.DisableTorchFunction():
            record(site, args, kwargs)()

    rewritten.swaps.before_call = before_function
    sites = [
        (
            Site(
                place,
                rewrite,
                model.get_submodule("" if place == ROOT else place),
                copy_module(new),
            ),
            new,
        )
        for rewrite, place, new in rewritten.swaps.replacements_in(rewritten.model)
        if place == ROOT or place in dict(model.named_modules())
    ]
    for site, new in sites:
        new.register_forward_pre_hook(functools.partial(before_module, site), with_kwargs=True)
    for mode in modes:
        rewritten.train(mode == "train")
        seed_everything(0)
        args, kwargs = copy_module(batch)
        with torch.enable_grad():
            found.layers[mode] = activations(
                rewritten.model, functools.partial(rewritten, *args, **kwargs)
            )
    found.fired, found.missed = rewritten.swaps.fired, rewritten.swaps.missed
    idle = (swap for swap in rewritten.swaps.all if not +swap.fired)
    found.may_act_outside = next((s.rewrite for s in idle if s.is_loss or s.is_python), None)
    return found

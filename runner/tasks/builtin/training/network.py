"""Building an arm's model for a seed."""

import inspect
from typing import Any

import torch
from torch import nn

from runner.analysis.errors import InputError
from runner.analysis.numerics.state import seed_everything
from runner.rewriting.names import resolve
from runner.tasks.builtin.settings import LoopSettings
from runner.tasks.builtin.training.batches import Batches
from runner.tasks.builtin.training.streams import Stream, stream_seed

_CHANNELS = ("channels", "in_channels", "n_channels", "in_chans")
_CLASSES = ("classes", "num_classes", "n_classes", "out_channels")


def build_model(task: LoopSettings, batches: Batches, seed: int) -> nn.Module:
    """The model before any rewrite. It is initialised on the CPU, so alike for every device."""
    arguments = dict(task.model)
    target = str(arguments.pop("_target_", None))
    weights_seed = stream_seed(seed, Stream.WEIGHTS, task.train.stream)
    seed_everything(weights_seed)  # importing a user's file may draw random numbers too
    build = resolve(target, "model._target_")
    accepted = inspect.signature(build).parameters
    for names, value in ((_CHANNELS, batches.channels), (_CLASSES, batches.classes)):
        # The most specific name wins: beside in_channels, channels means something else.
        if (name := next((n for n in names[1:] + names[:1] if n in accepted), None)) is not None:
            arguments.setdefault(name, value)
    seed_everything(weights_seed)
    try:
        model = build(**{name: _instantiated(value) for name, value in arguments.items()})
    except Exception as error:
        raise InputError(
            f"Building {target} with {', '.join(arguments) or 'no arguments'} raised "
            f"{type(error).__name__}: {error}. Give its arguments as model.NAME=VALUE."
        ) from error
    if not isinstance(model, nn.Module):
        raise InputError(
            f"model._target_={target} gave {type(model).__name__}, not a torch module."
        )
    if task.train.ulp_noise:
        _nudge(model, stream_seed(seed, Stream.ULP_NOISE, task.train.stream))
    return model


def _instantiated(value: Any) -> Any:
    if not (isinstance(value, dict) and "_target_" in value):
        return value
    from hydra.utils import instantiate

    return instantiate(value, _convert_="all")


@torch.no_grad()
def _nudge(model: nn.Module, seed: int) -> None:
    """Move each weight to the next float up or down. Zeros stay: their neighbours are denormal."""
    generator = torch.Generator().manual_seed(seed)
    for weight in model.parameters():
        up = torch.rand(weight.shape, generator=generator) < 0.5
        moved = torch.nextafter(weight, torch.where(up, torch.inf, -torch.inf).to(weight.dtype))
        weight.copy_(torch.where(weight == 0, weight, moved))

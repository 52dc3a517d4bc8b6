"""An arm's model: building it from a seed's random stream, and loading weights into it."""

import inspect
import pickle
from collections.abc import Mapping
from enum import IntEnum
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from runner.analysis.errors import InputError
from runner.analysis.numerics.state import seed_everything
from runner.rewriting.names import resolve
from runner.tasks.builtin.settings import LoopSettings
from runner.tasks.builtin.training.batches import Batches

_CHANNELS = ("channels", "in_channels", "n_channels", "in_chans")
_CLASSES = ("classes", "num_classes", "n_classes", "out_channels")
_HOLDERS = ("state_dict", "model_state_dict", "model", "net", "weights")
_WRAPPERS = ("module.", "_orig_mod.", "model.")


class Stream(IntEnum):
    """Each has its own generator, so that swapping an op changes nothing else."""

    WEIGHTS = 0
    BATCHES = 1
    DROPOUT = 2
    ULP_NOISE = 3
    EVALUATION = 4


def stream_seed(seed: int, stream: Stream, family: int) -> int:
    """`family` is `train.stream`, which the reseed control changes."""
    return int(np.random.SeedSequence(seed, spawn_key=(family, stream)).generate_state(1)[0])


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


def read_weights(path: Path | str) -> dict[str, Tensor]:
    """The state dict in a file, or in one entry of a checkpoint. It runs no code from the file."""
    try:
        content: Any = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise InputError(
            f"weights={path} holds more than tensors, and loading it could run code. Save it "
            "with torch.save(model.state_dict(), path)."
        ) from None
    except Exception as error:
        raise InputError(f"weights={path} cannot be read: {str(error).split('. ')[0]}.") from None
    if isinstance(content, Mapping):
        held = (content[key] for key in _HOLDERS if isinstance(content.get(key), Mapping))
        content = next(held, content)
    if not isinstance(content, Mapping) or not all(isinstance(v, Tensor) for v in content.values()):
        raise InputError(f"weights={path} is not a state dict, and has none under {_HOLDERS}.")
    return dict(content)


def load_weights(model: nn.Module, weights: Mapping[str, Tensor]) -> None:
    """Load every tensor or refuse: a partly loaded model would give a verdict on noise."""
    wanted = model.state_dict().keys()
    for prefix in _WRAPPERS:
        if weights.keys() != wanted and all(name.startswith(prefix) for name in weights):
            weights = {name.removeprefix(prefix): tensor for name, tensor in weights.items()}
    try:
        model.load_state_dict(weights)
    except RuntimeError as error:
        raise InputError(
            f"The weights do not fit the model: {' '.join(str(error).split())[:500]} Set "
            "model._target_ and its arguments to the network that they were trained in."
        ) from None

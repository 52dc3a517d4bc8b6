"""Reading weights from a file, without running any code in it."""

import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from runner.analysis.errors import InputError

_HOLDERS = ("state_dict", "model_state_dict", "model", "net", "weights")
_WRAPPERS = ("module.", "_orig_mod.", "model.")


def read_weights(path: Path | str) -> dict[str, Tensor]:
    """The state dict in a file, also where it is one entry of a training checkpoint."""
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

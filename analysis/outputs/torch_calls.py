"""The inputs and outputs of a torch module's call, as arrays with names."""

import inspect
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from torch import Tensor, nn

from ..tensors import walking
from ..tensors.distances import Array
from ..tensors.values import as_array
from .batches import Inputs

_STATE = re.compile(r"past|cache", re.I)
_INNER = re.compile(r"hidden_states|attentions|encoder_", re.I)
_MOST_OUTPUTS, _DEEPEST = 16, 4


def inputs_of(model: nn.Module, args: Any, kwargs: Mapping[str, Any]) -> Inputs:
    """It holds copies, since the model may write to its inputs."""
    names: list[str] = []
    with suppress(TypeError, ValueError):
        names = list(inspect.signature(model.forward).parameters)
    names += [f"input {number}" for number in range(len(names), len(args))]
    given = dict(zip(names, args, strict=False)) | dict(kwargs)
    arrays = {
        name: as_array(part)
        for key, value in given.items()
        if not _STATE.search(key)
        for name, part in _tensors(value, key)
    }
    passed = (key for key, value in given.items() if not isinstance(value, bool | None))
    decodes = getattr(getattr(model, "config", None), "is_encoder_decoder", False)
    return Inputs(
        arrays,
        has_state=any(re.search(r"past|cache$|state|hidden", key) for key in passed),
        is_decoder=bool(decodes) or any(name.startswith(("decoder_", "tgt")) for name in arrays),
    )


def outputs_of(returned: Any) -> dict[str, Tensor]:
    """The tensors that a model returned, but for its cache and its inner layers."""
    found = {name.removeprefix("output."): part for name, part in _tensors(returned, "output")}
    outer = {name: part for name, part in found.items() if not _INNER.search(name)}
    return dict(list((outer or found).items())[:_MOST_OUTPUTS])


def as_arrays(tensors: Mapping[str, Tensor]) -> dict[str, Array]:
    return {name: as_array(x) for name, x in tensors.items()}


def _tensors(value: Any, name: str) -> Iterator[tuple[str, Tensor]]:
    for path, leaf in walking.leaves_with_paths(value, objects=True, skip=_is_left_out):
        if isinstance(leaf, Tensor) and not (leaf.is_meta or leaf.is_nested):
            steps = (f"[{step.key}]" if step.name is None else f".{step.name}" for step in path)
            yield name + "".join(steps), leaf


def _is_left_out(path: walking.Path, part: Any) -> bool:
    """A cache, a module, or what lies too deep to be an input or an output."""
    names = f"{path[-1].name if path else ''} {type(part).__name__}"
    return len(path) > _DEEPEST or callable(part) or bool(_STATE.search(names))

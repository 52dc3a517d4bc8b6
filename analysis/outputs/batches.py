"""Splitting a model's call into test items: a hash of each one's inputs, and its outputs."""

import hashlib
import inspect
import re
import zlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..tensors import walking
from ..tensors.distances import Array
from ..tensors.values import as_array, dense
from .predictions import is_named_scores

_STATE = re.compile(r"past|cache", re.I)
_INNER = re.compile(r"hidden_states|attentions|encoder_", re.I)
_MOST_OUTPUTS, _DEEPEST, _HASHED_VALUES = 16, 4, 1 << 10
_TOKEN_DTYPES = torch.int64, torch.int32, torch.int16


@dataclass(frozen=True)
class Inputs:
    """The tensors that a model was called with, by their arguments' names."""

    tensors: dict[str, Tensor]
    has_state: bool
    """A cache of earlier tokens came with them."""

    @classmethod
    def of(cls, model: nn.Module, args: Any, kwargs: Mapping[str, Any]) -> "Inputs":
        """It holds copies, since the model may write to its inputs."""
        names: list[str] = []
        with suppress(TypeError, ValueError):
            names = list(inspect.signature(model.forward).parameters)
        names += [f"input {number}" for number in range(len(names), len(args))]
        given = dict(zip(names, args, strict=False)) | dict(kwargs)
        tensors = {
            name: dense(part, copy=True)
            for key, value in given.items()
            if not _STATE.search(key)
            for name, part in _tensors(value, key)
        }
        passed = (key for key, value in given.items() if not isinstance(value, bool | None))
        return cls(tensors, any(re.search(r"past|cache$|state|hidden", key) for key in passed))

    def ending(self, *endings: str) -> Tensor | None:
        found = (x for e in endings for name, x in self.tensors.items() if name.endswith(e))
        return next((x for x in found if x.ndim == 2), None)

    @property
    def mask(self) -> Tensor | None:
        """True at the positions that are not padding."""
        if (padding := self.ending("padding_mask")) is not None:
            return padding == 0
        mask = self.tensors.get("attention_mask", self.ending("attention_mask"))
        return None if mask is None or mask.ndim != 2 else mask != 0

    @property
    def tokens(self) -> Tensor | None:
        found = self.ending("decoder_input_ids", "input_ids", "")
        return found if found is not None and found.dtype in _TOKEN_DTYPES else None

    def continues(self, before: "Inputs") -> bool:
        """Whether this is the next step in generating the sequences of `before`."""
        old, new, mask = before.tokens, self.tokens, self.mask
        if old is None or new is None or len(old) != len(new) or not new.numel():
            return False
        if new.shape[1] == 1:
            return self.has_state or (mask is not None and mask.shape[1] > 1)
        shared = new.shape[1] - 1
        grows = shared == old.shape[1]
        return (
            (grows or shared >= 8)
            and not torch.equal(old, new)
            and (torch.equal(new[:, :-1], old[:, -shared:]))
        )


@dataclass(frozen=True)
class SplitCall:
    keys: list[int]
    tokens: list[int]
    outputs: list[dict[str, Array]]


def outputs_of(returned: Any) -> dict[str, Tensor]:
    """The tensors that a model returned, but for its cache and its inner layers."""
    found = {name.removeprefix("output."): part for name, part in _tensors(returned, "output")}
    outer = {name: part for name, part in found.items() if not _INNER.search(name)}
    return dict(list((outer or found).items())[:_MOST_OUTPUTS])


def split(
    inputs: Inputs,
    outputs: Mapping[str, Tensor],
    *,
    continues: bool = False,
    is_decoder: bool = False,
) -> SplitCall:
    """Padding is left out. A call whose axis of items cannot be told is one item."""
    outputs = {name: x for name, x in outputs.items() if x.ndim} or outputs
    outputs = {name: dense(x) for name, x in outputs.items()}
    lead = next(
        (x for n, x in outputs.items() if is_named_scores(n)), next(iter(outputs.values()), None)
    )
    count = len(lead) if lead is not None and lead.ndim else 0
    first = next((x for x in inputs.tensors.values() if x.ndim), None)
    axis = (
        None
        if first is None
        else next((a for a in (0, 1)[: first.ndim] if first.shape[a] == count), None)
    )
    if axis is None or not count:
        given = {name: x[None] for name, x in inputs.tensors.items()}
        outputs, count, mask = {name: x[None] for name, x in outputs.items()}, 1, None
    else:
        given = {
            name: x.movedim(axis, 0) if x.ndim > axis and x.shape[axis] == count else x
            for name, x in inputs.tensors.items()
        }
        given = {name: x for name, x in given.items() if x.shape[:1] == (count,)}
        outputs = {name: x for name, x in outputs.items() if x.shape[:1] == (count,)}
        mask = inputs.mask if inputs.mask is not None and len(inputs.mask) == count else None
    if continues and (tokens := inputs.tokens) is not None and len(tokens) == count:
        given = {"token": tokens[:, -1:]}
    real = None if mask is None else mask.numpy()
    arrays = {name: as_array(x, is_ours=True) for name, x in given.items()}
    results = {name: as_array(x) for name, x in outputs.items()}

    def item(arrays: Mapping[str, Array], place: int, padded: set[str]) -> dict[str, Array]:
        return {
            name: array[place, real[place]]
            if real is not None and name in padded
            else array[place, ...]
            for name, array in arrays.items()
        }

    length = () if real is None else real.shape[1:]
    padded_inputs = {name for name, x in arrays.items() if length and x.shape[1:2] == length}
    padded_outputs = {
        name
        for name, x in results.items()
        if length
        and x.shape[1:2] == length
        and not is_decoder
        and (x.ndim > 2 or re.search("start|end", name))
    }
    items = [item(arrays, place, padded_inputs) for place in range(count)]
    return SplitCall(
        [_hashed(one, floats=True) for one in items],
        [_hashed(one, floats=False) for one in items],
        [item(results, place, padded_outputs) for place in range(count)],
    )


def is_decoder(model: nn.Module, inputs: Inputs) -> bool:
    """Whether the model's outputs are for other positions than those of its mask."""
    says_so = getattr(getattr(model, "config", None), "is_encoder_decoder", False)
    return bool(says_so) or any(name.startswith(("decoder_", "tgt")) for name in inputs.tensors)


def _tensors(value: Any, name: str) -> Iterator[tuple[str, Tensor]]:
    for path, leaf in walking.leaves_with_paths(value, objects=True, skip=_is_left_out):
        if isinstance(leaf, Tensor) and not (leaf.is_meta or leaf.is_nested):
            steps = (f"[{step.key}]" if step.name is None else f".{step.name}" for step in path)
            yield name + "".join(steps), leaf


def _is_left_out(path: walking.Path, part: Any) -> bool:
    """A cache, a module, or what lies too deep to be an input or an output."""
    names = f"{path[-1].name if path else ''} {type(part).__name__}"
    return len(path) > _DEEPEST or callable(part) or bool(_STATE.search(names))


def _hashed(item: Mapping[str, Array], *, floats: bool) -> int:
    digest = hashlib.blake2b(digest_size=8)
    for array in item.values():
        if floats or array.dtype.kind in "ib":
            flat = np.ravel(array)  # the checksum is quick, but too short by itself
            digest.update(flat[:: len(flat) // _HASHED_VALUES | 1].tobytes())
            digest.update(zlib.crc32(flat.data).to_bytes(4, "little"))
    return int.from_bytes(digest.digest(), "little", signed=True)

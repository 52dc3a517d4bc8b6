"""Splitting a model's call into test items: a hash of each one's inputs, and its outputs."""

import hashlib
import re
import zlib
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from ..tensors.distances import Array
from .predictions import is_named_scores

_HASHED_VALUES = 1 << 10
_TOKEN_DTYPES = np.int64, np.int32, np.int16


@dataclass(frozen=True)
class Inputs:
    """The arrays that a model was called with, by their arguments' names."""

    arrays: dict[str, Array]
    has_state: bool = False
    """A cache of earlier tokens came with them."""
    is_decoder: bool = False
    """The model's outputs are for other positions than those of its mask."""

    def ending(self, *endings: str) -> Array | None:
        found = (x for e in endings for name, x in self.arrays.items() if name.endswith(e))
        return next((x for x in found if x.ndim == 2), None)

    @property
    def mask(self) -> Array | None:
        """True at the positions that are not padding."""
        if (padding := self.ending("padding_mask")) is not None:
            return np.asarray(padding == 0)
        mask = self.arrays.get("attention_mask", self.ending("attention_mask"))
        return None if mask is None or mask.ndim != 2 else mask != 0

    @property
    def tokens(self) -> Array | None:
        found = self.ending("decoder_input_ids", "input_ids", "")
        return found if found is not None and found.dtype in _TOKEN_DTYPES else None

    def continues(self, before: "Inputs") -> bool:
        """Whether this is the next step in generating the sequences of `before`."""
        old, new, mask = before.tokens, self.tokens, self.mask
        if old is None or new is None or len(old) != len(new) or not new.size:
            return False
        if new.shape[1] == 1:
            return self.has_state or (mask is not None and mask.shape[1] > 1)
        shared = new.shape[1] - 1
        grows = shared == old.shape[1]
        return (
            (grows or shared >= 8)
            and not np.array_equal(old, new)
            and (np.array_equal(new[:, :-1], old[:, -shared:]))
        )


@dataclass(frozen=True)
class SplitCall:
    keys: list[int]
    tokens: list[int]
    outputs: list[dict[str, Array]]
    inputs: list[dict[str, Array]]


def split(inputs: Inputs, outputs: Mapping[str, Array], *, continues: bool = False) -> SplitCall:
    """Padding is left out. A call whose axis of items cannot be told is one item."""
    outputs = {name: x for name, x in outputs.items() if x.ndim} or outputs
    lead = next(
        (x for n, x in outputs.items() if is_named_scores(n)), next(iter(outputs.values()), None)
    )
    count = len(lead) if lead is not None and lead.ndim else 0
    first = next((x for x in inputs.arrays.values() if x.ndim), None)
    axis = (
        None
        if first is None
        else next((a for a in (0, 1)[: first.ndim] if first.shape[a] == count), None)
    )
    if axis is None or not count:
        given = {name: x[None] for name, x in inputs.arrays.items()}
        outputs, count, real = {name: x[None] for name, x in outputs.items()}, 1, None
    else:
        given = {
            name: np.moveaxis(x, axis, 0) if x.ndim > axis and x.shape[axis] == count else x
            for name, x in inputs.arrays.items()
        }
        given = {name: x for name, x in given.items() if x.shape[:1] == (count,)}
        outputs = {name: x for name, x in outputs.items() if x.shape[:1] == (count,)}
        real = inputs.mask if inputs.mask is not None and len(inputs.mask) == count else None
    if continues and (tokens := inputs.tokens) is not None and len(tokens) == count:
        given = {"token": tokens[:, -1:]}

    def item(arrays: Mapping[str, Array], place: int, padded: set[str]) -> dict[str, Array]:
        return {
            name: array[place, real[place]]
            if real is not None and name in padded
            else array[place, ...]
            for name, array in arrays.items()
        }

    length = () if real is None else real.shape[1:]
    padded_inputs = {name for name, x in given.items() if length and x.shape[1:2] == length}
    padded_outputs = {
        name
        for name, x in outputs.items()
        if length
        and x.shape[1:2] == length
        and not inputs.is_decoder
        and (x.ndim > 2 or re.search("start|end", name))
    }
    items = [item(given, place, padded_inputs) for place in range(count)]
    return SplitCall(
        [_hashed(one, floats=True) for one in items],
        [_hashed(one, floats=False) for one in items],
        [item(outputs, place, padded_outputs) for place in range(count)],
        items,
    )


def _hashed(item: Mapping[str, Array], *, floats: bool) -> int:
    digest = hashlib.blake2b(digest_size=8)
    for array in item.values():
        if floats or array.dtype.kind in "ib":
            flat = np.ravel(array)  # the checksum is quick, but too short by itself
            digest.update(flat[:: len(flat) // _HASHED_VALUES | 1].tobytes())
            digest.update(zlib.crc32(flat.data).to_bytes(4, "little"))
    return int.from_bytes(digest.digest(), "little", signed=True)

"""A sketch of the items that a run evaluated, by which two arms' test sets can be compared."""

import io
import re
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from types import FrameType

import numpy as np

from ..tensors.distances import Array

FORMAT = 1
BANDS = 12
"""An item's first features are the means of so many parts of it. The rest ignore its layout."""
MOST_SKETCHED, HASHED_VALUES = 8192, 4096
NOT_THE_ITEM = re.compile(r"mask|label|target|position|type_ids|past|cache")
"""The names of a model's other inputs."""


@dataclass(frozen=True)
class ItemGroup:
    """What one model was last given to evaluate, from one place in the code."""

    place: str
    hashes: Array
    """Of each item, in order."""
    features: Array
    """A row for each of the first items."""
    shape: tuple[int, ...]
    """Of the first item."""
    are_tokens: bool
    may_lack_items: bool = False
    """Some calls were passed over, since they looked like later steps of generation."""

    @classmethod
    def of_all(cls, parts: Sequence["ItemGroup"]) -> "ItemGroup":
        hashes, features = (
            np.concatenate(own)
            for own in zip(*((p.hashes, p.features) for p in parts), strict=True)
        )
        return replace(parts[0], hashes=hashes, features=features[:MOST_SKETCHED])

    def joined(self, other: "ItemGroup") -> "ItemGroup":
        has_all = len(self.features) == len(self.hashes)
        features = np.concatenate([self.features, other.features]) if has_all else self.features
        hashes = np.concatenate([self.hashes, other.hashes])
        lacks = self.may_lack_items or other.may_lack_items
        return replace(self, hashes=hashes, features=features[:MOST_SKETCHED], may_lack_items=lacks)


def place_in_the_code(model: str) -> str:
    """Of the call that is being made."""
    lines: list[object] = [model]
    frame: FrameType | None = sys._getframe()
    while frame:
        if frame.f_globals.get("__name__", "").partition(".")[0] not in ("runner", "torch"):
            lines.append((frame.f_code.co_name, frame.f_lineno))
        frame = frame.f_back
    return str(hash(tuple(lines)))  # every process of a run has the same PYTHONHASHSEED


def sketched(place: str, batch: Array, real: Array | None) -> ItemGroup:
    """What `instrument/item_sketches.py` makes of a tensor. `real` is where there is no padding."""
    rows, is_float = batch.reshape(len(batch), -1), batch.dtype.kind == "f"
    are_tokens, width = batch.ndim == 2 and not is_float, rows.shape[1]
    values = rows.astype(np.float32)
    sampled = values[:, :: width // HASHED_VALUES | 1] + np.float32(0)
    numbers = (sampled.view(np.int32) if is_float else rows).astype(np.int64)
    counted = (
        real
        if are_tokens and real is not None and real.shape == rows.shape
        else np.ones_like(numbers[:1])
    )
    places = counted.cumsum(1)
    hashes = (numbers * counted * (places * places * 7919 % 65521 + 1)).sum(1)
    bands = [
        values[:, n * width // BANDS : -(-(n + 1) * width // BANDS)].mean(1) for n in range(BANDS)
    ]
    kinds = values.mean(1) if is_float else (np.diff(np.sort(rows[:, :HASHED_VALUES])) != 0).sum(1)
    whole = values.mean(1), values.std(1), values.min(1), values.max(1), kinds
    features = np.column_stack([*bands, *whole]).astype(np.float32)
    return ItemGroup(place, hashes, features, batch.shape[1:], are_tokens)


def packed(groups: Sequence[ItemGroup]) -> bytes:
    arrays = {
        f"{n} {key}": value for n, one in enumerate(groups) for key, value in vars(one).items()
    }
    np.savez(file := io.BytesIO(), format=FORMAT, groups=len(groups), **arrays)
    return file.getvalue()


def read_groups(paths: Iterable[Path]) -> list[ItemGroup]:
    """Those that several processes have from the same place are one."""
    found: dict[str, ItemGroup] = {}
    for path in paths:
        with np.load(path) as file:
            for n in range(file["groups"] if file["format"] <= FORMAT else 0):
                place, hashes, features, shape, *flags = (
                    file[f"{n} {key}"] for key in ItemGroup.__dataclass_fields__
                )
                one = ItemGroup(str(place), hashes, features, tuple(shape), *map(bool, flags))
                found[one.place] = found[one.place].joined(one) if one.place in found else one
    return list(found.values())

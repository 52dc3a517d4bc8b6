"""A sketch of the items that a run evaluated, by which two arms' test sets can be compared."""

import io
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from ..tensors.distances import Array

FORMAT = 1
BANDS = 12
"""An item's first features are the means of so many parts of it. The rest ignore its layout."""
MOST_SKETCHED = 8192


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

    def joined(self, other: "ItemGroup") -> "ItemGroup":
        has_all = len(self.features) == len(self.hashes)
        features = np.concatenate([self.features, other.features]) if has_all else self.features
        hashes = np.concatenate([self.hashes, other.hashes])
        lacks = self.may_lack_items or other.may_lack_items
        return replace(self, hashes=hashes, features=features[:MOST_SKETCHED], may_lack_items=lacks)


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

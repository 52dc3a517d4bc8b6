"""What only the built-in loop reports about its data and its runs, with a few example images."""

import base64
import io
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from runner.analysis.report.example import Example
from runner.store.files import Stored
from runner.tasks.interface import PairedRuns, Preview

EXAMPLES = 3
_MAX_SIDE = 128


@dataclass(frozen=True, kw_only=True)
class DataPreview(Preview):
    chance: float
    """The score of always predicting the commonest held-out class."""
    examples: str | None
    """The first few held-out images, then their masks, packed."""


class LoopDetails(Stored):
    test_items: int | None = None
    step: float | None = None
    predictions: str | None = None
    """Packed class maps for the first few held-out images."""


def thumbnail(image: NDArray[Any], extent: Sequence[int]) -> NDArray[np.uint8]:
    """The top left of (..., H, W), within its own extent and at its own resolution."""
    return image[..., : min(extent[0], _MAX_SIDE), : min(extent[1], _MAX_SIDE)].astype(np.uint8)


def pack(arrays: Sequence[NDArray[np.uint8]]) -> str:
    buffer = io.BytesIO()
    np.savez_compressed(buffer, *arrays)
    return base64.b64encode(buffer.getvalue()).decode()


def examples_of(runs: PairedRuns, images_and_masks: str | None) -> list[Example]:
    """From the first seed on which neither arm diverged."""
    for pair in zip(runs.baseline, runs.variant, strict=True) if images_and_masks else ():
        old, new = (result.details(LoopDetails).predictions for result in pair)
        if images_and_masks and old and new:
            arrays = _unpack(images_and_masks)
            columns = arrays[: len(arrays) // 2], arrays[len(arrays) // 2 :]
            rows = zip(*columns, _unpack(old), _unpack(new), strict=False)
            return [Example(pair[0].seed, *row) for row in rows if row[1].shape == row[3].shape]
    return []


def _unpack(packed: str) -> list[NDArray[np.uint8]]:
    with np.load(io.BytesIO(base64.b64decode(packed))) as archive:
        return [archive[name] for name in archive.files]

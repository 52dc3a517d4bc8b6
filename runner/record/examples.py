"""Small pictures of a few held-out images, packed as text for a result file."""

import base64
import io
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

EXAMPLES = 3
_MAX_SIDE = 128


def thumbnail(image: NDArray[Any], extent: Sequence[int]) -> NDArray[np.uint8]:
    """The top left of (..., H, W), within its own extent and at its own resolution."""
    return image[..., : min(extent[0], _MAX_SIDE), : min(extent[1], _MAX_SIDE)].astype(np.uint8)


def pack(arrays: Sequence[NDArray[np.uint8]]) -> str:
    buffer = io.BytesIO()
    np.savez_compressed(buffer, *arrays)
    return base64.b64encode(buffer.getvalue()).decode()


def unpack(packed: str) -> list[NDArray[np.uint8]]:
    with np.load(io.BytesIO(base64.b64decode(packed))) as archive:
        return [archive[name] for name in archive.files]

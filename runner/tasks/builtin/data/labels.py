"""A mask's number or colour as one integer, its label, so that all masks can be compared."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from runner.analysis.errors import listed

COLOUR = 1 << 40
"""Labels from here up are colours. A number, or an opaque grey, is its own label."""
TRANSPARENT = COLOUR


def of_colours(colours: ArrayLike) -> NDArray[np.int64]:
    """From (..., 3) or (..., 4). What lies under full transparency is no label."""
    red, green, blue, *rest = np.moveaxis(np.asarray(colours, np.int64), -1, 0)
    alpha = rest[0] if rest else np.int64(255)
    packed = np.where(alpha == 0, TRANSPARENT, COLOUR | red << 24 | green << 16 | blue << 8 | alpha)
    return np.where((red == green) & (green == blue) & (alpha == 255), red, packed)


def channels(label: int) -> tuple[int, ...]:
    """Red, green, blue and alpha."""
    if label < COLOUR:
        return label, label, label, 255
    return tuple((label - COLOUR).to_bytes(4, "big"))


def points(labels: NDArray[np.int64], white: int = 255) -> NDArray[np.float32]:
    """(N, 4), weighted by alpha so that a blend of two labels lies on the line between them."""
    shifted = labels[:, None] >> np.array([24, 16, 8, 0])
    found: NDArray[np.float32] = (shifted & 255).astype(np.float32)
    found[:, :3] *= found[:, 3:] / 255
    numbers = labels < COLOUR
    found[numbers, :3], found[numbers, 3] = labels[numbers, None] * (255 / white), 255
    return found


def distance(one: NDArray[np.float32], other: NDArray[np.float32]) -> NDArray[Any]:
    """The largest difference in any channel."""
    gaps = np.abs(one - other)
    first, second = np.maximum(gaps[..., 0], gaps[..., 1]), np.maximum(gaps[..., 2], gaps[..., 3])
    return np.asarray(np.maximum(first, second))


def name(label: int) -> str:
    if label < COLOUR:
        return str(label)
    colour = bytes(channels(label))
    return "transparent" if label == TRANSPARENT else "#" + colour[: 4 - colour[3] // 255].hex()


def names(labels: Iterable[int]) -> str:
    return listed([name(label) for label in sorted(labels, key=channels)], 12)

"""Decoded data, in the one form that every source gives and the training loop reads."""

import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import psutil
from numpy.typing import NDArray

from runner.analysis.errors import InputError, listed

FRAMES = 40
VOID = 255
"""The label of a pixel that is neither trained on nor scored."""
MAX_CLASSES = VOID - 1
T = TypeVar("T")
_FIRST_LINE_SECONDS, _SECONDS_A_LINE = 3, 15


@dataclass(frozen=True)
class Split:
    """Images (N, C, H, W) with masks (N, H, W), or videos (N, C, T, H, W) with labels (N,).

    `extents` (N, 2) holds each item's own height and width; the rest of it is padding.
    """

    inputs: NDArray[Any]
    targets: NDArray[Any]
    extents: NDArray[np.int64]

    @classmethod
    def whole(cls, inputs: NDArray[Any], targets: NDArray[Any]) -> "Split":
        """A split whose items have no padding."""
        return cls(inputs, targets, np.tile(inputs.shape[-2:], (len(inputs), 1)))


@dataclass(frozen=True)
class Dataset:
    train: Split
    test: Split
    classes: Sequence[str]
    origin: str
    """For people: where the items came from and how they were split."""
    notes: Sequence[str] = ()
    """On what the decoded files hold."""
    folder_notes: Sequence[str] = ()
    """On the folder around them, which may change while they do not."""

    def describe(self) -> str:
        noun = "images" if self.train.inputs.ndim == 4 else "videos"
        names = listed(self.classes, 12)
        train, test = len(self.train.inputs), len(self.test.inputs)
        found = (
            f"{train + test} {noun}, {len(self.classes)} classes ({names}); "
            f"{train} to train on and {test} held out ({self.origin})."
        )
        return " ".join([found, *self.folder_notes, *self.notes])


def require_memory(size_bytes: int, advice: str) -> None:
    """Refuse data that would take over half of the free memory once decoded."""
    free = psutil.virtual_memory().available
    if size_bytes > free / 2:
        raise InputError(
            f"The decoded data would take {size_bytes / 1e9:.1f} GB, over half of the "
            f"{free / 1e9:.1f} GB of free memory. {advice}"
        )


def padded(side: int) -> int:
    """An image's side rounded up to a multiple of 32, which any usual UNet can take."""
    return -(-side // 32) * 32


def with_progress(items: Sequence[T], doing: str) -> Iterator[T]:
    """Show progress in plain lines: a run process shares the terminal with the driver's bar."""
    due = time.monotonic() + _FIRST_LINE_SECONDS
    for done, item in enumerate(items):
        if time.monotonic() > due:
            due = time.monotonic() + _SECONDS_A_LINE
            with suppress(OSError):
                print(f"{doing}: {done}/{len(items)}", file=sys.stderr, flush=True)
        yield item

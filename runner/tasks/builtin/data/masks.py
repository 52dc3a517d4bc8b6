"""Turning index, 0/255, palette and colour masks into class numbers."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from runner.analysis.errors import InputError
from runner.tasks.builtin.data.dataset import VOID

Label = int | tuple[int, int, int]
"""A mask's value, or a colour that is not a grey."""

MAX_CLASSES = VOID - 1


@dataclass(frozen=True)
class _Mask:
    target: NDArray[np.uint8]
    """Holds positions in `colours` until every mask has been seen."""
    colours: list[Label]
    indices: list[Label] | None
    """The palette index behind each colour, for a palette image."""


class MaskReader:
    """Collects a data set's masks, since a class's number depends on all of them."""

    def __init__(self, void: Label | None) -> None:
        self._void = _label(*void) if isinstance(void, tuple) else void
        self._masks: list[_Mask] = []

    def add(self, path: Path, mask: Image.Image, target: NDArray[np.uint8], *, lossy: bool) -> None:
        """Read `mask`, whose classes `finish` writes to `target`."""
        values = _two_tone(path, mask) if lossy else _values(path, mask)
        distinct, positions = np.unique(values, return_inverse=True)
        if len(distinct) > MAX_CLASSES:
            raise _too_many(f"The mask {path} has {len(distinct)} values")
        target[:] = positions.reshape(values.shape)
        found = distinct.tolist()
        if mask.mode == "P":
            palette = (mask.getpalette() or []) + [0] * 768
            colours = [_label(*palette[3 * index : 3 * index + 3]) for index in found]
            self._masks.append(_Mask(target, colours, found))
        elif lossy or Image.getmodebase(mask.mode) == "L":
            self._masks.append(_Mask(target, found, None))
        else:
            self._masks.append(_Mask(target, [_label(*v.to_bytes(3, "big")) for v in found], None))

    def finish(self, notes: list[str]) -> list[str]:
        """Number the classes, and return their names."""
        by_index = self._indices_are_labels()
        labels = [(mask.indices if by_index else None) or mask.colours for mask in self._masks]
        void = {
            label
            for mask, own in zip(self._masks, labels, strict=True)
            for label, colour in zip(own, mask.colours, strict=True)
            if self._void == (colour if isinstance(self._void, tuple) else label)
        }
        classes = sorted({label for own in labels for label in own} - void, key=_as_colour)
        if len(classes) > MAX_CLASSES:
            raise _too_many(f"The masks have {len(classes)} values")
        if len(classes) < 2:
            raise InputError(
                f"The masks hold fewer than two classes ({classes}). Check data.masks and "
                "data.ignore_index."
            )
        if self._void is not None and not void:
            notes.append(f"No pixel has data.ignore_index={self._void}.")
        if self._void is None and len(classes) > 2 and classes[-1] == 255:
            notes.append("255 counts as a class; if it marks void, set data.ignore_index=255.")
        numbers = {label: number for number, label in enumerate(classes)}
        for mask, own in zip(self._masks, labels, strict=True):
            mask.target[:] = np.array([numbers.get(label, VOID) for label in own])[mask.target]
        return [f"#{bytes(c).hex()}" if isinstance(c, tuple) else str(c) for c in classes]

    def _indices_are_labels(self) -> bool:
        """They are not if an optimiser gave each file its own palette, or others hold colours."""
        meanings, plain = set[tuple[Label, Label]](), set[Label]()
        for mask in self._masks:
            if mask.indices is None:
                plain.update(mask.colours)
            else:
                meanings.update(zip(mask.indices, mask.colours, strict=True))
        indices, colours = {index for index, _ in meanings}, {colour for _, colour in meanings}
        one_palette = len(meanings) == len(indices)
        return one_palette and len(plain & indices) >= len(plain & colours)


def _values(path: Path, mask: Image.Image) -> NDArray[np.int64]:
    if mask.mode in ("1", "LA"):
        mask = mask.convert("L")
    if mask.mode == "P" or Image.getmodebase(mask.mode) == "L":
        values = np.asarray(mask)
        if mask.mode == "F" and (values % 1 != 0).any():
            raise InputError(f"The mask {path} holds fractions; classes are whole numbers.")
        return values.astype(np.int64)
    packed: NDArray[np.int64] = np.asarray(mask.convert("RGB")) @ np.array([65536, 256, 1])
    return packed


def _two_tone(path: Path, mask: Image.Image) -> NDArray[np.int64]:
    """JPEG smears labels, so only a black and white mask can be recovered."""
    grey = np.asarray(mask.convert("L"), np.int64)
    if np.mean((grey > 64) & (grey < 192)) > 0.02 or 0 < grey.max() <= 64:
        raise InputError(f"The mask {path} is a JPEG and not black and white. Save it as a PNG.")
    return np.where(grey >= 128, 255, 0)


def _label(red: int, green: int, blue: int) -> Label:
    return red if red == green == blue else (red, green, blue)


def _as_colour(label: Label) -> tuple[int, int, int]:
    return label if isinstance(label, tuple) else (label, label, label)


def _too_many(what: str) -> InputError:
    return InputError(
        f"{what}; the limit is {MAX_CLASSES} classes. Masks that were smoothed or resized with "
        "interpolation have in-between values, and must be saved again without."
    )

"""Decoding a folder's images and masks."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from runner.analysis.errors import InputError, listed
from runner.tasks.builtin.data.dataset import (
    VOID,
    Dataset,
    Split,
    padded,
    require_memory,
    with_progress,
)
from runner.tasks.builtin.data.image_files import DEEP_MODES, read_header, read_pixels
from runner.tasks.builtin.data.image_pairs import ImagePair, find_pairs
from runner.tasks.builtin.data.mask_files import read_mask
from runner.tasks.builtin.data.masks import number_classes
from runner.tasks.builtin.settings import FolderData

find = find_pairs


def load(data: FolderData, crop: int) -> Dataset:
    found, notes = find(data), []
    pairs = found.train + found.test
    headers = [read_header(pair.image) for pair in with_progress(pairs, "Measuring images")]
    sizes, modes = zip(*headers, strict=True)
    extents = np.array([_shrunk(size, data.max_side) for size in sizes])
    if (extents != sizes).any():
        notes.append(f"Images are scaled down to data.max_side={data.max_side}.")
    channels = 1 if all(Image.getmodebase(mode) == "L" for mode in modes) else 3
    dtype = np.dtype(np.float32 if set(modes) & set(DEEP_MODES) else np.uint8)
    height, width = (padded(max(side, crop)) for side in extents.max(0).tolist())
    require_memory(
        len(pairs) * height * width * (channels * dtype.itemsize + 1),
        "Lower data.max_side, or use fewer images.",
    )

    inputs = np.zeros((len(pairs), channels, height, width), dtype)
    targets = np.full((len(pairs), height, width), VOID, np.uint8)
    masks = []
    for index, pair in enumerate(with_progress(pairs, "Decoding images")):
        rows, columns = extents[index].tolist()
        pixels = read_pixels(pair.image, channels, (columns, rows), Image.Resampling.BILINEAR)
        inputs[index] = np.pad(pixels, ((0, 0), (0, height - rows), (0, width - columns)), "edge")
        masks.append(read_mask(pair.mask, (columns, rows)))
        _require_same_shape(pair, sizes[index], masks[-1].shape)
    classes, numbered = number_classes(masks, data.ignore_index, notes)
    for target, own, (rows, columns) in zip(targets, numbered, extents.tolist(), strict=True):
        resized = Image.fromarray(own).resize((columns, rows), Image.Resampling.NEAREST)
        target[:rows, :columns] = np.asarray(resized)

    def split(part: slice, name: str) -> Split:
        if (targets[part] == VOID).all():
            raise InputError(f"Every pixel of the {name} masks is void. Check data.ignore_index.")
        return Split(inputs[part], targets[part], extents[part])

    cut = len(found.train)
    train, test = split(slice(cut), "training"), split(slice(cut, None), "held-out")
    notes += _one_sided(classes, train.targets, test.targets)
    return Dataset(train, test, classes, found.origin, notes, found.notes)


def _one_sided(
    classes: Sequence[str], train: NDArray[np.uint8], test: NDArray[np.uint8]
) -> Iterator[str]:
    trained, scored = (
        np.any([np.bincount(mask.ravel(), minlength=VOID + 1) for mask in masks], 0)
        for masks in (train, test)
    )
    if unseen := [name for number, name in enumerate(classes) if not trained[number]]:
        yield (
            f"Classes found only in the held-out masks: {', '.join(unseen)}. They cannot be "
            "learnt, and lower the mean IoU of every run."
        )
    if unscored := [name for number, name in enumerate(classes) if not scored[number]]:
        yield f"Not scored, being in no held-out mask: {listed(unscored, 12)}."


def _shrunk(size: Sequence[int], max_side: int) -> list[int]:
    return [max(round(side * min(max_side / max(size), 1)), 1) for side in size]


def _require_same_shape(pair: ImagePair, image: Sequence[int], mask: Sequence[int]) -> None:
    """A mask may be a scaled copy, but another aspect ratio means that it is misaligned."""
    if abs(image[0] * mask[1] / (image[1] * mask[0]) - 1) > 0.02:
        raise InputError(
            f"{pair.image} is {image[1]}x{image[0]}, but its mask {pair.mask} is "
            f"{mask[1]}x{mask[0]}. They must cover the same area."
        )

"""Decoding a folder's images and masks."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps

from runner.analysis.errors import InputError
from runner.tasks.builtin.data.dataset import VOID, Dataset, Split, padded, require_memory
from runner.tasks.builtin.data.image_pairs import ImagePair, find_pairs
from runner.tasks.builtin.data.masks import MaskReader
from runner.tasks.builtin.settings import FolderData

MAX_PIXELS = 150_000_000
_DEEP_MODES = ("I", "I;16", "I;16B", "I;16L", "I;16N", "F")


def files(data: FolderData) -> list[Path]:
    train, test, _, _ = find_pairs(data)
    return [path for pair in train + test for path in (pair.image, pair.mask)]


def load(data: FolderData, crop: int) -> Dataset:
    train, test, origin, notes = find_pairs(data)
    pairs = train + test
    sizes, modes = zip(*(_header(pair.image) for pair in pairs), strict=True)
    extents = np.array([_shrunk(size, data.max_side) for size in sizes])
    if (extents != sizes).any():
        notes.append(f"Images are scaled down to data.max_side={data.max_side}.")
    channels = 1 if all(Image.getmodebase(mode) == "L" for mode in modes) else 3
    dtype = np.dtype(np.float32 if set(modes) & set(_DEEP_MODES) else np.uint8)
    height, width = (padded(max(side, crop)) for side in extents.max(0).tolist())
    require_memory(
        len(pairs) * height * width * (channels * dtype.itemsize + 1),
        "Lower data.max_side, or use fewer images.",
    )

    inputs = np.zeros((len(pairs), channels, height, width), dtype)
    targets = np.full((len(pairs), height, width), VOID, np.uint8)
    reader = MaskReader(data.ignore_index)
    for pair, image, target, size, (rows, columns) in zip(
        pairs, inputs, targets, sizes, extents.tolist(), strict=True
    ):
        pixels = _pixels(pair.image, channels, (columns, rows))
        image[:] = np.pad(pixels, ((0, 0), (0, height - rows), (0, width - columns)), "edge")
        with _opened(pair.mask) as mask:
            lossy = mask.format == "JPEG"
            upright = ImageOps.exif_transpose(mask)
            _require_same_shape(pair, size, upright.size[::-1])
            resized = upright.resize((columns, rows), Image.Resampling.NEAREST)
            reader.add(pair.mask, resized, target[:rows, :columns], lossy=lossy)
    classes = reader.finish(notes)

    def split(part: slice, name: str) -> Split:
        if (targets[part] == VOID).all():
            raise InputError(f"Every pixel of the {name} masks is void. Check data.ignore_index.")
        return Split(inputs[part], targets[part], extents[part])

    cut = len(train)
    return Dataset(
        split(slice(cut), "training"), split(slice(cut, None), "held-out"), classes, origin, notes
    )


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    too_large = InputError(f"{path} has too many pixels; the limit is {MAX_PIXELS:,}.")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", Image.DecompressionBombWarning)
            with Image.open(path) as image:
                if image.width * image.height > MAX_PIXELS:
                    raise too_large
                if image.format == "TIFF" and getattr(image, "n_frames", 1) > 1:
                    raise InputError(f"{path} is a stack of images. Save each as its own file.")
                yield image
    except InputError:
        raise
    except Image.DecompressionBombError:
        raise too_large from None
    except (OSError, SyntaxError, ValueError) as error:
        raise InputError(f"Cannot read the image {path}: {error}") from None


def _header(path: Path) -> tuple[tuple[int, int], str]:
    """An image's upright height and width, and its mode."""
    with _opened(path) as image:
        turned = image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
        size = ImageOps.exif_transpose(image).size if turned else image.size
        return size[::-1], image.mode


def _shrunk(size: Sequence[int], max_side: int) -> list[int]:
    return [max(round(side * min(max_side / max(size), 1)), 1) for side in size]


def _pixels(path: Path, channels: int, size: tuple[int, int]) -> NDArray[Any]:
    """(1 or 3, H, W), on the scale of 8-bit values whatever the file's depth."""
    with _opened(path) as file:
        image = ImageOps.exif_transpose(file)
        if image.mode in _DEEP_MODES:
            values = np.asarray(image, np.float32) / (1 if image.mode == "F" else 257)
            if not np.isfinite(values).all():
                raise InputError(f"{path} holds NaN or infinite pixels.")
            image = Image.fromarray(values)
        else:
            image = image.convert("L" if channels == 1 else "RGB")
        pixels = np.asarray(image.resize(size, Image.Resampling.BILINEAR))
    return np.atleast_3d(pixels).transpose(2, 0, 1)


def _require_same_shape(pair: ImagePair, image: Sequence[int], mask: Sequence[int]) -> None:
    """A mask may be a scaled copy, but another aspect ratio means that it is misaligned."""
    if abs(image[0] * mask[1] / (image[1] * mask[0]) - 1) > 0.02:
        raise InputError(
            f"{pair.image} is {image[1]}x{image[0]}, but its mask {pair.mask} is "
            f"{mask[1]}x{mask[0]}. They must cover the same area."
        )

"""Reading the labels of one mask, whatever its format."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from runner.analysis.errors import InputError
from runner.tasks.builtin.data import labels, layout
from runner.tasks.builtin.data.image_files import MAX_PIXELS, opened, too_large

_MOST_COLOURS_LISTED = 4096
_STRIP_PIXELS = 1 << 22


@dataclass(frozen=True)
class MaskFile:
    path: Path
    shape: tuple[int, int]
    """The file's own height and width."""
    values: NDArray[np.int64]
    """Its labels. Those of the file that scaling down has lost are among them."""
    positions: NDArray[Any]
    """(H, W): each pixel's place in `values`."""
    indices: NDArray[np.int64] | None = None
    """The palette index behind each value, for a palette image."""
    lossy: str | None = None
    """The format, if it does not keep values exactly."""

    @property
    def counts(self) -> NDArray[np.intp]:
        return np.bincount(self.positions.ravel(), minlength=len(self.values))


def read_mask(path: Path, size: tuple[int, int]) -> MaskFile:
    """Scaled down to the width and height `size` if it is larger, and never up."""
    if layout.is_array(path):
        return _read(path, _from_array(path, _load_array(path)), size)
    with opened(path) as file:
        lossy = _lossy_format(path, file)
        image = _deep_colour(path, file) or file
        ImageOps.exif_transpose(image, in_place=True)
        return replace(_read(path, image, size), lossy=lossy)


def _read(path: Path, image: Image.Image, size: tuple[int, int]) -> MaskFile:
    if image.mode == "1":
        image = image.convert("L")
    elif image.mode not in ("P", "RGB", "RGBA") and len(image.getbands()) > 1:
        image = image.convert("RGBA")
    if image.mode == "RGBA" and image.getchannel("A").getextrema() == (0, 0):
        if image.getcolors(1) is None:  # the alpha channel was never filled in
            image = image.convert("RGB")
    small = image.resize(size, Image.Resampling.NEAREST) if image.width > size[0] else image
    pixels = _labels(path, np.asarray(small))
    values = _distinct(pixels)
    if small is not image:
        values = np.union1d(values, _all_labels(path, image))
    positions = np.searchsorted(values, pixels).astype(np.min_scalar_type(len(values)))
    mask = MaskFile(path, (image.height, image.width), values, positions)
    if image.mode != "P":
        return mask
    swatch = image.crop((0, 0, len(values), 1))
    swatch.frombytes(values.astype(np.uint8).tobytes())
    colours = labels.of_colours(np.asarray(swatch.convert("RGBA")))[0]
    return replace(mask, values=colours, indices=values)


def _labels(path: Path, pixels: NDArray[Any]) -> NDArray[np.int64]:
    if pixels.ndim == 3:
        return labels.of_colours(pixels)
    _require_whole(path, pixels)
    return pixels.astype(np.int64)


def _require_whole(path: Path, pixels: NDArray[Any]) -> None:
    if pixels.dtype.kind != "f":
        return
    if not (np.isfinite(pixels) & (pixels == pixels.round())).all():
        raise InputError(
            f"The mask {path} holds fractions or NaN; classes are whole numbers. Threshold or "
            "round it."
        )
    if abs(extreme := float(pixels.flat[np.abs(pixels).argmax()])) > 2**31:
        raise InputError(
            f"The mask {path} holds {extreme:g}, which is too large for a class. If it marks void, "
            "save it as -1 and set data.ignore_index=-1."
        )


def _distinct(pixels: NDArray[Any]) -> NDArray[Any]:
    """Sorting only where the value changes is far quicker than sorting every pixel."""
    flat = pixels.ravel()
    return np.unique(np.append(flat[1:][flat[1:] != flat[:-1]], flat[0]))


def _all_labels(path: Path, image: Image.Image) -> NDArray[np.int64]:
    if len(image.getbands()) > 1:
        colours = [colour for _, colour in image.getcolors(_MOST_COLOURS_LISTED) or []]
        return labels.of_colours(np.array(colours).reshape(-1, len(image.getbands())))
    rows = max(_STRIP_PIXELS // image.width, 1)
    strips = (
        image.crop((0, top, image.width, min(top + rows, image.height)))
        for top in range(0, image.height, rows)
    )
    return _labels(path, np.concatenate([_distinct(np.asarray(strip)) for strip in strips]))


def _lossy_format(path: Path, image: Image.Image) -> str | None:
    if image.format in ("JPEG", "MPO") or "jpeg" in str(image.info.get("compression")):
        return "JPEG"
    if image.format == "WEBP" and b"VP8 " in path.read_bytes():  # the lossless chunk is VP8L
        return "WebP"
    return "AVIF" if image.format == "AVIF" else None


def _deep_colour(path: Path, image: Image.Image) -> Image.Image | None:
    """Pillow keeps only the high byte of 16-bit colours, in which small labels are all zero."""
    if image.mode != "RGB" or not any("RGB;16" in str(t[3]) for t in getattr(image, "tile", ())):
        return None
    import av  # loads FFmpeg

    try:
        with path.open("rb") as file, av.open(file, "r") as container:
            pixels = next(container.decode(video=0)).to_ndarray(format="rgb48le")
    except (av.FFmpegError, StopIteration):
        raise InputError(f"Cannot read the 16-bit mask {path}. Save it with 8 bits.") from None
    return None if (pixels % 257 == 0).all() else _from_array(path, pixels)


def _load_array(path: Path) -> NDArray[Any]:
    try:
        return np.asarray(np.lib.format.open_memmap(path, "r"))
    except (OSError, ValueError, EOFError) as error:
        raise InputError(
            f"Cannot read the mask {path}: {error} Save an array of whole numbers with numpy.save."
        ) from None


def _from_array(path: Path, array: NDArray[Any]) -> Image.Image:
    """From numbers, colours or one-hot planes, with channels first or last."""
    shape, array = array.shape, array if array.ndim == 2 else array.squeeze()
    unknown = InputError(
        f"The mask {path} is an array of {array.dtype} with shape {shape}. Save it as (height, "
        "width), with one 32-bit class number for each pixel."
    )
    if array.ndim not in (2, 3) or array.dtype.kind not in "biuf" or not array.size:
        raise unknown
    if array.ndim == 3 and array.shape[0] < min(array.shape[1:]):
        array = np.moveaxis(array, 0, -1)
    if array.shape[0] * array.shape[1] > MAX_PIXELS:
        raise too_large(path)
    _require_whole(path, array)
    low, high = int(array.min()), int(array.max())
    if array.ndim == 3 and (array == array[..., :1]).all():
        array = array[..., 0]
    elif array.ndim == 3 and (low, high) == (0, 1) and (marks := array.sum(-1)).max() == 1:
        # Planes count from 1, which leaves 0 for a background that has no plane.
        return _from_array(path, (array.argmax(-1) + 1) * marks)
    fits_a_byte = low >= 0 and high < 256
    if array.ndim == 2 and max(-low, high) < 2**31:
        return Image.fromarray(array.astype(np.uint8 if fits_a_byte else np.int32))
    if array.ndim == 3 and array.shape[-1] in (3, 4) and fits_a_byte:
        return Image.fromarray(array.astype(np.uint8))
    raise unknown

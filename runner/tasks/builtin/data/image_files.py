"""Reading one image file, with errors that name it."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps

from runner.analysis.errors import InputError

MAX_PIXELS = 150_000_000
DEEP_MODES = ("I", "I;16", "I;16B", "I;16L", "I;16N", "F")


@contextmanager
def opened(path: Path) -> Iterator[Image.Image]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", Image.DecompressionBombWarning)
            with Image.open(path) as image:
                if image.width * image.height > MAX_PIXELS:
                    raise too_large(path)
                # A camera's JPEG may carry a preview as a second frame.
                if image.format != "MPO" and getattr(image, "n_frames", 1) > 1:
                    raise InputError(f"{path} is a stack of images. Save each as its own file.")
                yield image
    except InputError:
        raise
    except Image.DecompressionBombError:
        raise too_large(path) from None
    except (OSError, SyntaxError, ValueError) as error:
        raise InputError(f"Cannot read the image {path}: {error}") from None


def read_header(path: Path) -> tuple[tuple[int, int], str]:
    """An image's upright height and width, and its mode."""
    with opened(path) as image:
        turned = image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
        size = ImageOps.exif_transpose(image).size if turned else image.size
        return size[::-1], image.mode


def read_pixels(
    path: Path, channels: int, size: tuple[int, int], resampling: Image.Resampling
) -> NDArray[Any]:
    """(1 or 3, H, W), on the scale of 8-bit values whatever the file's depth."""
    with opened(path) as image:
        ImageOps.exif_transpose(image, in_place=True)
        mode = "L" if channels == 1 else "RGB"
        if image.mode in DEEP_MODES:
            values = np.array(image, np.float32)
            values /= 1 if image.mode == "F" else 257
            if not np.isfinite(values).all():
                raise InputError(f"{path} holds NaN or infinite pixels.")
            image = Image.fromarray(values)
        elif image.mode != mode:
            image = image.convert(mode)
        pixels = np.asarray(image.resize(size, resampling))
    return np.atleast_3d(pixels).transpose(2, 0, 1)


def too_large(path: Path) -> InputError:
    return InputError(
        f"{path} has too many pixels; the limit is {MAX_PIXELS:,}. Cut it into tiles."
    )

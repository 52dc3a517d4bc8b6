"""Outputs that a device saved as arrays, with the items along the first axis of each."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from zipfile import BadZipFile

import ml_dtypes  # noqa: F401  (it gives NumPy bfloat16)
import numpy as np
from safetensors import SafetensorError, safe_open

from ..errors import InputError
from ..tensors.distances import Array

SUFFIXES = (".npy", ".npz", ".safetensors")
_LABELS = re.compile(r"(.*[_.-])?(labels?|targets?|y(_?true)?|gt|ground_?truth)([_.-].*)?", re.I)
_INPUTS = re.compile(
    r"(.*[_.-])?(inputs?|x|images?|input_ids|attention_mask|pixel_values)([_.-].*)?", re.I
)
_OUTPUTS = re.compile("out|logit|pred|prob|score", re.I)
_BATCH_NUMBER = re.compile(r"\d+")


@dataclass(frozen=True)
class SavedArray:
    file: str
    """Its path in the folder, without the suffix, which the arms need not share."""
    key: str
    load: Callable[[], Array]


@dataclass(frozen=True)
class SavedOutputs:
    """Each name's arrays, in the order of the numbers in their files' names."""

    outputs: dict[str, list[SavedArray]]
    labels: list[SavedArray]
    inputs: dict[str, list[SavedArray]]


def holds_arrays(path: Path) -> bool:
    return bool(_files(path))


def read_saved(path: Path) -> SavedOutputs:
    found: dict[str, list[SavedArray]] = {}
    files = _files(path)
    for file in files:
        stem = file.relative_to(path).with_suffix("").as_posix() if path.is_dir() else ""
        for key, load in _arrays_in(file).items():
            kind = _BATCH_NUMBER.sub("", stem).strip("_-./")
            name = key if key and not re.fullmatch(r"arr_\d+", key) else f"{kind} {key}".strip()
            found.setdefault(name or "output", []).append(SavedArray(stem, key, load))
    if len(found) == len(files) > 8 and not any(_LABELS.fullmatch(name) for name in found):
        found = {"output": [one for own in found.values() for one in own]}  # named after its items

    def named(pattern: re.Pattern[str]) -> dict[str, list[SavedArray]]:
        fits = (n for n in found if pattern.fullmatch(Path(n).name) and not _OUTPUTS.search(n))
        return {name: found[name] for name in fits}

    labels, inputs = named(_LABELS), named(_INPUTS)
    outputs = {name: own for name, own in found.items() if name not in labels | inputs}
    if not outputs and len(found) == 1 and inputs:  # such as image_0001.npy
        outputs, inputs = inputs, {}
    if len(labels) > 1:
        raise InputError(f"{path} has {' and '.join(labels)}, which could each be the labels.")
    return SavedOutputs(outputs, next(iter(labels.values()), []), inputs)


def _files(path: Path) -> list[Path]:
    def numerically(file: Path) -> list[str]:
        return [
            part.zfill(20) if part.isdecimal() else part for part in re.split(r"(\d+)", str(file))
        ]

    files = path.rglob("*") if path.is_dir() else [path]
    shown = (file for file in files if not file.name.startswith(".") and file.is_file())
    return sorted((file for file in shown if file.suffix.lower() in SUFFIXES), key=numerically)


def _arrays_in(file: Path) -> Mapping[str, Callable[[], Array]]:
    def checked(read: Callable[[str], Array], key: str) -> Callable[[], Array]:
        def load() -> Array:
            with _reading(file):
                array = read(key)
            if array.dtype.name == "bfloat16":
                return array.astype(np.float32)
            if array.dtype.kind not in "fiub":
                raise InputError(f"{file} holds {array.dtype}, where numbers belong.")
            return array

        return load

    if file.suffix.lower() == ".npy":
        return {"": checked(lambda _: np.load(file, mmap_mode="r"), "")}

    def from_archive(key: str) -> Array:
        with np.load(file) as archive:
            return np.asarray(archive[key])

    def from_safetensors(key: str) -> Array:
        with safe_open(file, "numpy") as tensors:
            return np.asarray(tensors.get_tensor(key))

    with _reading(file):
        if file.suffix.lower() == ".npz":
            with np.load(file) as archive:
                return {key: checked(from_archive, key) for key in archive.files}
        with safe_open(file, "numpy") as tensors:
            return {key: checked(from_safetensors, key) for key in list(tensors.keys())}


@contextmanager
def _reading(file: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, EOFError, TypeError, BadZipFile, SafetensorError) as error:
        raise InputError(f"{file} cannot be read as arrays of numbers: {error}") from None

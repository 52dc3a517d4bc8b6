"""Preparing data once, under a fingerprint of all that went into it."""

import json
import os
import shutil
from dataclasses import fields
from pathlib import Path
from types import ModuleType

import numpy as np
import PIL
from filelock import FileLock

from runner.analysis.errors import InputError
from runner.config.schema import FolderData, LoopArm
from runner.data import synthetic
from runner.data.dataset import FRAMES, Dataset, Split, require_memory
from runner.record.files import FORMAT, file_fingerprint, fingerprint, storing


def data_fingerprint(arm: LoopArm) -> dict[str, str]:
    """What the data depends on besides its settings and our code. Reads every file."""
    if not isinstance(arm.data, FolderData):
        return {}
    reader = _reader(arm)
    contents = []
    for path in reader.files(arm.data):
        if (content := file_fingerprint(path)) is None:
            raise InputError(f"Cannot read the file {path}.")
        contents.append((os.path.relpath(path, arm.data.root), content))
    decoder = PIL if arm.task.name == "unet" else reader.av
    return {
        "data files": fingerprint(contents),
        "data decoder": f"{decoder.__name__} {decoder.__version__}",
    }


def prepare(arm: LoopArm, found: dict[str, str], cache: Path) -> Dataset:
    """The arm's data, whose fingerprint is `found`, mapped from the cache."""
    code = [file_fingerprint(path) for path in sorted(Path(__file__).parent.glob("*.py"))]
    settings = arm.data.model_dump(exclude={"root"})
    folder = cache / fingerprint(
        [arm.task.name, settings, arm.train.crop, found, code, np.__version__]
    )
    with storing(folder):
        cache.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{folder}.lock"):
            try:
                return _read(folder)
            except (OSError, ValueError, KeyError, EOFError):  # absent or damaged
                dataset = _decode(arm)
            if data_fingerprint(arm) != found:
                raise InputError("The data files changed during the trial. Run it again.")
            _write(dataset, folder)
            return _read(folder)


def _reader(arm: LoopArm) -> ModuleType:
    if arm.task.name == "unet":
        from runner.data import images

        return images
    from runner.data import videos  # loads FFmpeg

    return videos


def _decode(arm: LoopArm) -> Dataset:
    data, crop = arm.data, arm.train.crop
    scaled_to_side = arm.task.name == "video" or not isinstance(data, FolderData)
    if scaled_to_side and crop > data.side:
        raise InputError(f"train.crop={crop} must not exceed data.side={data.side}.")
    if isinstance(data, FolderData):
        dataset: Dataset = _reader(arm).load(data, crop)
        return dataset
    generate, planes = (
        (synthetic.shapes, 4) if arm.task.name == "unet" else (synthetic.motions, FRAMES)
    )
    items = data.train_items + data.test_items
    require_memory(items * planes * data.side**2, "Lower data.train_items or data.side.")
    return generate(data.train_items, data.test_items, data.side)


def _write(dataset: Dataset, folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    for name, split in (("train", dataset.train), ("test", dataset.test)):
        for field in fields(Split):
            np.save(folder / f"{name}.{field.name}.npy", getattr(split, field.name))
    about = {
        "format": FORMAT,
        "files": {path.name: file_fingerprint(path) for path in folder.iterdir()},
        "dataset": {"classes": dataset.classes, "origin": dataset.origin, "notes": dataset.notes},
    }
    (folder / "about.json").write_text(json.dumps(about))  # last: it marks the folder complete


def _read(folder: Path) -> Dataset:
    about = json.loads((folder / "about.json").read_text())
    if any(file_fingerprint(folder / name) != content for name, content in about["files"].items()):
        raise ValueError("the cached data is damaged")
    train, test = (
        Split(*(np.load(folder / f"{name}.{f.name}.npy", mmap_mode="c") for f in fields(Split)))
        for name in ("train", "test")
    )
    return Dataset(train, test, **about["dataset"])

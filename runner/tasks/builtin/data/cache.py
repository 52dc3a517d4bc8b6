"""Preparing data once, under a fingerprint of all that went into it."""

import json
import os
import shutil
from contextlib import suppress
from dataclasses import fields, replace
from pathlib import Path
from types import ModuleType

import numpy as np
import PIL
from filelock import FileLock

from runner.analysis.errors import InputError
from runner.cache.fingerprints import file_fingerprint, fingerprint
from runner.store.files import FORMAT, storing
from runner.tasks.builtin.data import synthetic
from runner.tasks.builtin.data.dataset import FRAMES, Dataset, Split, require_memory, with_progress
from runner.tasks.builtin.settings import FolderData, LoopSettings


def data_fingerprint(task: LoopSettings, files: str | None = None) -> dict[str, str]:
    """What the data depends on besides its settings and our code.

    This reads every file, unless their fingerprint is given.
    """
    if not isinstance(task.data, FolderData):
        return {}
    reader = _reader(task)
    decoders = [PIL] if task.segments else [reader.av, PIL]
    return {
        "data files": files or _files_fingerprint(reader, task.data),
        "data decoder": ", ".join(f"{one.__name__} {one.__version__}" for one in decoders),
    }


def _files_fingerprint(reader: ModuleType, data: FolderData) -> str:
    """Of the files that are used, and of the class and split that the layout gives each."""
    found, contents = reader.find(data), []
    for item in with_progress(found.train + found.test, "Reading the data files"):
        for path in item.files:
            if (content := file_fingerprint(path)) is None:
                raise InputError(f"Cannot read the file {path}.")
            contents.append((os.path.relpath(path, data.root), item.label, content))
    return fingerprint([len(found.train), contents])


def prepare(task: LoopSettings, found: dict[str, str], cache: Path) -> Dataset:
    """The task's data, whose fingerprint is `found`, mapped from the cache."""
    dataset = _cached(task, found, cache)
    if isinstance(task.data, FolderData):
        # Unused files are not in the fingerprint, so what is said of them is found afresh.
        with suppress(InputError, OSError):  # a run needs only the decoded copy
            now = _reader(task).find(task.data)
            return replace(dataset, origin=now.origin, folder_notes=now.notes)
    return dataset


def _cached(task: LoopSettings, found: dict[str, str], cache: Path) -> Dataset:
    code = [file_fingerprint(path) for path in sorted(Path(__file__).parent.glob("*.py"))]
    settings = task.data.model_dump(exclude={"root"})
    folder = cache / fingerprint(
        [task.segments, settings, task.train.crop, found, code, np.__version__]
    )
    with storing(folder):
        cache.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{folder}.lock"):
            try:
                return _read(folder)
            except (OSError, ValueError, KeyError, EOFError):  # absent or damaged
                dataset = _decode(task)
            if data_fingerprint(task) != found:
                raise InputError("The data files changed during the trial. Run it again.")
            _write(dataset, folder)
            return _read(folder)


def _reader(task: LoopSettings) -> ModuleType:
    if task.segments:
        from runner.tasks.builtin.data import images

        return images
    from runner.tasks.builtin.data import videos  # loads FFmpeg

    return videos


def _decode(task: LoopSettings) -> Dataset:
    data, crop = task.data, task.train.crop
    scaled_to_side = not (task.segments and isinstance(data, FolderData))
    if scaled_to_side and crop > data.side:
        raise InputError(f"train.crop={crop} must not exceed data.side={data.side}.")
    if isinstance(data, FolderData):
        dataset: Dataset = _reader(task).load(data, crop)
        return dataset
    generate, planes = (synthetic.shapes, 4) if task.segments else (synthetic.motions, FRAMES)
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

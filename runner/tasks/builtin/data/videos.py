"""Finding and decoding videos kept as a folder for each class."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import av
import numpy as np
from numpy.typing import NDArray

from runner.analysis.errors import InputError
from runner.tasks.builtin.data import layout
from runner.tasks.builtin.data.dataset import FRAMES, Dataset, Split, require_memory
from runner.tasks.builtin.settings import FolderData

Video = tuple[Path, str]
"""A file and its class."""


def files(data: FolderData) -> list[Path]:
    train, test, _ = _find(data)
    return [path for path, _ in train + test]


def load(data: FolderData, crop: int) -> Dataset:
    train, test, origin = _find(data)
    classes = sorted({name for _, name in train}, key=layout.natural_order)
    if len(classes) < 2:
        raise InputError(
            f"data.root={data.root} needs a folder of videos for each of two or more classes, "
            f"but has only {classes[0]}."
        )
    for path, name in test:
        if name not in classes:
            raise InputError(f"{path} is of the class {name}, which has no training videos.")
    shape = (3, FRAMES, data.side, data.side)
    require_memory(
        (len(train) + len(test)) * int(np.prod(shape)), "Lower data.side, or use fewer videos."
    )

    def split(videos: list[Video]) -> Split:
        inputs = np.empty((len(videos), *shape), np.uint8)
        for index, (path, _) in enumerate(videos):
            inputs[index] = _decode(path, data.side)
        return Split.whole(inputs, np.array([classes.index(name) for _, name in videos]))

    return Dataset(split(train), split(test), classes, origin)


def _find(data: FolderData) -> tuple[list[Video], list[Video], str]:
    root = Path(data.root)
    by_split = defaultdict(list)
    for path in layout.find_files(root, layout.VIDEO_SUFFIXES):
        folders = list(path.parent.parts)
        split = next((f for f in folders if f.lower() in layout.TRAIN + layout.HELD_OUT), "")
        if split:
            folders.remove(split)
        if folders:  # a video outside any class's folder is stray
            by_split[split.lower()].append((root / path, folders))
    if not by_split:
        images = layout.find_files(root, layout.IMAGE_SUFFIXES)
        hint = " It holds images: use task=unet." if images else ""
        raise InputError(f"data.root={root} has no videos in folders named for their class.{hint}")
    # The class is the first folder that tells videos apart, below any that wraps them all.
    everything = [folders for videos in by_split.values() for _, folders in videos]
    depths = range(min(map(len, everything)))
    depth = next((d for d in depths if len({folders[d] for folders in everything}) > 1), 0)
    labelled = {split: [(p, f[depth]) for p, f in videos] for split, videos in by_split.items()}

    train, test, origin = layout.choose_split(labelled, root)
    if test is not None and origin is not None:
        return train, test, origin
    by_class = defaultdict(list)
    for video in train:
        by_class[video[1]].append(video)
    parts = [layout.hold_out_last(videos, data.test_fraction) for videos in by_class.values()]
    train, test = ([video for part in parts for video in part[side]] for side in (0, 1))
    if not test:
        raise InputError(f"data.root={root} has one video in each class; at least two are needed.")
    return train, test, "the last of each class by name"


def _decode(path: Path, side: int) -> NDArray[np.uint8]:
    """(3, FRAMES, side, side), spread evenly over the video. A short one repeats frames."""
    try:
        kept: list[NDArray[np.uint8]] = []
        stride = 1
        for index, frame in enumerate(_frames(path)):
            if index % stride == 0:
                small = frame.reformat(side, side, "rgb24", interpolation="AREA")
                kept.append(np.rot90(small.to_ndarray(), round(frame.rotation / 90)))
            if len(kept) == 16 * FRAMES:  # a long video must not fill the memory
                kept, stride = kept[::2], 2 * stride
    except (av.FFmpegError, OSError) as error:
        raise InputError(f"Cannot read the video {path}: {error.strerror}.") from None
    if not kept:
        raise InputError(f"Cannot read the video {path}: it has no frames.")
    chosen = ((np.arange(FRAMES) + 0.5) * len(kept) / FRAMES).astype(int)
    return np.stack([kept[index] for index in chosen]).transpose(3, 0, 1, 2)


def _frames(path: Path) -> Iterator[av.VideoFrame]:
    # A playlist under a video's name could otherwise make FFmpeg open a URL.
    with av.open(str(path.absolute()), options={"protocol_whitelist": "file"}) as container:
        if container.streams.video:
            yield from container.decode(video=0)

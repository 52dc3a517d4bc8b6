"""Decoding videos and folders of frames."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import av
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from runner.analysis.errors import InputError, listed
from runner.tasks.builtin.data import layout
from runner.tasks.builtin.data.dataset import FRAMES, Dataset, Split, require_memory, with_progress
from runner.tasks.builtin.data.image_files import read_pixels
from runner.tasks.builtin.data.video_layout import VideoItem, find_videos
from runner.tasks.builtin.settings import FolderData

find = find_videos
_MIDDLES = np.arange(FRAMES) + 0.5


def load(data: FolderData, crop: int) -> Dataset:
    found = find(data)
    videos, shape = found.train + found.test, (3, FRAMES, data.side, data.side)
    classes = sorted({video.label for video in found.train}, key=layout.natural_order)
    require_memory(len(videos) * int(np.prod(shape)), "Lower data.side, or use fewer videos.")
    inputs, faults = np.empty((len(videos), *shape), np.uint8), []
    for index, video in enumerate(with_progress(videos, "Decoding videos")):
        inputs[index], fault = _decode(video, data.side)
        if fault:
            faults.append(f"{video.path.relative_to(data.root)} ({fault})")
    notes = [f"Only what can be read is used of {listed(faults, 20)}."] if faults else []
    targets, cut = np.array([classes.index(video.label) for video in videos]), len(found.train)
    train, test = Split.whole(inputs[:cut], targets[:cut]), Split.whole(inputs[cut:], targets[cut:])
    return Dataset(train, test, classes, found.origin, notes, found.notes)


def _decode(video: VideoItem, side: int) -> tuple[NDArray[np.uint8], str | None]:
    """(3, FRAMES, side, side), spread evenly over the video, and what is wrong with its file."""
    if video.path.is_dir():
        paths = [video.files[index] for index in _evenly(len(video.files))]
        read = {p: read_pixels(p, 3, (side, side), Image.Resampling.BOX) for p in set(paths)}
        clip = np.stack([np.broadcast_to(read[path], (3, side, side)) for path in paths], 1)
        return clip.clip(0, 255).astype(np.uint8), None
    file, stride = _VideoFile(video.path), 1
    kept: list[NDArray[np.uint8]] = []
    for index, frame in enumerate(file.frames()):
        if index % stride == 0:
            kept.append(_shrunk(frame, side))
        if len(kept) == 16 * FRAMES:  # a long video must not fill the memory
            kept, stride = kept[::2], 2 * stride
    if not kept:
        raise InputError(f"Cannot read the video {video.path}: it has no frames. Replace it.")
    if (timed := _by_time(file.times, file.last_seconds)) is None:
        chosen = [kept[index] for index in _evenly(len(kept))]
    elif stride == 1:
        chosen = [kept[index] for index in timed]
    else:
        again = enumerate(_VideoFile(video.path).frames())
        wanted = {index: _shrunk(frame, side) for index, frame in again if index in timed}
        chosen = [wanted[index] for index in timed]
    return np.stack(chosen).transpose(3, 0, 1, 2), file.fault


def _evenly(count: int) -> list[int]:
    return [int(middle * count / FRAMES) for middle in _MIDDLES]


def _by_time(times: Sequence[float | None], last_seconds: float) -> list[int] | None:
    """The frames on show at even times. None if the rate is steady, or the times are no guide."""
    starts = np.array(times, float)
    if len(starts) < 3 or not (np.diff(starts) >= 0).all():
        return None
    steady, step = np.linspace(starts[0], starts[-1], len(starts), retstep=True)
    if np.abs(starts - steady).max() <= step:
        return None
    moments = starts[0] + _MIDDLES / FRAMES * (starts[-1] + last_seconds - starts[0])
    return [int(index) - 1 for index in np.searchsorted(starts, moments, "right")]


def _shrunk(frame: av.VideoFrame, side: int) -> NDArray[np.uint8]:
    small = frame.reformat(side, side, "rgb24", interpolation="AREA").to_ndarray()
    return np.rot90(np.asarray(small, np.uint8), round(frame.rotation / 90))


class _VideoFile:
    """Its attributes are known once `frames` has ended."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.times: list[float | None] = []
        self.last_seconds = 0.0
        self.fault: str | None = None

    def frames(self) -> Iterator[av.VideoFrame]:
        try:
            # A playlist under a video's name could otherwise make FFmpeg open a URL.
            with av.open(
                str(self._path.absolute()), options={"protocol_whitelist": "file"}
            ) as file:
                if isinstance(stream := file.streams.best("video"), av.VideoStream):
                    yield from self._decoded(file, stream)
                    self._check_length(_stated_seconds(file, stream))
        except (av.FFmpegError, OSError) as error:
            if not self.times:
                raise InputError(
                    f"Cannot read the video {self._path}: {error.strerror}. Replace or remove it."
                ) from None
            self.fault = f"unreadable after {len(self.times)} frames"

    def _decoded(
        self, file: av.container.InputContainer, stream: av.VideoStream
    ) -> Iterator[av.VideoFrame]:
        for packet in file.demux(stream):
            try:
                frames = stream.decode(packet)
            except av.InvalidDataError:
                self.fault, frames = "damaged", []
            if packet.duration and packet.time_base:
                self.last_seconds = float(packet.duration * packet.time_base)
            for frame in frames:
                if frame.is_corrupt or packet.is_corrupt:
                    self.fault = "damaged"
                self.times.append(frame.time)
                yield frame

    def _check_length(self, stated: float) -> None:
        if times := [time for time in self.times if time is not None]:
            span = max(times) - min(times)
            step = max(self.last_seconds, span / len(times))
            if stated - span > 4 * step + 0.01 * stated:
                self.fault = f"cut short: {span + step:.1f} of {stated:.1f} s"


def _stated_seconds(file: av.container.InputContainer, stream: av.VideoStream) -> float:
    """The picture's length by the header, or 0. The whole file's may be that of a longer sound."""
    unit = float(stream.time_base or 0)
    if file.format.name == "avi":  # FFmpeg shortens its duration to fit a cut file
        return stream.frames * unit
    if stream.duration:
        return stream.duration * unit
    if end := re.fullmatch(r"(\d+):(\d+):(\d+\.?\d*)", stream.metadata.get("DURATION", "")):
        seconds = 3600 * int(end[1]) + 60 * int(end[2]) + float(end[3])
    else:
        seconds = (file.duration or 0) / av.time_base if len(file.streams) == 1 else 0
    return seconds - (stream.start_time or 0) * unit

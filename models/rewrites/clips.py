"""Encoding a video's clips in one call: the right way, and a known bug."""

import torch
from torch import Tensor

from ..video import ClipLoop


class Batched(ClipLoop):
    """Put the clips on the batch axis, clip by clip, and take them apart in that order."""

    def __init__(self, old: ClipLoop) -> None:
        super().__init__(old.encoder, old.clips)

    def forward(self, videos: Tensor) -> Tensor:
        return self.regroup(self.encoder(torch.cat(videos.chunk(self.clips, dim=2))), len(videos))

    def regroup(self, rows: Tensor, videos: int) -> Tensor:
        return rows.reshape(self.clips, videos, -1).transpose(0, 1)


class Misordered(Batched):
    """A known bug: reads the rows as if they lay video by video, which mixes up the samples."""

    def regroup(self, rows: Tensor, videos: int) -> Tensor:
        return rows.reshape(videos, self.clips, -1)

"""A video classifier that passes four clips through one shared 3D encoder."""

import torch
from torch import Tensor, nn

from .layers import L2Norm, Norm, UnitNorm, conv_block

CLIPS = 4


class ClipLoop(nn.Module):
    """Cut videos (N, C, T, H, W) into clips, and encode them one at a time to (N, clips, F)."""

    def __init__(self, encoder: nn.Module, clips: int) -> None:
        super().__init__()
        self.encoder = encoder
        self.clips = clips

    def forward(self, videos: Tensor) -> Tensor:
        return torch.stack([self.encoder(clip) for clip in videos.chunk(self.clips, dim=2)], dim=1)


class VideoClassifier(nn.Module):
    """Map videos (N, channels, 40, H, W) to logits (N, classes)."""

    def __init__(self, channels: int, classes: int, width: int = 8, norm: Norm = "batch") -> None:
        super().__init__()
        wide = 3 * width
        encoder = nn.Sequential(
            conv_block(nn.Conv3d(channels, width, (2, 4, 4), (2, 4, 4), bias=False), norm),
            conv_block(nn.Conv3d(width, wide, 3, 2, (0, 1, 1), bias=False), norm),
            L2Norm(wide, gain=wide**0.5),
            nn.AdaptiveAvgPool3d(1),
            nn.Flatten(),
        )
        self.clips = ClipLoop(encoder, CLIPS)
        self.unit = UnitNorm()
        self.gain = wide**0.5
        self.classify = nn.Linear(wide, classes)

    def forward(self, videos: Tensor) -> Tensor:
        features = self.unit(self.clips(videos).mean(1))
        logits: Tensor = self.classify(self.gain * features)
        return logits

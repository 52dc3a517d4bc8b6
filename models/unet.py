"""A small UNet that predicts at one eighth of the image's size, then resizes once."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .layers import L2Norm, Norm, UnitNorm, conv_block


class UNet(nn.Module):
    """Map images (N, channels, H, W) to logits (N, classes, H, W); H and W are multiples of 8."""

    def __init__(self, channels: int, classes: int, width: int = 8, norm: Norm = "batch") -> None:
        super().__init__()

        def block(inputs: int, outputs: int, stride: int) -> nn.Sequential:
            kernel = 4 if stride == 2 else 3  # an even kernel keeps the halved grid centred
            return conv_block(nn.Conv2d(inputs, outputs, kernel, stride, 1, bias=False), norm)

        wide = 3 * width
        self.stem = nn.Sequential(
            block(channels, width, 2), block(width, 2 * width, 2), block(2 * width, wide, 2)
        )
        self.down = block(wide, wide, 2)
        self.context = nn.Sequential(nn.Linear(wide, wide), UnitNorm())
        self.skip = L2Norm(wide, gain=wide**0.5)
        self.up = block(2 * wide, wide, 1)
        self.classify = nn.Conv2d(wide, classes, 1)
        self.resize = nn.Upsample(scale_factor=8, mode="bilinear")

    def forward(self, images: Tensor) -> Tensor:
        fine = self.stem(images)
        coarse = self.down(fine)
        coarse = coarse + self.context(coarse.mean((2, 3)))[:, :, None, None]
        coarse = F.interpolate(coarse, size=fine.shape[2:], mode="nearest")
        merged = self.up(torch.cat([self.skip(fine), coarse], dim=1))
        logits: Tensor = self.resize(self.classify(merged).contiguous())
        return logits

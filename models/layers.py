"""Layers that both networks share, each written in its baseline form."""

from typing import Literal

import torch
from torch import Tensor, nn

Norm = Literal["batch", "group"]


class UnitNorm(nn.Module):
    """Scale each vector along axis 1 to length one."""

    def forward(self, x: Tensor) -> Tensor:
        length: Tensor = x.norm(dim=1, keepdim=True)
        return x / length


class L2Norm(nn.Module):
    """SSD's normalisation: unit length along the channels, then a learnt gain for each."""

    def __init__(self, channels: int, gain: float, eps: float = 1e-10) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.full((channels,), gain))
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        length = x.pow(2).sum(1, keepdim=True).sqrt() + self.eps
        return self.weight.view(-1, *[1] * (x.ndim - 2)) * x / length


def conv_block(conv: nn.Conv2d | nn.Conv3d, norm: Norm) -> nn.Sequential:
    """Follow `conv` with a normalisation and an activation."""
    channels = conv.out_channels
    normalise: nn.Module
    if norm == "batch":
        normalise = (nn.BatchNorm2d if isinstance(conv, nn.Conv2d) else nn.BatchNorm3d)(channels)
    elif norm == "group":
        normalise = nn.GroupNorm(2 if channels % 2 == 0 else 1, channels)
    else:
        raise ValueError(f"model.norm={norm!r} is not known; use batch or group")
    # A plain ReLU can zero a whole feature vector, where L2Norm's gradient is NaN.
    return nn.Sequential(conv, normalise, nn.LeakyReLU(0.1))

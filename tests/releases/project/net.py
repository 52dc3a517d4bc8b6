"""A small classifier and its data."""

import torch
from torch import nn


def build():
    return nn.Sequential(
        nn.Linear(6, 8), nn.GELU(), nn.LayerNorm(8), nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 3)
    )


def data(count):
    x = torch.randn(count, 6, generator=torch.Generator().manual_seed(1))
    return x, x[:, :3].argmax(1)

"""A small classifier, and the made-up data that it learns."""

import torch
from torch import nn


class Block(nn.Module):
    def __init__(self, eps):
        super().__init__()
        self.norm, self.act = nn.LayerNorm(32, eps), nn.GELU()
        self.up, self.down = nn.Linear(32, 64), nn.Linear(64, 32)

    def forward(self, x):
        return x + self.down(self.act(self.up(self.norm(x))))


def build():
    return nn.Sequential(nn.Linear(16, 32), Block(1e-5), Block(1.0), Block(1e-5), nn.Linear(32, 4))


def data(count, seed):
    x = torch.randn(count, 16, generator=torch.Generator().manual_seed(seed))
    return x, (x[:, :4] * x[:, 4:8]).argmax(1)

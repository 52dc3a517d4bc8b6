import torch
from torch import nn


class Scale(nn.Module):
    def __init__(self, n):
        super().__init__()
        self.gain = nn.Parameter(torch.full((n,), n**0.5))

    def forward(self, x):
        return x / (x.pow(2).sum(-1, keepdim=True).sqrt() + 1e-4) * self.gain


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm1 = nn.Linear(16, 64), Scale(64)
        self.second, self.norm2 = nn.Linear(64, 64), Scale(64)
        self.last = nn.Linear(64, 5)

    def forward(self, x):
        h = self.norm1(self.first(x)).relu()
        return self.last(self.norm2(self.second(h)).relu())

import torch
from torch import nn


class Finder(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(
            nn.Conv2d(1, 8, 3, 2, 1), nn.ReLU(), nn.Conv2d(8, 16, 3, 2, 1), nn.ReLU(), nn.Flatten()
        )
        self.where = nn.Linear(256, 2)
        self.what = nn.Linear(256, 3)

    def forward(self, x):
        h = self.body(x)
        return torch.cat([self.where(h).sigmoid() * 640, self.what(h).sigmoid()], 1)


def data(n, seed):
    g = torch.Generator().manual_seed(seed)
    x = 0.25 * torch.randn(n, 1, 16, 16, generator=g)
    y, at = torch.randint(3, (n,), generator=g), torch.randint(12, (n, 2), generator=g)
    for i, (k, (r, c)) in enumerate(zip(y.tolist(), at.tolist(), strict=False)):
        h, w = [(1, 4), (4, 1), (3, 3)][k]
        x[i, 0, r : r + h, c : c + w] += 1
    return x, y, (at + 2) * 40.0

import numpy as np
from torch import nn


def network():
    return nn.Sequential(
        nn.Conv2d(3, 12, 3, padding=1),
        nn.ReLU(),
        nn.Conv2d(12, 16, 3, 2, 1),
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(16, 4),
    )


def pictures(n, seed):
    r = np.random.default_rng(seed)
    y = r.integers(4, size=n)
    u, v = np.mgrid[:64, :64]
    wave = np.stack([u, v, u + v, u - v])[y] * 0.3 + r.uniform(0, 6.3, (n, 1, 1))
    x = 128 + 7 * np.sin(wave)[..., None] + r.normal(0, 45, (n, 64, 64, 3))
    return x.clip(0, 255).astype(np.uint8), y

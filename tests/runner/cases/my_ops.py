import torch.nn.functional as F
from torch import nn

calls = 0


def tanh_gelu(x, **_):
    return F.gelu(x, approximate="tanh")


def broken(x, **_):
    return 0 * x


def nan_grad(x, **_):
    """The same output, with a NaN gradient."""
    return F.gelu(x) + (0 * x).sqrt()


def late_nan(x, **_):
    """Stands for an overflow that comes once the activations have grown."""
    global calls
    calls += 1
    return F.gelu(x) if calls < 40 else x * float("nan")


def wide_bug(x, **_):
    return 0 * x if x.shape[-1] >= 64 else F.gelu(x)


def chunked(z, y, **_):
    """Drops the last, partial chunk."""
    n = len(y) // 100 * 100
    return F.cross_entropy(z[:n], y[:n], reduction="sum") / len(y)


class Conv1x1(nn.Module):
    """Linear as a convolution, which is exact."""

    def __init__(self, old):
        super().__init__()
        self.conv = nn.Conv1d(old.in_features, old.out_features, 1)
        self.conv.weight.data = old.weight.data[..., None].clone()
        self.conv.bias.data = old.bias.data.clone()

    def forward(self, x):
        return self.conv(x[..., None])[..., 0]

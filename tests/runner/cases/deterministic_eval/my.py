import torch


def relu(x, **k):
    return torch.where((x > 0) & (x < 1), 1 - x, x.clamp_min(0))  # flips 6 items: 4 lost, 2 gained

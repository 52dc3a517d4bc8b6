import torch


def gelu(x, approximate="none"):
    return x * torch.sigmoid(1.2 * x)

import torch
import torch.nn.functional as F


def reference(x):
    return F.gelu(x)


def candidate(x):
    return x * torch.sigmoid(1.702 * x)


def inputs():
    return (torch.linspace(-4, 4, 64).reshape(8, 8),)

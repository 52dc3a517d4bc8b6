import torch


def reference(x):
    return x**2


def candidate(x):
    return x * x


def inputs():
    return (torch.randn(8, 32),)

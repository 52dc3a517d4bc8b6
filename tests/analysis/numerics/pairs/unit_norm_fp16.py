import torch


def reference(x):
    return x / x.norm(dim=-1, keepdim=True)


def candidate(x):
    return x / (x**2).sum(-1, keepdim=True).sqrt()


def inputs():
    return (torch.randn(8, 64).half(),)

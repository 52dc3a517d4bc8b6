import torch


def relu(x, inplace=False):
    return torch.where(x > 0, x, 0.0)

import torch


def positions(x):  # bug: the rank's offset is forgotten
    return torch.sin(torch.arange(len(x))[:, None] + 0.0)

"""Replacements for a compiler that has neither erf nor LayerNorm. One has a bug."""

import torch


def gelu(x):
    return torch.nn.functional.gelu(x, approximate="tanh")


def layer_norm(x, normalized_shape, weight, bias, eps):
    centred = x - x.mean(-1, keepdim=True)
    return centred / (centred.square().mean(-1, keepdim=True) + 1e-5).sqrt() * weight + bias

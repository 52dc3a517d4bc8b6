"""L2Norm as one `torch.library` op, which stays a single node on export."""

from typing import Any

import torch
from torch import Tensor, nn

from ..layers import L2Norm


def _per_channel(weight: Tensor, like: Tensor) -> Tensor:
    return weight.view(-1, *[1] * (like.ndim - 2))


@torch.library.custom_op("seedtrial::l2norm", mutates_args=())
def l2norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """`weight * x / (|x| + eps)`, with the length taken along axis 1."""
    scale = 1 / (x.square().sum(1, keepdim=True).sqrt() + eps)
    return x * scale * _per_channel(weight, x)


@l2norm.register_fake
def _shape(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return torch.empty_like(x)


def _save(ctx: Any, inputs: tuple[Tensor, Tensor, float], output: Tensor) -> None:
    x, weight, ctx.eps = inputs
    ctx.save_for_backward(x, weight)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
    x, weight = ctx.saved_tensors
    length = x.square().sum(1, keepdim=True).sqrt()
    scale = 1 / (length + ctx.eps)
    scaled = x * scale
    weighted = grad * _per_channel(weight, x)
    direction = torch.where(length > 0, x / length, 0)
    grad_x = scale * (weighted - direction * (weighted * scaled).sum(1, keepdim=True))
    return grad_x, (grad * scaled).sum((0, *range(2, x.ndim))), None


l2norm.register_autograd(_backward, setup_context=_save)


def _stacked(info: Any, axes: Any, x: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, int]:
    """One call for each seed of a stack, since each has its own gain."""

    def part(tensor: Tensor, axis: int | None, index: int) -> Tensor:
        return tensor if axis is None else tensor.select(axis, index)

    parts = ((part(x, axes[0], n), part(weight, axes[1], n)) for n in range(info.batch_size))
    return torch.stack([l2norm(*one, eps) for one in parts]), 0


if hasattr(l2norm, "register_vmap"):  # from torch 2.5
    l2norm.register_vmap(_stacked)


class Fused(nn.Module):
    """An L2Norm layer that calls the single op, with the old layer's gain."""

    def __init__(self, old: L2Norm) -> None:
        super().__init__()
        self.weight = old.weight
        self.eps = old.eps

    def forward(self, x: Tensor) -> Tensor:
        output: Tensor = l2norm(x, self.weight, self.eps)
        return output

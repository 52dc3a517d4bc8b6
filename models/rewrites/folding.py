"""BatchNorm with fixed statistics: as a scale and a shift, or folded into the convolution.

A convolution marks its output, so the fold follows the data in any architecture. It computes that
convolution again with new weights, and an export drops the first if nothing else uses it.
"""

from typing import Any

import torch
from torch import Tensor

_MADE_BY = "_seedtrial_convolution"


def marking(
    input: Tensor, weight: Tensor, bias: Tensor | None = None, *args: Any, **kw: Any
) -> Tensor:
    output = torch.conv2d(input, weight, bias, *args, **kw)
    if output.is_inference():  # such a tensor does not count the writes to it
        with torch.inference_mode(False):
            output = output.clone()
    setattr(output, _MADE_BY, (_versions(input, output), input, weight, bias, args, kw))
    return output


def affine(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    fold: bool = False,
) -> Any:
    if training or running_mean is None or running_var is None:
        return NotImplemented
    scale = (1 if weight is None else weight) / torch.sqrt(running_var + eps)
    shift = (0 if bias is None else bias) - running_mean * scale
    made = getattr(input, _MADE_BY, None) if fold else None
    if made and made[0] == _versions(made[1], input):
        _, source, kernel, own, args, kw = made
        shift = shift if own is None else shift + own * scale
        kernel = (kernel * scale.view(-1, 1, 1, 1)).to(kernel.dtype)
        return torch.conv2d(source, kernel, shift.to(kernel.dtype), *args, **kw)
    shape = (-1, *[1] * (input.ndim - 2))
    return (input * scale.view(shape) + shift.view(shape)).to(input.dtype)


def folded(*args: Any, **kwargs: Any) -> Any:
    return affine(*args, **kwargs, fold=True)


def _versions(*tensors: Tensor) -> list[int]:
    return [0 if tensor.is_inference() else tensor._version for tensor in tensors]

"""`F.batch_norm` in elementary ops: two honest forms, and one known bug."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class _BatchNorm:
    reciprocal: bool
    keeps_invstd: bool = False

    def __call__(
        self,
        input: Tensor,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        training: bool = False,
        momentum: float = 0.1,
        eps: float = 1e-5,
    ) -> Tensor:
        shape = (-1, *[1] * (input.ndim - 2))
        if training:
            axes = (0, *range(2, input.ndim))
            mean = input.mean(axes)
            centred = input - mean.view(shape)
            var = centred.square().mean(axes)
            if running_mean is not None and running_var is not None:
                count = input.numel() // input.shape[1]
                with torch.no_grad():
                    kept = (var + eps).rsqrt() if self.keeps_invstd else var * count / (count - 1)
                    running_mean.mul_(1 - momentum).add_(momentum * mean)
                    running_var.mul_(1 - momentum).add_(momentum * kept)
        elif running_mean is None or running_var is None:
            raise ValueError("batch_norm needs running statistics outside training")
        else:
            centred, var = input - running_mean.view(shape), running_var
        std = (var + eps).sqrt().view(shape)
        output = centred * (1 / std) if self.reciprocal else centred / std
        if weight is not None:
            output = output * weight.view(shape)
        return output if bias is None else output + bias.view(shape)


divide = _BatchNorm(reciprocal=False)
"""`(x - mean) / sqrt(var + eps)`, as in Caffe."""

reciprocal = _BatchNorm(reciprocal=True)
"""`(x - mean) * (1 / sqrt(var + eps))`, as in MXNet."""

invstd_as_var = _BatchNorm(reciprocal=True, keeps_invstd=True)
"""A known bug: the running variance collects `1 / sqrt(var + eps)`. Only evaluation shows it."""

"""Activations from simpler ops. Each takes the arguments of the function that it replaces."""

import math
from typing import Any

import torch
from torch import Tensor
from torch._decomp import decomposition_table

_aten = torch.ops.aten
# Abramowitz and Stegun, formula 7.1.26. Its error is below 1.5e-7.
_ERF_SCALE = 0.3275911
_ERF_TERMS = (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)


def gelu_erf(input: Tensor, approximate: str = "none") -> Any:
    if approximate != "none":
        return NotImplemented
    return input * (0.5 + 0.5 * torch.erf(input * math.sqrt(0.5)))


def gelu_tanh(input: Tensor, approximate: str = "none") -> Tensor:
    inner = input.clamp(-10.0, 10.0)  # the cube would overflow in float16
    inner = math.sqrt(2 / math.pi) * inner * (1 + 0.044715 * inner * inner)
    return input * (0.5 + 0.5 * torch.tanh(inner))


def gelu_sigmoid(input: Tensor, approximate: str = "none") -> Tensor:
    return input * torch.sigmoid(1.702 * input)


def erf_polynomial(input: Tensor) -> Tensor:
    sign = torch.where(input < 0, -1, 1).to(input.dtype)  # `sign` would give no gradient at zero
    size = (input * sign).clamp(max=6.0)
    t = 1 / (1 + _ERF_SCALE * size)
    series = _ERF_TERMS[0] * t
    for term in _ERF_TERMS[1:]:
        series = (series + term) * t
    return sign * (1 - series * torch.exp(-size * size))


def erf_tanh(input: Tensor) -> Tensor:
    x = input.clamp(-6.0, 6.0)
    return torch.tanh(2 / math.sqrt(math.pi) * x * (1 + 0.08943 * x * x))


def silu(input: Tensor, inplace: bool = False) -> Any:
    return decomposition_table[_aten.silu.default](input)


def hardswish(input: Tensor, inplace: bool = False) -> Tensor:
    return input * hardsigmoid(input)


def hardsigmoid(input: Tensor, inplace: bool = False) -> Tensor:
    """With whole numbers as limits, as in torch's decomposition, ONNX gets Max and Min for Clip."""
    return (input + 3).clamp(0.0, 6.0) / 6


def mish(input: Tensor, inplace: bool = False) -> Tensor:
    return input * torch.tanh(torch.nn.functional.softplus(input))


def softplus(input: Tensor, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    """torch's own decomposition has a NaN gradient where the exponential overflows."""
    scaled = input * beta
    curved = torch.log1p(torch.exp(scaled.clamp(max=float(threshold)).to(_at_least_float32(input))))
    return torch.where(scaled > threshold, input, curved.to(input.dtype) / beta)


def softmax(input: Tensor, dim: int | None = None, dtype: Any = None, **_: Any) -> Any:
    if dim is None:
        return NotImplemented
    powers = torch.exp(_shifted(input, dim, dtype))
    return powers / powers.sum(dim, keepdim=True)


def log_softmax(input: Tensor, dim: int | None = None, dtype: Any = None, **_: Any) -> Any:
    if dim is None:
        return NotImplemented
    shifted = _shifted(input, dim, dtype)
    return shifted - torch.log(torch.exp(shifted).sum(dim, keepdim=True))


def rsqrt(input: Tensor) -> Tensor:
    return torch.ones((), device=input.device) / torch.sqrt(input)


def _shifted(x: Tensor, dim: int, dtype: torch.dtype | None) -> Tensor:
    x = x if dtype is None else x.to(dtype)
    return x - x.detach().amax(dim, keepdim=True)


def _at_least_float32(x: Tensor) -> torch.dtype:
    return torch.promote_types(x.dtype, torch.float32)

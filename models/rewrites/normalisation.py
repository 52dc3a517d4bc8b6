"""LayerNorm and its relatives from simpler ops, with no square that could overflow in float16."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class _Norms:
    rescale: bool
    """Divide by the largest value first. Otherwise compute in float32, which takes fewer ops."""

    def layer(
        self,
        input: Tensor,
        normalized_shape: Sequence[int],
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        eps: float = 1e-5,
    ) -> Tensor:
        return _affine(self._unit(input, _last(normalized_shape), eps, centre=True), weight, bias)

    def rms(
        self,
        input: Tensor,
        normalized_shape: Sequence[int],
        weight: Tensor | None = None,
        eps: float | None = None,
    ) -> Tensor:
        if eps is None:
            eps = torch.finfo(torch.promote_types(input.dtype, torch.float32)).eps
        return _affine(self._unit(input, _last(normalized_shape), eps, centre=False), weight, None)

    def group(
        self,
        input: Tensor,
        num_groups: int,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        eps: float = 1e-5,
    ) -> Tensor:
        groups = input.reshape(input.shape[0], num_groups, -1)
        unit = self._unit(groups, (-1,), eps, centre=True).reshape(input.shape)
        shape = (-1, *[1] * (input.ndim - 2))
        return _affine(unit, *(None if x is None else x.view(shape) for x in (weight, bias)))

    def instance(
        self,
        input: Tensor,
        running_mean: Tensor | None = None,
        running_var: Tensor | None = None,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        use_input_stats: bool = True,
        momentum: float = 0.1,
        eps: float = 1e-5,
    ) -> Any:
        if not use_input_stats:
            statistics = running_mean, running_var
            return torch.nn.functional.batch_norm(input, *statistics, weight, bias, eps=eps)
        if running_mean is not None:  # it would have to keep them up to date
            return NotImplemented
        return self.group(input, input.shape[1], weight, bias, eps)

    def _unit(self, x: Tensor, axes: tuple[int, ...], eps: float, *, centre: bool) -> Tensor:
        dtype = x.dtype
        x = x if self.rescale else x.to(torch.promote_types(dtype, torch.float32))
        x = x - x.mean(axes, keepdim=True) if centre else x
        floor: Tensor | float = eps
        if self.rescale:
            least = max(eps**0.5, torch.finfo(dtype).tiny)
            size = x.detach().abs().amax(axes, keepdim=True).clamp(min=least)
            root = torch.full((), eps**0.5, dtype=dtype, device=x.device) / size
            x, floor = x / size, root * root
        return (x / torch.sqrt((x * x).mean(axes, keepdim=True) + floor)).to(dtype)


def _last(shape: Sequence[int] | int) -> tuple[int, ...]:
    return tuple(range(-(len(shape) if isinstance(shape, Sequence) else 1), 0))


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    output = x if weight is None else x * weight
    return (output if bias is None else output + bias).to(x.dtype)


rescaled, in_float32 = _Norms(rescale=True), _Norms(rescale=False)

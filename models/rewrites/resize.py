"""Two ways to avoid one large bilinear resize."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

Size = int | Sequence[int] | None
Scale = float | Sequence[float] | None


def chained(
    input: Tensor,
    size: Size = None,
    scale_factor: Scale = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Any:
    """A bilinear resize by 4, 8, 16 and so on, as repeated doublings."""
    if mode != "bilinear" or antialias:
        return NotImplemented
    rows, columns = _factors(input, size, scale_factor)
    if rows != columns or rows < 4 or rows % 1 or int(rows).bit_count() != 1:
        return NotImplemented
    for _ in range(int(rows).bit_length() - 1):
        input = F.interpolate(input, scale_factor=2, mode=mode, align_corners=align_corners)
    return input


def by_matmul(
    input: Tensor,
    size: Size = None,
    scale_factor: Scale = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Any:
    """A bilinear resize as one constant matrix product along each axis."""
    if mode != "bilinear" or antialias:
        return NotImplemented
    if not (recompute_scale_factor or align_corners) and is_cut_to(1, input, scale_factor):
        return NotImplemented
    matrices = []
    for old, wanted in zip(input.shape[2:], _wanted(size, scale_factor), strict=True):
        # `int` would fix a size that an export is to leave free.
        new = wanted if scale_factor is None else torch.sym_int(old * wanted)
        step = old / new if recompute_scale_factor or scale_factor is None else 1 / wanted
        matrices.append(_weights(old, new, step, bool(align_corners), input))
    return matrices[0] @ input @ matrices[1].T


def is_cut_to(factor: int, input: Tensor, scale_factor: Scale) -> bool:
    """Whether a larger scale gives just `factor` times a size, as 1.05 gives 10 for 10.

    Some of torch's kernels then go by the scale, and others by the sizes.
    """
    scales = zip(input.shape[2:], two(scale_factor), strict=False)
    return any(
        s and factor < s < factor + 1 and torch.sym_int(old * s) == old * factor
        for old, s in scales
    )


def _wanted(size: Size, scale_factor: Scale) -> tuple[Any, Any]:
    wanted = size if scale_factor is None else scale_factor
    if wanted is None:
        raise ValueError("either size or scale_factor should be defined")
    return two(wanted)


def _factors(input: Tensor, size: Size, scale_factor: Scale) -> tuple[float, float]:
    rows, columns = _wanted(size, scale_factor)
    if scale_factor is None:
        return rows / input.shape[2], columns / input.shape[3]
    return rows, columns


def _weights(old: int, new: int, step: float, align_corners: bool, like: Tensor) -> Tensor:
    """The (new, old) matrix whose rows hold each output pixel's two interpolation weights."""
    # Pixel positions need more digits than a half-precision type has.
    dtype = torch.promote_types(like.dtype, torch.float32)
    index = torch.arange(new, dtype=dtype, device=like.device)
    if align_corners:
        source = index * ((old - 1) / torch.sym_max(new - 1, 1))
    else:
        source = ((index + 0.5) * step - 0.5).clamp(0, old - 1)
    distance = source[:, None] - torch.arange(old, dtype=dtype, device=like.device)
    weights: Tensor = (1 - distance.abs()).clamp(min=0)
    return weights.to(like.dtype)


def two(value: Any) -> tuple[Any, Any]:
    """A size for the rows and one for the columns. torch takes it either once or twice."""
    return (value[0], value[-1]) if isinstance(value, Sequence) else (value, value)

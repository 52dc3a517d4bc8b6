"""The Euclidean norm without a norm op."""

from typing import Any

import torch
from torch import Tensor


def explicit(
    input: Tensor,
    p: float | str | None = "fro",
    dim: int | tuple[int, ...] | None = None,
    keepdim: bool = False,
    dtype: torch.dtype | None = None,
) -> Any:
    """`torch.norm` as the square root of the sum of squares."""
    if p not in ("fro", 2, None) or input.is_complex():
        return NotImplemented
    x = input if dtype is None else input.to(dtype)
    return (x * x).sum(dim, keepdim=keepdim).sqrt()


def vector(
    x: Tensor,
    ord: float = 2,
    dim: int | tuple[int, ...] | None = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
) -> Any:
    """The same for `torch.linalg.vector_norm`."""
    return explicit(x, ord, dim, keepdim, dtype)

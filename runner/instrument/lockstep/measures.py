"""Measuring tensors where they are, quickly enough to do so for every weight at every step."""

import functools
import math
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from runner.analysis.tensors.distances import ErrorSums
from runner.analysis.tensors.values import dtype_name

EPSILONS = {"float32": 2.0**-23, "tf32": 2.0**-10, "float16": 2.0**-10, "bfloat16": 2.0**-7}
"""One unit in the last place of 1."""
FINE = EPSILONS["float32"]
MASKED = 1e4
"""A logit below minus this stands for one that cannot be chosen."""


class Distance(NamedTuple):
    error: float = 0.0
    norm: float = 0.0
    """The baseline's."""

    @property
    def relative(self) -> float:
        return (
            self.error / self.norm
            if self.norm
            else math.inf
            if self.error > 1e300
            else float(self.error > 0)
        )


def distance(old: Tensor, new: Tensor) -> Distance:
    old, new = widened(old.to(new.device)), widened(new)
    if old.dtype != new.dtype:
        old, new = old.double(), new.double()
    size = norm(old)
    if math.isfinite(size) and torch.equal(old, new):
        return Distance(0.0, size)
    if math.isfinite(size + (error := norm(new - old))) and size < MASKED:
        return Distance(error, size)
    sums = ErrorSums(skips_masked=True)
    sums.add(old.reshape(1, -1, 1), new.reshape(1, -1, 1))
    return Distance(
        math.sqrt(sums.squares) if sums.finite_alike else math.inf, math.sqrt(sums.norms)
    )


def total(parts: Iterable[Distance]) -> Distance:
    return Distance(*(math.hypot(*column) for column in zip(*parts, strict=True)))


def norm(tensor: Tensor) -> float:
    return float(torch.linalg.vector_norm(widened(tensor)))


def widened(tensor: Tensor) -> Tensor:
    tensor = tensor.detach()
    if tensor.is_complex():
        return torch.view_as_real(tensor.resolve_conj())
    if not tensor.is_floating_point():
        return tensor.double()
    return tensor.float() if tensor.element_size() < 4 else tensor


def common_factor(pairs: Iterable[tuple[Tensor, Tensor]]) -> tuple[float, float]:
    """The factor that takes the first of each pair nearest the second, and the share left over."""
    sums = [0.0, 0.0, 0.0]
    for first, second in pairs:
        old, new = widened(first.to(second.device)).double(), widened(second).double()
        for index, product in enumerate((old * old, old * new, new * new)):
            sums[index] += float(product.sum())
    old_squares, products, new_squares = sums
    if not (old_squares and new_squares and math.isfinite(sum(sums))):
        return 1.0, math.inf
    return products / old_squares, math.sqrt(max(1 - products**2 / old_squares / new_squares, 0))


def precision_of(*tensors: Tensor) -> str:
    return coarsest(*(dtype_name(tensor.dtype) for tensor in tensors))


def coarsest(*precisions: str) -> str:
    return max(("float32", *precisions), key=lambda name: EPSILONS.get(name, 0))


def sample(tensor: Tensor, most: int) -> Tensor:
    """Up to so many values, spread over all of them."""
    return tensor.detach().take(_places(1, tensor.numel(), most, tensor.device))[0]


def sample_by_row(tensor: Tensor, most: int) -> Tensor:
    width = tensor.numel() // len(tensor)
    return tensor.detach().take(_places(len(tensor), width, most, tensor.device))


@functools.lru_cache(1024)
def _places(rows: int, width: int, most: int, device: torch.device) -> Tensor:
    """Multiples of a large prime, since an even stride would stay in one column or channel."""
    with torch.inference_mode(False):
        columns = torch.arange(min(width, most), device=device)
        columns = columns if width <= most else columns * 2_654_435_761 % width
        return torch.arange(rows, device=device)[:, None] * width + columns

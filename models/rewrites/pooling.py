"""Two-dimensional pools without padding, or without a pooling op."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .resize import two

Pair = int | Sequence[int]


def max_unpadded(
    input: Tensor,
    kernel_size: Pair,
    stride: Pair | None = None,
    padding: Pair = 0,
    dilation: Pair = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """Pads with the lowest number first. Zeros would be wrong for negative inputs."""
    if return_indices or not (ceil_mode or any(two(padding))):
        return NotImplemented
    kernel, steps, gaps = two(kernel_size), two(stride or kernel_size), two(dilation)
    pads = _pads(input, kernel, steps, two(padding), gaps, ceil_mode)
    return F.max_pool2d(F.pad(input, pads, value=_lowest(input)), kernel, steps, 0, gaps)


def max_by_slices(
    input: Tensor,
    kernel_size: Pair,
    stride: Pair | None = None,
    padding: Pair = 0,
    dilation: Pair = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """Tied values share the gradient, where the pool gives it all to the first."""
    if return_indices:
        return NotImplemented
    kernel, steps, gaps = two(kernel_size), two(stride or kernel_size), two(dilation)
    if ceil_mode or any(two(padding)):
        pads = _pads(input, kernel, steps, two(padding), gaps, ceil_mode)
        input = F.pad(input, pads, value=_lowest(input))
    for axis, size, step, gap in zip((-1, -2), kernel[::-1], steps[::-1], gaps[::-1], strict=True):
        reach = input.shape[axis] - gap * (size - 1)
        slices = (slice(n * gap, n * gap + reach, step) for n in range(size))
        input = functools.reduce(
            torch.maximum, [input[..., own] if axis == -1 else input[..., own, :] for own in slices]
        )
    return input


def average_by_convolution(
    input: Tensor,
    kernel_size: Pair,
    stride: Pair | None = None,
    padding: Pair = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    kernel, steps, (rows, columns) = two(kernel_size), two(stride or kernel_size), two(padding)
    pads = _pads(input, kernel, steps, (rows, columns), (1, 1), ceil_mode)
    area: int = kernel[0] * kernel[1]

    def means(x: Tensor, pads: Sequence[int]) -> Tensor:
        channels = x.shape[-3]
        weights = torch.full((channels, 1, *kernel), 1 / area, dtype=x.dtype, device=x.device)
        padded = F.pad(x, pads) if ceil_mode or any(pads) else x
        return F.conv2d(padded, weights, None, steps, groups=channels)

    if divisor_override:
        return means(input, pads) * (area / divisor_override)
    if not (ceil_mode or (any(pads) and not count_include_pad)):
        return means(input, pads)
    counted = torch.ones((1, 1, *input.shape[-2:]), dtype=input.dtype, device=input.device)
    if count_include_pad:
        counted = F.pad(counted, (columns, columns, rows, rows), value=1)
        return means(input, pads) / means(counted, (0, pads[1] - columns, 0, pads[3] - rows))[0]
    return means(input, pads) / means(counted, pads)[0]


def adaptive_average(input: Tensor, output_size: int | Sequence[int | None]) -> Tensor:
    """A mean, or else a constant matrix product along each axis."""
    sizes = _sizes(input, output_size)
    if sizes == [1, 1]:
        return input.mean((-2, -1), keepdim=True)
    matrices = []
    for old, new in zip(input.shape[-2:], sizes, strict=True):
        cell, pixel = (torch.arange(size, device=input.device) for size in (new, old))
        start, end = cell[:, None] * old // new, ((cell[:, None] + 1) * old + new - 1) // new
        matrices.append(((pixel >= start) & (pixel < end)).to(input.dtype) / (end - start))
    return matrices[0] @ input @ matrices[1].T


def adaptive_max(
    input: Tensor, output_size: int | Sequence[int | None], return_indices: bool = False
) -> Any:
    if return_indices:
        return NotImplemented
    for axis, new in zip((-2, -1), _sizes(input, output_size), strict=True):
        old = input.shape[axis]
        bounds = [(n * old // new, ((n + 1) * old + new - 1) // new) for n in range(new)]
        cells = [input.narrow(axis, a, b - a).amax(axis, keepdim=True) for a, b in bounds]
        input = torch.cat(cells, axis)
    return input


def _sizes(input: Tensor, wanted: int | Sequence[int | None]) -> list[int]:
    sizes = two(wanted)
    return [old if new is None else new for old, new in zip(input.shape[-2:], sizes, strict=True)]


def _lowest(x: Tensor) -> float:
    return torch.finfo(x.dtype).min if x.is_floating_point() else torch.iinfo(x.dtype).min


def _pads(
    input: Tensor, kernel: Pair, steps: Pair, padding: Pair, gaps: Pair, ceil_mode: bool
) -> list[int]:
    """For `F.pad`. In ceil mode a last window counts if it starts before the right padding."""
    pads: list[int] = []
    options = map(two, (kernel, steps, padding, gaps))
    for old, size, step, pad, gap in zip(input.shape[-2:], *options, strict=True):
        extra, span = 0, gap * (size - 1) + 1
        if ceil_mode:
            last = (old + 2 * pad - span + step - 1) // step * step
            # A branch on the size would hold an export to sizes like its example's.
            last = torch.sym_min(last, (old + pad - 1) // step * step)
            extra = torch.sym_max(last + span - old - 2 * pad, 0)
        pads = [pad, pad + extra, *pads]
    return pads

"""Resizing, sampling and shuffling pixels by indexing and reshaping."""

from typing import Any

import torch
from torch import Tensor
from torch._decomp import decomposition_table

from .resize import Scale, Size, is_cut_to, two

_aten = torch.ops.aten
_RESIZES = {
    "nearest": _aten.upsample_nearest2d.default,
    "bilinear": _aten.upsample_bilinear2d.default,
    "bicubic": _aten.upsample_bicubic2d.default,
}


def resize_by_index(
    input: Tensor,
    size: Size = None,
    scale_factor: Scale = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Any:
    if mode not in _RESIZES or antialias or input.ndim != 4:
        return NotImplemented
    scales = (None, None) if recompute_scale_factor else two(scale_factor)
    shortcuts = {"nearest": (1, 2), "bilinear": () if align_corners else (1,)}.get(mode, ())
    if not recompute_scale_factor and any(is_cut_to(n, input, scale_factor) for n in shortcuts):
        return NotImplemented
    corners = () if mode == "nearest" else (bool(align_corners),)
    resize = decomposition_table[_RESIZES[mode]]
    return resize(input, _new_size(input, size, scale_factor), *corners, *scales)


def nearest_by_repeating(
    input: Tensor, size: Size = None, scale_factor: Scale = None, mode: str = "nearest", **_: Any
) -> Any:
    """For whole factors only."""
    if mode != "nearest" or input.ndim != 4 or any(s and s % 1 for s in two(scale_factor)):
        return NotImplemented
    (*batch, height, width), (rows, columns) = input.shape, _new_size(input, size, scale_factor)
    if rows % height or columns % width:
        return NotImplemented
    copies = (*batch, height, rows // height, width, columns // width)
    return input[..., None, :, None].expand(copies).reshape(*batch, rows, columns)


def grid_sample(
    input: Tensor,
    grid: Tensor,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool | None = None,
) -> Any:
    if input.ndim != 4:
        return NotImplemented
    sample = decomposition_table[_aten.grid_sampler_2d.default]
    how = ("bilinear", "nearest", "bicubic").index(mode)
    padding = ("zeros", "border", "reflection").index(padding_mode)
    return sample(input, grid, how, padding, bool(align_corners))


def pixel_shuffle(input: Tensor, upscale_factor: int) -> Any:
    return decomposition_table[_aten.pixel_shuffle.default](input, upscale_factor)


def pixel_unshuffle(input: Tensor, downscale_factor: int) -> Any:
    return decomposition_table[_aten.pixel_unshuffle.default](input, downscale_factor)


def _new_size(input: Tensor, size: Size, scale_factor: Scale) -> list[int]:
    if size is not None:
        return list(two(size))
    return [
        torch.sym_int(old * f) for old, f in zip(input.shape[2:], two(scale_factor), strict=True)
    ]

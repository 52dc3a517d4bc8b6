"""Simple relations between two tensors. Each must account for the whole difference."""

import itertools
import math

import numpy as np
import torch
from torch import Tensor

_BLUR_RADII = (1, 2, 3, 4, 7)
_FITTED_ROWS = 3000


def relation(old: Tensor, new: Tensor, tolerance: float) -> str | None:
    """A phrase for how `new` relates to `old`. `tolerance` is absolute."""
    if not (old.isfinite().all() and new.isfinite().all()) or old.numel() < 4:
        return None
    old, new = old.double(), new.double()
    found = (find(old, new, tolerance) for find in (_permutation, _affine, _border, _blur))
    return next(filter(None, found), None)


def _permutation(old: Tensor, new: Tensor, tolerance: float) -> str | None:
    def same_values(rows: int) -> bool:
        one, other = (tensor.reshape(rows, -1).sort().values for tensor in (old, new))
        return bool((one - other).abs().max() <= tolerance)

    if not same_values(1) or old.unique().numel() < 3:
        return None
    if old.ndim == 1:
        return "the same values, permuted"
    for axis in range(old.ndim):
        slices = [t.movedim(axis, 0).flatten(1) for t in (old, new)]
        mix = torch.rand(slices[0].shape[1], generator=torch.Generator().manual_seed(0)).double()
        one, other = (part[(part @ mix).argsort()] for part in slices)
        if (one - other).abs().max() <= tolerance:
            what = ("the samples", "the channels (axis 1)", f"axis {axis}")[min(axis, 2)]
            return f"the same values with {what} permuted"
    if same_values(len(old)):
        return "the same values, permuted within each sample"
    return "the same values, permuted across samples: one sample gets another's"


def _affine(old: Tensor, new: Tensor, tolerance: float) -> str | None:
    factor = float((old * new).sum() / old.square().sum().clamp(min=1e-300))
    if factor and (new - factor * old).abs().max() <= tolerance:
        return f"the reference's times a constant factor, {factor:.7g}"
    offset = float((new - old).mean())
    if (new - old - offset).abs().max() <= tolerance:
        return f"the reference's plus a constant offset, {offset:.7g}"
    return None


def _border(old: Tensor, new: Tensor, tolerance: float) -> str | None:
    if old.ndim < 3:
        return None
    apart = ((old - new).abs() > tolerance).flatten(0, 1).any(0)
    for width in range(1, min(apart.shape) // 4 + 1):
        inside = apart[(slice(width, -width),) * apart.ndim]
        if apart.sum() > 1 and not inside.any():
            return f"the reference's, except at the border (the outer {width} of each side)"
    return None


def _blur(old: Tensor, new: Tensor, tolerance: float) -> str | None:
    """Fit one small kernel that takes `old` to `new`, away from the border."""
    if old.ndim < 3:
        return None
    axes = min(old.ndim - 2, 2)
    for (source, target, phrase), radius in itertools.product(
        (
            (old, new, "a blur of the reference's"),
            (new, old, "sharper: the reference's is a blur of it"),
        ),
        _BLUR_RADII,
    ):
        width = 2 * radius + 1
        margins = [max(side // 4, radius) for side in old.shape[-axes:]]
        sides = [side - 2 * margin for side, margin in zip(old.shape[-axes:], margins, strict=True)]
        if min(sides) < 1:
            continue
        planes = -(-4 * _FITTED_ROWS // math.prod(sides))
        windows, centres = (t.reshape(-1, *t.shape[-axes:])[:planes] for t in (source, target))
        for axis, (margin, side) in enumerate(zip(margins, sides, strict=True), 1):
            windows = windows.narrow(axis, margin - radius, side + 2 * radius).unfold(
                axis, width, 1
            )
            centres = centres.narrow(axis, margin, side)
        rows = torch.randperm(centres.numel(), generator=torch.Generator().manual_seed(0))[
            :_FITTED_ROWS
        ]
        chosen = np.unravel_index(rows.numpy(), centres.shape)
        terms, wanted = windows[chosen].flatten(1), centres[chosen]
        if len(rows) < 2 * width**axes:
            continue
        kernel = torch.linalg.lstsq(terms, wanted[:, None], driver="gelsd").solution[:, 0]
        exact = (terms @ kernel - wanted).abs().max() <= tolerance
        if exact and kernel.min() > -1e-3 and abs(kernel.sum() - 1) < 1e-3:
            if kernel.max() < 0.999:
                taps = kernel.view(-1, width).sum(0).round(decimals=4).abs().tolist()
                return (
                    f"{phrase}: away from the border, by [{', '.join(f'{t:g}' for t in taps)}] "
                    "along a row"
                )
            shift = [
                radius - int(i) for i in np.unravel_index(int(kernel.argmax()), (width,) * axes)
            ]
            if any(shift):
                return f"the reference's, shifted by {shift}"
    return None

"""Simple relations between two tensors. Each must account for the whole difference."""

import itertools
import math
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

_BLUR_RADII = (1, 2, 3, 4, 7)
_FITTED_ROWS = 3000


def relation(old: Tensor, new: Tensor, tolerance: float, axes: Sequence[str]) -> str | None:
    """A phrase for how `new` relates to `old`. `tolerance` is absolute; `axes` are their names."""
    if not (old.isfinite().all() and new.isfinite().all()) or old.numel() < 4:
        return None
    old, new = old.double(), new.double()
    return (
        _permutation(old, new, tolerance, axes)
        or _affine(old, new, tolerance, axes)
        or _border(old, new, tolerance)
        or _shift(old, new, tolerance, axes)
        or _blur(old, new, tolerance)
    )


def named_factor(factor: float, sizes: Iterable[int]) -> str:
    """With its formula, where that is a simple one in one of the `sizes`."""
    formulas: dict[str, float] = {}
    for n in (size for size in sizes if size > 1):
        ratios = {
            f"{n}": n,
            f"1/{n}": 1 / n,
            f"{n}/{n - 1}": n / (n - 1),
            f"{n - 1}/{n}": 1 - 1 / n,
        }
        formulas |= ratios | {f"sqrt({words})": ratio**0.5 for words, ratio in ratios.items()}
    words = min(formulas, key=lambda words: abs(formulas[words] / factor - 1), default="")
    exact = formulas.get(words, 1)
    fits = abs(factor - exact) < min(1e-3 * abs(exact - 1), 1e-5 * exact)
    return f"{factor:.7g}" + (f", which is {words}" if fits and not words.isdecimal() else "")


def _permutation(old: Tensor, new: Tensor, tolerance: float, axes: Sequence[str]) -> str | None:
    def same_values(rows: int) -> bool:
        one, other = (tensor.reshape(rows, -1).sort().values for tensor in (old, new))
        return bool((one - other).abs().max() <= tolerance)

    if not same_values(1) or old.unique().numel() < 3:
        return None
    for axis in range(old.ndim):
        slices = [t.movedim(axis, 0).reshape(old.shape[axis], -1) for t in (old, new)]
        mix = torch.rand(slices[0].shape[1], generator=torch.Generator().manual_seed(0)).double()
        one, other = ((part @ mix).argsort() for part in slices)
        if (slices[0][one] - slices[1][other]).abs().max() <= tolerance:
            what = ("the samples", "the channels (axis 1)", axes[axis])[min(axis, 2)]
            what = axes[axis] if "heads" in axes[axis] or old.ndim == 1 else what
            return f"the same values with {what} permuted: {_order(one[other.argsort()].tolist())}"
    for first, second in itertools.combinations(range(old.ndim), 2):
        swapped = old.transpose(first, second).reshape(old.shape)
        if (swapped - new).abs().max() <= tolerance and first:
            return f"the same values, permuted as if axes {first} and {second} were transposed"
    if same_values(len(old)):
        return "the same values, permuted within each sample"
    return "the same values, permuted across samples: one sample gets another's"


def _order(sources: list[int]) -> str:
    """`sources` says which of the reference's each of the candidate's is."""
    size = len(sources)
    if sources == [(sources[0] + n) % size for n in range(size)]:
        return f"rolled by {(size // 2 - sources[0]) % size - size // 2}"
    if sources == sorted(sources, reverse=True):
        return "reversed"
    return f"in the order [{', '.join(map(str, sources[:12]))}{', ...' if size > 12 else ''}]"


def _affine(old: Tensor, new: Tensor, tolerance: float, axes: Sequence[str]) -> str | None:
    factor = float((old * new).sum() / old.square().sum().clamp(min=1e-300))
    if factor and (new - factor * old).abs().max() <= tolerance:
        spans = itertools.combinations(range(old.ndim + 1), 2)
        sizes = [*old.shape, *(math.prod(old.shape[start:end]) for start, end in spans)]
        groups = [size // g for size in sizes for g in (2, 4, 8, 16, 32) if size % g == 0]
        return f"the reference's times a constant factor, {named_factor(factor, sizes + groups)}"
    offset = float((new - old).mean())
    if (new - old - offset).abs().max() <= tolerance:
        return f"the reference's plus a constant offset, {offset:.7g}"
    for axis, size in enumerate(old.shape):
        one, other = (x.movedim(axis, 0).reshape(size, -1) for x in (old, new))
        changed = ((one - other).abs() > tolerance).any(1)
        if one.shape[1] < 4 or 2 * changed.sum() <= size:  # then where it differs says more
            continue
        factors = (one * other).sum(1, True) / one.square().sum(1, True).clamp(min=1e-300)
        if factors.all() and (other - factors * one).abs().max() <= tolerance:
            return f"the reference's times a factor for each index of {axes[axis]}"
        if (other - one - (other - one).mean(1, True)).abs().max() <= tolerance:
            return f"the reference's plus an offset for each index of {axes[axis]}, such as a bias"
    return None


def _shift(old: Tensor, new: Tensor, tolerance: float, axes: Sequence[str]) -> str | None:
    for (axis, size), step in itertools.product(enumerate(old.shape), (1, -1, 2, -2)):
        if size > 2 * abs(step) + 1:
            kept = size - abs(step)
            one, other = old.narrow(axis, max(-step, 0), kept), new.narrow(axis, max(step, 0), kept)
            if one.numel() > 3 and (one - other).abs().max() <= tolerance:
                return f"the reference's, shifted by {step} along {axes[axis]}"
    return None


def _border(old: Tensor, new: Tensor, tolerance: float) -> str | None:
    if old.ndim < 3:
        return None
    apart = ((old - new).abs() > tolerance).flatten(0, 1).any(0)
    for width in range(1, min(apart.shape) // 4 + 1):
        inside = apart[(slice(width, -width),) * apart.ndim]
        if not inside.any():
            for axis, size in enumerate(apart.shape):  # on one side only, where it is says more
                if not all(apart.narrow(axis, n, size - width).any() for n in (0, width)):
                    return None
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

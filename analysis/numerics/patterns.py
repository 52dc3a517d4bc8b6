"""Patterns in the difference of two tensors: a simple relation, or the place where it lies."""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from ..errors import listed

_BLUR_RADII = (1, 2, 3, 4, 7)
_FITTED_ROWS = 3000
_BY_CHANCE = 1e-4
_HEADS = "heads"
_ATTENTION = ("samples", _HEADS, "positions", "channels")
_IMAGES = ("samples", "channels", "rows", "columns")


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
    is_plain = f"{factor:.7g}".isdecimal()
    return f"{factor:.7g}" + (f", which is {words}" if fits and not is_plain else "")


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
            what = axes[axis] if _HEADS in axes[axis] or old.ndim == 1 else what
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


def axis_names(ndim: int, calls: Mapping[str, int], *, weight: bool = False) -> list[str]:
    """By the ops that ran, where they tell what the axes are."""
    ops, names = " ".join(calls), [f"axis {axis}" for axis in range(ndim)]
    meanings: Sequence[str] = ()
    if weight:
        meanings = ("rows", "columns") if ndim == 2 else ()
    elif ndim == 4 and ("attention" in ops or ("softmax" in ops and "matmul" in ops)):
        meanings = _ATTENTION
    elif ndim == 4 and any(op in ops for op in ("2d", "interpolate", "grid_sample", "pixel_")):
        meanings = _IMAGES
    return [f"{n} (the {m})" for n, m in zip(names, meanings, strict=False)] or names


def locate(
    old: Tensor, new: Tensor, apart: Tensor, axes: Sequence[str], given: Mapping[str, Tensor]
) -> str | None:
    """A phrase such as "only from index 64 on along axis 2". `given` are the inputs by name."""
    count = int(apart.sum())
    if not count or apart.numel() == 1:
        return None
    if count == 1:
        parts = [f"only at {apart.nonzero()[0].tolist()}"]
    else:
        parts = [p for a in range(apart.ndim) if (p := _along(apart, a, axes[a]))][:3]
        parts += filter(
            None, [_by_input(apart, given) or (_growth(old, new, axes) if count > 500 else None)]
        )
    if not parts and 2 * count < apart.numel():
        parts = [f"in only {100 * count / apart.numel():.2g}% of its values"]
    for side, values in ("reference", old), ("candidate", new):
        if not values[apart].any():
            return f"{', and '.join(parts) or 'throughout'}, where the {side}'s is exactly 0"
    return ", and ".join(parts) or None


def peak(gap: Tensor, given: Mapping[str, Tensor]) -> str | None:
    """For an op on single values, the input at which they differ most."""
    for name, x in given.items():
        if x.shape == gap.shape and x.is_floating_point() and gap.numel() >= 64:
            ordered = gap.flatten()[x.flatten().argsort()].nan_to_num(0, 0)
            if ordered.diff().abs().mean() < 0.1 * ordered.mean():
                return f"most where {name} is near {float(x.flatten()[gap.argmax()]):.2g}"
    return None


def _along(apart: Tensor, axis: int, name: str) -> str | None:
    slices = apart.movedim(axis, 0).reshape(apart.shape[axis], -1)
    hit, size = slices.any(1), len(slices)
    found, spared = hit.nonzero()[:, 0].tolist(), (~hit).nonzero()[:, 0].tolist()
    chance = (1 - float(slices.double().mean())) ** (slices.shape[1] * len(spared))
    if not spared or (chance > _BY_CHANCE and not (len(found) == 1 and slices.sum() >= 4)):
        return None
    if len(found) == 1:
        where = f"only at index {found[0]}" + (", the last," if found[0] == size - 1 else "")
    elif found == list(range(found[0], size)):
        where = f"only from index {found[0]} on"
    elif found == list(range(found[0], found[-1] + 1)):
        where = f"only from index {found[0]} to {found[-1]}"
    elif size > 5 and found == list(range(found[0], size, step := found[1] - found[0])):
        where = f"only at one index in {step}, from {found[0]},"
    elif min(len(spared), len(found)) > 8:
        return None
    elif len(spared) < len(found):
        where = f"at all indices but {listed(list(map(str, spared)), 8)}"
    else:
        where = f"only at indices {listed(list(map(str, found)), 8)}"
    return f"{where} along {name}"


def _by_input(apart: Tensor, given: Mapping[str, Tensor]) -> str | None:
    if apart.all() or apart.sum() < 4:
        return None
    for name, x in given.items():
        if x.shape != apart.shape or x.is_complex():
            continue
        if x.dtype == torch.bool and (torch.equal(x, apart) or torch.equal(~x, apart)):
            return f"just where {name} is {bool(x[apart][0])}"
        inside, outside = x[apart].double(), x[~apart].double()
        if inside.min() > outside.max():
            return f"only where {name} is {float(inside.min()):.3g} or more"
        if inside.max() < outside.min():
            return f"only where {name} is {float(inside.max()):.3g} or less"
        if inside.abs().min() > outside.abs().max():
            return f"only where {name} is {float(inside.abs().min()):.3g} or more in size"
    return None


def _growth(old: Tensor, new: Tensor, axes: Sequence[str]) -> str | None:
    gap = (old.double() - new.double()).nan_to_num(0, 0, 0)
    for axis, size in enumerate(gap.shape):
        if size >= 16:
            errors, sizes = (
                torch.stack([part.square().mean().sqrt() for part in x.tensor_split(4, axis)])
                for x in (gap, old.double().nan_to_num(0, 0, 0))
            )
            shares = errors / sizes
            if (shares.diff() > 0).all() and shares[-1] > 3 * shares[0] > 0:
                return (
                    f"more and more along {axes[axis]}: {float(shares[0]):.2g} of its size in the "
                    f"first quarter, and {float(shares[-1]):.2g} in the last"
                )
    return None

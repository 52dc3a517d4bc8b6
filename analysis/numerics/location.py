"""Where two tensors differ, and where they do not."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from ..errors import listed

_BY_CHANCE = 1e-4
_ATTENTION = ("samples", "heads", "positions", "channels")
_IMAGES = ("samples", "channels", "rows", "columns")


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

"""Saying how the same items were prepared otherwise, and showing one. Needs only NumPy."""

import itertools
from collections.abc import Iterator

import numpy as np

from ..numerics.steps import ShownItem
from ..tensors.distances import Array, relative_error

_EXPLAINED, _CORRELATED = 1e-3, 0.5
_MOST_PIXELS, _MOST_TOKENS = 128, 200


def axis_orders(old: tuple[int, ...], new: tuple[int, ...]) -> Iterator[tuple[int, ...]]:
    """Those that turn one shape of a batch into the other, and leave the items first."""
    for order in itertools.permutations(range(1, min(len(old), 5))):
        if len(old) <= 5 and tuple(old[axis] for axis in order) == new[1:]:
            yield 0, *order


@np.errstate(all="ignore")
def prepared_how(old: Array, new: Array, otherwise: str) -> str | None:
    """None if they may be other items; `otherwise` if they are alike, but by no simple rule.

    Both have an index for each item, and the same shape but for the order of their axes.
    """
    if new.dtype.kind != "f" and new.dtype != np.uint8 and old.shape == new.shape:
        rows = (old != new).reshape(len(new), -1).mean(1)
        return None if rows.max() > 0.5 else f"{rows.mean():.1%} of its values differ"
    old, new = old.astype(float), new.astype(float)
    if not (np.isfinite(old).all() and np.isfinite(new).all()):
        return None
    layouts = [("", old)]
    if old.shape != new.shape:
        orders = axis_orders(old.shape, new.shape)
        layouts = [(f"its axes are in the order {order}", old.transpose(order)) for order in orders]
    for layout, laid_out in layouts:
        for moved, candidate in _rearrangements(laid_out):
            for axis in dict.fromkeys((None, 1, old.ndim - 1) if old.ndim > 1 else (None,)):
                if (line := _straight_line(candidate, new, axis)) is not None:
                    return " and ".join(filter(None, (layout, moved, line))) or otherwise
    alike = (layout for layout, laid_out in layouts if _are_alike(laid_out, new))
    return next((" and ".join(filter(None, (layout, otherwise))) for layout in alike), None)


def _rearrangements(old: Array) -> Iterator[tuple[str, Array]]:
    yield "", old
    for axis in range(1, old.ndim):
        colours = " (RGB against BGR)" if old.shape[axis] == 3 and old.ndim > 3 else ""
        yield f"axis {axis} is reversed{colours}", np.flip(old, axis)
    if old.ndim > 2 and old.shape[-1] == old.shape[-2]:
        yield "its last two axes are exchanged", old.swapaxes(-1, -2)
    if old.ndim > 3:
        reshaped = np.moveaxis(old, 1, -1).reshape(old.shape)
        yield (
            "its channels come last in memory, as after a reshape in place of a transpose",
            reshaped,
        )


def _are_alike(old: Array, new: Array) -> bool:
    """Each item is near its counterpart, or is nearer to that than to any other."""
    if relative_error(old, new) < 0.01:
        return True
    one, other = ((x - x.mean(0)).reshape(len(x), -1)[:256] for x in (old, new))
    if min(one.shape) <= 3:
        return False
    one, other = (x / np.linalg.norm(x, axis=1, keepdims=True) for x in (one, other))
    correlations = one @ other.T
    found = correlations.argmax(1) == np.arange(len(one))
    return bool(
        correlations.diagonal().min() > _CORRELATED or (len(one) >= 16 and found.mean() > 0.9)
    )


def _straight_line(old: Array, new: Array, axis: int | None) -> str | None:
    """The scale and offset that account for all of the difference, for each index of `axis`."""
    x, y = (
        t.reshape(1, -1) if axis is None else np.moveaxis(t, axis, 0).reshape(t.shape[axis], -1)
        for t in (old, new)
    )
    dx, dy = x - x.mean(1, keepdims=True), y - y.mean(1, keepdims=True)
    scale = np.nan_to_num((dx * dy).sum(1) / np.square(dx).sum(1), nan=1)
    offset = y.mean(1) - scale * x.mean(1)
    left, whole, gap = map(np.linalg.norm, (dy - scale[:, None] * dx, dy, y - x))
    if x.shape[1] < 4 or left > _EXPLAINED * whole or (left > 1e-6 * whole and left > 0.05 * gap):
        return None

    def shown(values: Array) -> str:
        texts = [f"{value:.4g}" for value in values[:4].tolist()] + ["..."] * (len(values) > 4)
        return texts[0] if len(values) == 1 else f"({', '.join(texts)})"

    parts = [f"times {shown(scale)}"] if abs(scale - 1).max() > 1e-5 else []
    parts += [f"plus {shown(offset)}"] if abs(offset).max() > 1e-5 * abs(y).max() else []
    along = "" if axis is None else f", along axis {axis}"
    return f"it is the baseline's {' '.join(parts)}{along}" if parts else ""


def shown_pair(old: Array, new: Array) -> tuple[ShownItem, ShownItem] | None:
    items = [item for array in (old, new) if (item := _as_shown(array))]
    return (items[0], items[1]) if len(items) == 2 else None


def _as_shown(item: Array) -> ShownItem | None:
    if item.ndim == 1 and item.dtype.kind != "f":
        return ShownItem(text=" ".join(map(str, item[:_MOST_TOKENS].tolist())))
    item = item[..., None] if item.ndim == 2 else item
    if item.ndim == 3 and item.shape[0] in (1, 3):
        item = np.moveaxis(item, 0, -1)
    if item.ndim != 3 or item.shape[-1] not in (1, 3) or min(item.shape[:2]) < 4:
        return None
    stride = -(-max(item.shape[:2]) // _MOST_PIXELS)
    pixels = np.nan_to_num(item[::stride, ::stride].astype(float), posinf=0, neginf=0)
    return ShownItem(pixels=pixels.tolist())

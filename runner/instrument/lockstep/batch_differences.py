"""Saying how two batches differ: other items, or the same ones prepared otherwise."""

import gc
from contextlib import suppress
from typing import NamedTuple

import torch
from torch import Tensor

from runner.analysis.numerics.steps import ShownItem
from runner.analysis.report import step_wording as words
from runner.instrument.lockstep.items import Match, as_rows
from runner.instrument.lockstep.measures import distance, widened
from runner.instrument.lockstep.records import CallRecord

_EXPLAINED, _CORRELATED = 1e-3, 0.5
_MOST_PIXELS, _MOST_TOKENS = 128, 200


class BatchDifference(NamedTuple):
    cause: str
    place: str | None = None
    size: float | None = None
    are_same_items: bool = False
    shown: tuple[ShownItem, ShownItem] | None = None
    """The baseline's and the variant's."""


def describe(own: CallRecord, match: Match) -> BatchDifference:
    for name, other in match.names.items():
        mine, first = own.inputs[name].cpu(), match.first.inputs.get(other, own.inputs[name])
        rows = as_rows(mine, match.count, match.axis)
        theirs = match.input(other, mine)
        old_rows = as_rows(first, match.counts[match.first], match.axis)
        if rows is None or old_rows is None:
            rows, old_rows, theirs = (
                mine[None],
                first[None],
                theirs if theirs is None else theirs[None],
            )
        elif theirs is not None:
            theirs = as_rows(theirs, match.count, match.axis)
        size = None if theirs is None else distance(theirs, rows).relative
        if theirs is None or (
            match.is_padded and rows.shape[1:] != old_rows.shape[1:] and not size
        ):
            shapes = words.against(tuple(rows.shape[1:]), tuple(old_rows.shape[1:]))
            cause = f"An item of {name} has the shape {shapes}"
            cause += ", and the same values as far as both go." if size == 0 else "."
            return BatchDifference(cause, name, None, size == 0, _shown(old_rows[0], rows[0]))
        if size and (size > 1e-5 or size >= match.error):
            is_first = name == next(iter(match.names))
            how = _prepared_how(theirs, rows, size)
            if not how and (not is_first or _same_targets(own, match)):
                how = f"its values differ {words.amount(size)}"
            row = int((theirs != rows).reshape(len(rows), -1).any(1).int().argmax())
            cause = f"The items are the same, but {name} is prepared otherwise: {how}."
            cause = cause if how else _other_items(own, match, theirs, rows)
            return BatchDifference(cause, name, size, bool(how), _shown(theirs[row], rows[row]))
    return BatchDifference("The variant has other items.")


def other_targets(own: CallRecord, match: Match) -> str | None:
    if not (both := _targets(own, match)) or distance(*both).relative < 1e-5:
        return None
    old, new = both
    changed = (old != new).flatten().nonzero()[:, 0]
    example = words.against(new.flatten()[changed[0]].item(), old.flatten()[changed[0]].item())
    return f"{len(changed):,} of {new.numel():,} values differ; the first is {example}"


def _targets(own: CallRecord, match: Match) -> tuple[Tensor, Tensor] | None:
    new = None if own.targets is None else own.targets.cpu()
    old = None if new is None else match.values(lambda call: call.targets, new)
    return None if old is None or new is None else (old, new)


def _same_targets(own: CallRecord, match: Match) -> bool:
    """In a way that chance does not explain."""
    both = _targets(own, match)
    return (
        both is not None
        and len(both[1].flatten()) >= 8
        and len(both[1].unique()) > 1
        and not other_targets(own, match)
    )


def _other_items(own: CallRecord, match: Match, theirs: Tensor, rows: Tensor) -> str:
    known = {hash(row.tobytes()) for row in widened(theirs).flatten().view(len(theirs), -1).numpy()}
    mine = widened(rows).to(widened(theirs).dtype).flatten().view(len(rows), -1).numpy()
    shared = sum(hash(row.tobytes()) in known for row in mine)
    cause = "The variant has other items"
    cause += f": {shared} of a call's {len(rows)} are the baseline's." if shared else "."
    if (both := _targets(own, match)) and not both[1].is_floating_point():
        old, new = (len(targets.unique()) for targets in both)
        if 2 * new <= old or 2 * old <= new:
            held = "a single class" if new == 1 else f"{new} classes"
            cause += f" Its targets hold {held}, against {old}."
    return cause


def _prepared_how(old: Tensor, new: Tensor, size: float) -> str | None:
    """Both have an index for each item."""
    if not new.is_floating_point() and new.dtype != torch.uint8:
        share = float((old != new).double().mean())
        whole_rows = (old != new).reshape(len(new), -1).double().mean(1).max() > 0.5
        return None if whole_rows else f"{share:.1%} of its values differ"
    old, new = widened(old).double(), widened(new).double()
    if not (old.isfinite().all() and new.isfinite().all()):
        return None
    tries = [("", old)] + [(f"axis {a} is reversed", old.flip(a)) for a in range(1, old.ndim)]
    if old.ndim > 2 and old.shape[-1] == old.shape[-2]:
        tries.append(("its last two axes are exchanged", old.transpose(-1, -2)))
    for moved, candidate in tries:
        for axis in dict.fromkeys((None, 1, old.ndim - 1) if old.ndim > 1 else (None,)):
            if (line := _straight_line(candidate, new, axis)) is not None:
                return (
                    " and ".join(filter(None, (moved, line))) or f"it differs {words.amount(size)}"
                )
    flat_old, flat_new = ((x - x.mean(0)).reshape(len(x), -1) for x in (old, new))
    correlations = torch.cosine_similarity(flat_old, flat_new)
    is_alike = len(old) > 3 and flat_old.shape[1] > 3 and correlations.min() > _CORRELATED
    return f"its values differ {words.amount(size)}" if is_alike or size < 0.01 else None


def _straight_line(old: Tensor, new: Tensor, axis: int | None) -> str | None:
    """The scale and offset that account for all of the difference, for each index of `axis`."""
    x, y = (t.reshape(1, -1) if axis is None else t.movedim(axis, 0).flatten(1) for t in (old, new))
    dx, dy = x - x.mean(1, keepdim=True), y - y.mean(1, keepdim=True)
    scale = ((dx * dy).sum(1) / dx.square().sum(1)).nan_to_num(1)
    offset = y.mean(1) - scale * x.mean(1)
    left = (dy - scale[:, None] * dx).norm()
    if (
        x.shape[1] < 4
        or left > _EXPLAINED * dy.norm()
        or (left > 0 and left > 0.05 * (y - x).norm())
    ):
        return None

    def shown(values: Tensor) -> str:
        texts = [f"{value:.4g}" for value in values[:4].tolist()]
        return (
            texts[0] if len(values) == 1 else f"({', '.join(texts + ['...'] * (len(values) > 4))})"
        )

    parts = [f"times {shown(scale)}"] if (scale - 1).abs().max() > 1e-5 else []
    parts += [f"plus {shown(offset)}"] if offset.abs().max() > 1e-5 * y.abs().max() else []
    along = "" if axis is None else f", along axis {axis}"
    return f"it is the baseline's {' '.join(parts)}{along}" if parts else ""


def _shown(old: Tensor, new: Tensor) -> tuple[ShownItem, ShownItem] | None:
    items = [item for tensor in (old, new) if (item := _as_shown(tensor))]
    return (items[0], items[1]) if len(items) == 2 else None


def _as_shown(item: Tensor) -> ShownItem | None:
    if item.ndim == 1 and not item.is_floating_point():
        tokens = item[:_MOST_TOKENS].tolist()
        return ShownItem(text=" ".join(map(str, tokens)) + _decoded(tokens))
    item = item[..., None] if item.ndim == 2 else item
    if item.ndim == 3 and item.shape[0] in (1, 3):
        item = item.movedim(0, -1)
    if (
        item.ndim != 3
        or item.shape[-1] not in (1, 3)
        or min(item.shape[:2]) < 4
        or item.is_complex()
    ):
        return None
    stride = -(-max(item.shape[:2]) // _MOST_PIXELS)
    return ShownItem(pixels=item[::stride, ::stride].float().nan_to_num(0, 0, 0).tolist())


def _decoded(tokens: list[int]) -> str:
    for found in gc.get_objects():
        if "Tokenizer" in type(found).__name__ and hasattr(type(found), "decode"):
            with suppress(Exception):
                return f"\n\nAs the variant's tokenizer reads it: {found.decode(tokens)}"
    return ""

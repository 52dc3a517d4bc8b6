"""Saying how two batches differ: other items, or the same ones preprocessed differently."""

import gc
from contextlib import suppress
from typing import NamedTuple

from torch import Tensor

from runner.analysis.numerics.steps import ShownItem
from runner.analysis.outputs.preparation import prepared_how, shown_pair
from runner.analysis.report import step_wording as words
from runner.analysis.tensors.values import as_array
from runner.instrument.lockstep.items import Match, as_rows
from runner.instrument.lockstep.measures import distance, widened
from runner.instrument.lockstep.records import CallRecord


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
            differ = f"its values differ {words.amount(size)}"
            how = prepared_how(as_array(theirs), as_array(rows), differ)
            if not how and (not is_first or _same_targets(own, match)):
                how = differ
            row = int((theirs != rows).reshape(len(rows), -1).any(1).int().argmax())
            cause = f"The items are the same, but {name} is preprocessed differently: {how}."
            cause = cause if how else _other_items(own, match, theirs, rows)
            return BatchDifference(cause, name, size, bool(how), _shown(theirs[row], rows[row]))
    return BatchDifference("The variant has different items.")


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
    cause = "The variant has different items"
    cause += f": {shared} of a call's {len(rows)} are the baseline's." if shared else "."
    if (both := _targets(own, match)) and not both[1].is_floating_point():
        old, new = (len(targets.unique()) for targets in both)
        if 2 * new <= old or 2 * old <= new:
            held = "a single class" if new == 1 else f"{new} classes"
            cause += f" Its targets hold {held}, and the baseline's hold {old}."
    return cause


def _shown(old: Tensor, new: Tensor) -> tuple[ShownItem, ShownItem] | None:
    def decoded(item: ShownItem) -> ShownItem:
        tokens = [int(word) for word in (item.text or "").split() if word.isdecimal()]
        return ShownItem(text=f"{item.text}{_decoded(tokens)}") if tokens else item

    pair = shown_pair(as_array(old), as_array(new))
    return pair and (decoded(pair[0]), decoded(pair[1]))


def _decoded(tokens: list[int]) -> str:
    for found in gc.get_objects():
        if "Tokenizer" in type(found).__name__ and hasattr(type(found), "decode"):
            with suppress(Exception):
                return f"\n\nAs the variant's tokenizer reads it: {found.decode(tokens)}"
    return ""

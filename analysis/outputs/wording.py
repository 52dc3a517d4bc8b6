"""A comparison of outputs in plain words."""

from collections.abc import Iterator

from ..errors import counted, percent
from .changes import ROUNDING, MovedItem, OutputChanges, OutputError

_OTHER_OUTPUTS = 3
AS_WELL = "Its score is within the margin, but it is not the same model"


def predictions(found: OutputChanges) -> str:
    if not found.predictions:
        return "The outputs are not known to be scores of classes, so no predictions are compared."
    if found.may_have_changed:
        return (
            f"Up to {found.may_have_changed:,} of {found.predictions:,} predictions may have "
            "changed: the order of their classes did, and the code was not seen to predict. The "
            f"largest output changed for {found.changed:,}. If that is its prediction, set "
            "task.class_axis (1 for logits of shape (N, classes)), or take the argmax in torch."
        )
    if found.unseen:
        return f"The share of changed predictions is not known. Not compared: {found.unseen[0]}."
    what = {"position": "predictions of tokens or pixels", "sequence": "generated sequences"}
    share = f" ({percent(found.changed / found.predictions)})" if found.changed else ""
    return (
        f"{found.changed:,} of {found.predictions:,} {what.get(found.per, 'predictions')} "
        f"changed{share}."
    )


def error(found: OutputChanges) -> str:
    if found.error is None:
        return "No output could be compared."
    if found.identical:
        return f"The outputs are equal on every item ({found.items:,})."
    others = [
        f"{name}: {_sizes(own)}" for name, own in found.by_output.items() if own != found.error
    ]
    also = f" Other outputs: {'; '.join(others[:_OTHER_OUTPUTS])}." if others else ""
    also += f" That leaves out {found.broken:,} items that are not finite." if found.broken else ""
    return f"Output error on {counted(found.items, 'item')}: {_sizes(found.error)}.{also}"


def sentences(found: OutputChanges) -> Iterator[str]:
    yield from (predictions(found), error(found))
    if found.worst:
        yield f"Items that moved most: {'; '.join(map(_moved, found.worst[:3]))}."
    if found.mended:
        yield f"On {found.mended:,} items only the baseline has values that are not finite."
    yield from where(found)
    yield from found.notes


def where(found: OutputChanges) -> Iterator[str]:
    yield from (one.cause for one in found.deployed.differences) if found.deployed else ()
    if found.inside and found.inside.finding:
        yield f"On the first batch: {found.inside.finding}"


def not_the_same(found: OutputChanges) -> str | None:
    """What `equivalent` must not be read without."""
    relative = max((own.relative for own in found.by_output.values()), default=0)
    parts = [f"its outputs differ by {percent(relative)}"] if relative > ROUNDING else []
    if found.may_have_changed:
        parts.append("some predictions may have changed")
    if found.share_changed:
        parts.append(f"{percent(found.share_changed)} of its predictions changed")
    return f"{AS_WELL}: {', and '.join(parts)}." if parts else None


def _sizes(own: OutputError) -> str:
    kl = "" if own.kl is None else f", mean KL {own.kl:.2g}"
    return f"largest {own.largest:.2g}, relative {own.relative:.2g}{kl}"


def _moved(item: MovedItem) -> str:
    if item.largest is None:
        return f"{item.item} (not finite, or of another shape)"
    turned = item.changed and item.baseline is not None
    change = f", class {item.baseline} to {item.variant}" if turned else ""
    return f"{item.item} (by {item.largest:.2g}{change})"

"""A comparison of outputs in plain words."""

from collections.abc import Iterator

from .changes import ROUNDING, MovedItem, OutputChanges, OutputError

_OTHER_OUTPUTS = 3


def predictions(found: OutputChanges) -> str:
    if found.share_changed is None:
        return "The outputs are not known to be scores of classes, so no predictions are compared."
    what = {"position": "predictions of tokens or pixels", "sequence": "generated sequences"}
    share = f" ({percent(found.share_changed)})" if found.changed else ""
    return (
        f"{found.changed:,} of {found.predictions:,} {what.get(found.per, 'predictions')} "
        f"changed{share}."
    )


def error(found: OutputChanges) -> str:
    if found.error is None:
        return "No output could be compared."
    if found.identical:
        return f"The outputs are equal on all {found.items:,} items."
    others = [
        f"{name}: {_sizes(own)}" for name, own in found.by_output.items() if own != found.error
    ]
    also = f" Other outputs: {'; '.join(others[:_OTHER_OUTPUTS])}." if others else ""
    return f"Output error on {found.items:,} items: {_sizes(found.error)}.{also}"


def sentences(found: OutputChanges) -> Iterator[str]:
    yield from (predictions(found), error(found))
    if found.worst:
        yield f"Items that moved most: {'; '.join(map(_moved, found.worst[:3]))}."
    yield from found.notes


def not_the_same(found: OutputChanges) -> str | None:
    """What `equivalent` must not be read without."""
    relative = max((own.relative for own in found.by_output.values()), default=0)
    parts = [f"its outputs differ by {percent(relative)}"] if relative > ROUNDING else []
    if found.share_changed:
        parts.append(f"{percent(found.share_changed)} of its predictions changed")
    return (
        f"It scores as well, but is not the same model: {', and '.join(parts)}." if parts else None
    )


def percent(share: float) -> str:
    return f"{100 * share:.3g}%" if share < 9.99 else f"{share:.3g} times their size"


def _sizes(own: OutputError) -> str:
    kl = "" if own.kl is None else f", mean KL {own.kl:.2g}"
    return f"largest {own.largest:.2g}, relative {own.relative:.2g}{kl}"


def _moved(item: MovedItem) -> str:
    if item.largest is None:
        return f"{item.item} (not finite, or of another shape)"
    turned = item.changed and item.baseline is not None
    change = f", class {item.baseline} to {item.variant}" if turned else ""
    return f"{item.item} (by {item.largest:.2g}{change})"

"""Running a deployed script's model on the baseline's inputs, once the script has ended."""

from collections.abc import Mapping, Sequence
from contextlib import suppress

import numpy as np

from runner.analysis.outputs.batches import Inputs, split
from runner.analysis.outputs.error_tally import Tally
from runner.analysis.outputs.preparation import axis_orders
from runner.analysis.outputs.record import RecordReader
from runner.analysis.outputs.stages import paired_inputs
from runner.analysis.outputs.stored_output import StoredOutput, named_like
from runner.analysis.tensors.distances import Array
from runner.instrument.deployed.runtime_calls import RuntimeCall

_ITEMS = 16


def on_their_inputs(
    baseline: RecordReader, call: RuntimeCall
) -> tuple[int, float | None, bool] | None:
    """How many items, the outputs' relative error, and whether that is rounding.

    It is for the baseline's model that comes nearest. None if it takes the inputs of none.
    """
    found = []
    for model in dict.fromkeys(one.model for one in baseline.calls()):
        with suppress(Exception):
            found.append(_tried(baseline, model, call))
    return min(found, key=lambda one: np.inf if one[1] is None else one[1], default=None)


def _tried(baseline: RecordReader, model: str, call: RuntimeCall) -> tuple[int, float | None, bool]:
    items, tally = baseline.first_inputs(model)[:_ITEMS], Tally({}, by_channel=True)
    names, size = paired_inputs(items[0], call.inputs), len(next(iter(call.inputs.values())))
    for start in range(0, len(items), size):
        own = items[start : start + size]
        feeds = {name: _batch(own, names.get(name), like) for name, like in call.inputs.items()}
        outputs = split(Inputs(feeds), call.again(feeds)).outputs
        olds = [baseline.outputs(*item) for item in baseline.items(model)[start : start + len(own)]]
        news = ({n: StoredOutput(x.shape, x) for n, x in one.items()} for one in outputs)
        for move in tally.measure(
            [(a, named_like(a, b)) for a, b in zip(olds, news, strict=False)]
        ):
            tally.count("", move)
    changes = tally.changes()
    return (
        len(items),
        changes.error.relative if changes.error and not changes.broken else None,
        changes.agree,
    )


def _batch(items: Sequence[Mapping[str, Array]], name: str | None, like: Array) -> Array:
    """With as many rows as `like`, and its layout. Tokens are padded on the right."""
    if like.ndim == 2 and like.dtype.kind != "f":
        length = max(like.shape[1], *(len(x) for item in items for x in item.values() if x.ndim))
        rows = [item[name] if name else like[0, :0] for item in items]
        batch = np.stack([np.pad(row, (0, length - len(row))) for row in rows])
        return np.resize(batch, (len(like), length)).astype(like.dtype)
    if name is None:
        return like
    batch = np.stack([item[name] for item in items])
    if batch.shape[1:] != like.shape[1:]:
        batch = batch.transpose(
            next(axis_orders(batch.shape, like.shape), None) or range(batch.ndim)
        )
    return np.resize(batch, (len(like), *batch.shape[1:])).astype(like.dtype, casting="same_kind")

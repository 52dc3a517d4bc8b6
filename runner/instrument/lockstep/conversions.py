"""Outputs that one arm gives as logits, and the other as probabilities or their logarithms."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from runner.instrument.lockstep.measures import Distance, distance, total, widened

_CONVERSIONS: list[Callable[[Tensor], Tensor]] = [
    torch.sigmoid,
    torch.exp,
    torch.nn.functional.logsigmoid,
    *(
        partial(function, dim=axis)
        for function in (torch.softmax, torch.log_softmax)
        for axis in (1, -1)
    ),
]


def errors_when_converted(pairs: Sequence[tuple[Tensor, Tensor]]) -> list[Distance]:
    """For each way to convert either arm's outputs, always in the same order."""
    wide = [[widened(x[:, None] if x.ndim == 1 else x) for x in pair] for pair in pairs]
    unchanged = [distance(*pair) for pair in wide]
    errors = []
    for convert in _CONVERSIONS:
        for converted in (
            [distance(convert(old), new) for old, new in wide],
            [distance(old, convert(new)) for old, new in wide],
        ):
            each = zip(unchanged, converted, strict=True)
            errors.append(total(min(both, key=lambda one: one.relative) for both in each))
    return errors

"""How long each side takes on the real inputs."""

import statistics
import time
from collections.abc import Sequence

import torch
from torch import Tensor

from . import progress
from .call import Call
from .difference import Timing
from .observe import Side, as_called, named
from .pair import Pair
from .state import buffers_kept

_SECONDS, _FEWEST_ROUNDS, _MOST_ROUNDS = 0.15, 3, 200
_SLOW_SECONDS = 1.5


def timed(pair: Pair, call: Call) -> Timing | None:
    """Medians of rounds in which the sides take turns to go first. None if one of them fails."""
    found: tuple[list[tuple[float, float]], ...] = [], []
    with (
        pair.copies[0].borrowed(call.mode, None) as old,
        pair.copies[1].borrowed(call.mode, None) as new,
    ):
        sides = [(side, [w for w in m.parameters() if w.requires_grad]) for side, m in (old, new)]
        try:
            with buffers_kept() as stop_looking:
                warm_up = sum(sum(_once(*side, call)) for side in sides)
                stop_looking()
                fewest, began = 1 if warm_up > _SLOW_SECONDS else _FEWEST_ROUNDS, time.monotonic()
                for number in range(_MOST_ROUNDS):
                    if number >= fewest and time.monotonic() - began > _SECONDS:
                        break
                    progress.doing("Timing both sides")
                    for n in (number % 2, 1 - number % 2):
                        found[n].append(_once(*sides[n], call))
        except Exception:
            return None
    forward, backward = (
        (statistics.median(t[n] for t in found[0]), statistics.median(t[n] for t in found[1]))
        for n in (0, 1)
    )
    device = call.inputs[0].device.type if call.inputs else "cpu"
    return Timing(forward, backward if all(backward) else None, device, torch.get_num_threads())


def _once(side: Side, weights: Sequence[Tensor], call: Call) -> tuple[float, float]:
    """The seconds of the forward pass, and of the backward one or 0."""
    leaves = call.leaves()
    args, kwargs = call.filled(call.laid_out(leaves))
    with as_called(call):
        began = _now()
        returned = side(*args, **kwargs)
        forward = _now() - began
    if returned is NotImplemented:
        raise NotImplementedError
    outputs = [x for _, x in named(returned) if isinstance(x, Tensor) and x.requires_grad]
    if not outputs or not (sources := [x for x in leaves if x.requires_grad] + [*weights]):
        return forward, 0.0
    gradients = [torch.ones_like(output) for output in outputs]
    began = _now()
    torch.autograd.grad(outputs, sources, gradients, allow_unused=True)
    return forward, _now() - began


def _now() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()

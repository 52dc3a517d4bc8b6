"""Shrinking large inputs, so that probes and float64 runs are quick."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch

from . import progress
from .call import Call
from .difference import Measurement
from .pair import Case, Pair

_TAKEN_WHOLE, _CUT_TO = 1 << 18, 1 << 15
_TOO_LARGE_FOR_GRADIENTS = 1 << 24
_SHORTEST_SIDE = 6


@dataclass(frozen=True)
class CallErrors:
    """How far apart the sides are on one call, at its real size and in its own dtype."""

    mismatch: str | None
    measurements: Sequence[Measurement]

    @classmethod
    def of(cls, pair: Pair, call: Call) -> "CallErrors":
        if call.size > _TOO_LARGE_FOR_GRADIENTS:
            call = replace(call, gradients="none")
        both = Case(pair, call).native
        return cls(both.mismatch, list(both.measurements(call.mode)))

    def exceed(self, others: "CallErrors", times: float = 4) -> bool:
        """Whether any error is larger than those of `others`, beyond a few roundings."""
        known = {m.quantity: m for m in others.measurements}
        return self.mismatch != others.mismatch or any(
            _exceeds(m, known.get(m.quantity), times) for m in self.measurements
        )

    @property
    def none(self) -> bool:
        return not self.mismatch and all(m.absolute == 0 for m in self.measurements)


def _exceeds(own: Measurement, other: Measurement | None, times: float) -> bool:
    if other and other.relative is None:
        return False
    if own.relative is None or own.ulps is None:
        return True
    if "float" not in own.dtype:
        return own.relative > 0 and not (other and other.relative)
    relative, ulps = (other.relative or 0, other.ulps or 0) if other else (0, 0)
    eps = torch.finfo(getattr(torch, own.dtype)).eps
    return own.relative > times * relative + 2 * eps or own.ulps > times * ulps + 16


def smaller_call(pair: Pair, call: Call, real: CallErrors | None) -> tuple[Call, CallErrors | None]:
    """The smallest part of a call that shows its errors; and the whole call's, if it was cut."""
    if call.size <= _TAKEN_WHOLE:
        return call, None
    progress.doing("Comparing the sides at the inputs' real size")
    real, limit = real or CallErrors.of(pair, call), _CUT_TO
    while not real.mismatch and (small := cut_down(pair, call, limit)) is not call:
        if not real.exceed(CallErrors.of(pair, small)):
            return small, real
        limit *= 16
    return call, None


def cut_down(pair: Pair, call: Call, limit: int) -> Call:
    """The call with about `limit` values, if both sides take it. Batches are cut first."""
    done: set[tuple[int, int]] = set()
    while call.size > limit and (axes := [a for a in _axes(call) if a not in done]):
        axis, size = min(axes)
        done.add((axis, size))
        is_last = axis > 0 and all(x.ndim <= axis + 1 for x in call.varied.values())
        wanted, shortest = size, _SHORTEST_SIDE if axis else 2
        while wanted >= 2 * shortest and call.size * wanted > limit * size * (8 if is_last else 1):
            wanted = (wanted + 1) // 2
        for smaller in _cuts(call, axis, size, slice(wanted)) if wanted < size else ():
            native = Case(pair, replace(smaller, gradients="none")).native
            if native.ran and not native.mismatch:
                call = smaller
                done.add((axis, wanted))
                break
    return call


def halves(call: Call) -> Iterator[Call]:
    """The call with one size halved: first to each first half, and then to each second."""
    for last in (False, True):
        for axis, size in _axes(call):
            part = slice(size // 2, None) if last else slice((size + 1) // 2)
            yield from _cuts(call, axis, size, part)


def _axes(call: Call) -> list[tuple[int, int]]:
    found = ((a, size) for x in call.varied.values() for a, size in enumerate(x.shape) if size > 1)
    return list(dict.fromkeys(found))


def _cuts(call: Call, axis: int, size: int, part: slice) -> Iterator[Call]:
    """In every input that has that size there, and then wherever the size occurs."""
    data, call = call.varied, replace(call, cotangents={})
    there = {n: x for n, x in data.items() if x.shape[axis : axis + 1] == (size,)}
    yield call.with_inputs(
        {n: x[(slice(None),) * axis + (part,)].clone() for n, x in there.items()}
    )
    if sum(x.shape.count(size) for x in data.values()) > len(there):
        yield call.with_inputs(
            {
                n: x[tuple(part if s == size else slice(None) for s in x.shape)].clone()
                for n, x in data.items()
            }
        )

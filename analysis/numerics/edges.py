"""Looking for inputs on which two forms of one function part."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain

import torch
from torch import Tensor

from . import probes
from .difference import Trigger
from .observe import GRADIENT, OUTPUT, Call, cast, observe
from .pair import SIDES, Case, Pair, distance, dtype_name, scale_of, typical
from .probes import Probe
from .trace import Trace

_PROBED_VALUES = 1 << 14
_VALUES_SHOWN = 12
_ROUNDINGS = 30  # a gap must be this many roundings of the quantity's usual size
_HALF_SIZES = (100, 1e3, 1e-3, 1e-4)


@dataclass(frozen=True)
class Disagreement:
    probe: Probe
    case: Case
    quantity: str | None
    """None where a side raised, or gave another shape."""
    where: int = 0
    """The flat position of a value that shows it."""
    wrong: int | None = None
    """The side that strays from float64, in which both agree. None if they differ there too."""

    @property
    def values(self) -> tuple[float, ...]:
        sides = self.case.native.values[self.quantity] if self.quantity else ()
        return tuple(float(side.flatten()[self.where]) for side in sides)

    def sentence(self) -> str:
        """Completes "At ..., "."""
        if not self.quantity:
            mismatch = str(self.case.native.mismatch)
            return mismatch[0].lower() + mismatch[1:]
        old, new = (f"{value:.6g}" for value in self.values)
        text = f"the {self.quantity} is {old} in the reference and {new} in the candidate"
        if self.wrong is None:
            return f"{text}."
        trace = Trace(values=True)
        observe(self.case.pair.sides[self.wrong], self.case.call, self.case.cast, trace=trace)
        faults = [f for f in ("overflow", "underflow", "cancellation") if f in trace.faults]
        fault = f"{faults[0]} in its {trace.faults[faults[0]]}" if faults else "it loses precision"
        if not faults and math.isinf(self.values[self.wrong]):
            fault = "overflow"
        return f"{text}. The {SIDES[self.wrong]} is wrong: {fault}."


class Search:
    """Probes around one ordinary call."""

    def __init__(self, ordinary: Case) -> None:
        self._pair, self._given, self._dtype = ordinary.pair, ordinary.call, ordinary.dtype
        self._call = _reduced(ordinary.pair, ordinary.call)
        self._usual = {name: typical(old) for name, (old, _) in ordinary.native.values.items()}
        self.all_equal = True

    def edge(self) -> Disagreement | None:
        """One in an output if there is any; else in a gradient, and there too in float64."""
        weights, disagreements = any(self._pair.state), []
        for probe, call in probes.edge_calls(self._call, self._dtype, weights=weights):
            case = Case(self._pair, call)
            if found := self.disagreement(probe, case):
                if not (found.quantity or "").startswith(GRADIENT):
                    return found
                disagreements.append(found)
            self.all_equal &= case.native.equal or not case.native.ran
        return min(disagreements, key=lambda found: found.wrong is not None, default=None)

    def at_limits(self) -> Iterator[Disagreement]:
        """Where a square leaves the range of a dtype that has range to spare."""
        if self._dtype in (torch.float32, torch.bfloat16):
            for probe, call in self._sized(probes.FLOAT32_LIMITS, self._call):
                found = self.disagreement(probe, Case(self._pair, call), outputs_only=True)
                if found and found.wrong is not None:
                    yield found

    def hazard(self, dtype: torch.dtype) -> Disagreement | None:
        """Where a side that is right in the inputs' dtype goes wrong in a lower one."""
        for probe, call in [(probes.given(), self._call), *self._sized(_HALF_SIZES, self._call)]:
            rounded = call.with_inputs({n: cast(x, dtype) for n, x in enumerate(call.inputs)})
            case = Case(self._pair, rounded, dtype)
            if not case.native.ran:
                return None
            if (found := self.disagreement(probe, case)) and found.wrong is not None:
                return found
        return None

    def disagreement(
        self, probe: Probe, case: Case, *, outputs_only: bool = False
    ) -> Disagreement | None:
        native = case.native
        if native.reference.error or (native.candidate.error and probe.may_raise):
            return None  # outside the function's domain
        if native.mismatch:
            return Disagreement(probe, case, None)
        outputs = [values for name, values in native.values.items() if name.startswith(OUTPUT)]
        undefined = any((~old.isfinite() & ~new.isfinite()).any() for old, new in outputs)
        for name in native.values:
            if name.startswith(OUTPUT) or not (outputs_only or undefined):
                if found := self._in(name, probe, case):
                    return found
        return None

    def smallest(self, found: Disagreement) -> Disagreement:
        """The same, on the smallest part of the input that still shows it."""
        probe, shrunk = found.probe, True
        while shrunk:
            shrunk = False
            for call in chain(_halves(found.case.call), _halves(found.case.call, last=True)):
                case = Case(self._pair, call)
                smaller = self.disagreement(probe, case) if case.native.ran else None
                if smaller and (smaller.quantity, smaller.wrong) == (found.quantity, found.wrong):
                    found, shrunk = smaller, True
                    break
        return found

    def trigger(self, found: Disagreement) -> Trigger:
        probe, call, given = found.probe, found.case.call, self._given
        shown = [f"{call.names[n]} = {_show(x)}" for n, x in enumerate(call.inputs) if call.data[n]]
        old, new = (
            (f"{value:.6g}" for value in found.values) if found.quantity else ("runs", "fails")
        )
        real = [x for n, x in enumerate(given.inputs) if given.data[n] and x.numel()]
        suited = [x for x in real if x.is_floating_point() or "mask" in probe.name] or real
        reached = any(map(probe.near, suited))
        return Trigger(probe.name, tuple(shown), found.quantity or "the call", old, new, reached)

    def _sized(self, sizes: tuple[float, ...], call: Call) -> Iterator[tuple[Probe, Call]]:
        return probes.probed(call, [probes.sized(size) for size in sizes], probes.floats(call)[:1])

    def _in(self, name: str, probe: Probe, case: Case) -> Disagreement | None:
        old, new = case.native.values[name]
        if torch.equal(old, new):
            return None
        gap = distance(old, new)
        if not old.is_floating_point():
            exact = case.best.values.get(name, (old, old))
            repeats = torch.equal(exact[0] != exact[1], old != new)  # or rounding chose an index
            return Disagreement(probe, case, name, int(gap.argmax())) if repeats else None
        # What rounding leaves of a value that should be zero grows with the terms that cancelled.
        growth = max(probe.size, 1) ** 2 if name.startswith(GRADIENT) else min(probe.size, 1)
        floor = (
            _ROUNDINGS * case.eps * self._usual.get(name, 0) * growth + torch.finfo(case.dtype).tiny
        )
        scale = torch.minimum(scale_of(old), scale_of(new)).clamp(min=typical(old))
        large = gap > floor + _ROUNDINGS * case.eps * scale
        if not large.any():
            return None
        if not case.has_exact or name not in case.exact.values:
            large &= gap > 0.01 * scale
            lasting = large & (gap > _ROUNDINGS * case.sensitivity(name))
            if probe.size == 1:  # zeros and ties are exact, and shaking them would undo them
                lasting = large
            return Disagreement(probe, case, name, _first(lasting, gap)) if lasting.any() else None

        truths = case.exact.values[name]
        exact_gap = distance(*truths)
        # A tie that rounding broke parts the sides too, but never in the same way in two dtypes.
        same_way = (exact_gap == gap) | ((exact_gap - gap).abs() < 0.25 * gap)
        if (large & same_way).sum() > 0.9 * large.sum() or (exact_gap.isinf() & gap.isinf()).any():
            return Disagreement(probe, case, name, _first(large & same_way, gap))
        errors = [distance(truth, side) for truth, side in zip(truths, (old, new), strict=True)]
        in_range = truths[0].abs() < torch.finfo(case.dtype).max / 4
        gross = large & in_range & (gap > 0.02 * scale) & (exact_gap < 0.01 * gap)
        if gross.any():
            gross &= gap > _ROUNDINGS / 3 * case.sensitivity(name)
        for wrong, error in enumerate(errors):
            right = errors[1 - wrong]
            sound = right <= 0.1 * scale_of(truths[0]) + floor
            flagged = gross & sound & (error > 10 * right.nan_to_num(0, 0).max())
            if flagged.any() and sound[in_range].double().mean() > 0.9:
                return Disagreement(probe, case, name, _first(flagged, gap), wrong)
        return None


def hazard_sentence(found: Disagreement) -> str:
    return f"in {dtype_name(found.case.dtype)}, at {found.probe.name}, {found.sentence()}"


def _first(flags: Tensor, gap: Tensor) -> int:
    return int(torch.where(flags, gap, -1).argmax())


def _halves(call: Call, *, last: bool = False) -> Iterator[Call]:
    """The call with one size halved: in every input that has it there, or wherever it occurs."""
    data = {n: x for n, x in enumerate(call.inputs) if call.data[n]}
    axes = dict.fromkeys(
        (a, size) for x in data.values() for a, size in enumerate(x.shape) if size > 1
    )
    for axis, size in axes:
        part = slice(size // 2, None) if last else slice((size + 1) // 2)
        yield call.with_inputs(
            {
                n: x[(slice(None),) * axis + (part,)].clone()
                for n, x in data.items()
                if x.shape[axis : axis + 1] == (size,)
            }
        )
        if len(data) > 1:
            yield call.with_inputs(
                {
                    n: x[tuple(part if s == size else slice(None) for s in x.shape)].clone()
                    for n, x in data.items()
                }
            )


def _reduced(pair: Pair, call: Call) -> Call:
    """Fewer samples, so that many probes stay quick."""
    while call.inputs and call.inputs[0].numel() > _PROBED_VALUES and len(call.inputs[0]) > 3:
        smaller = next(_halves(call), call)
        native = Case(pair, smaller).native
        if smaller.inputs[0].shape == call.inputs[0].shape or not native.ran or native.mismatch:
            break
        call = smaller
    return call


def _show(tensor: Tensor) -> str:
    values = [
        f"{v:.6g}" if isinstance(v, float) else str(v)
        for v in tensor.flatten()[:_VALUES_SHOWN].tolist()
    ]
    more = ", ..." if tensor.numel() > _VALUES_SHOWN else ""
    return f"[{', '.join(values)}{more}] of shape {tuple(tensor.shape)}"

"""Looking for edge cases: inputs on which two forms of one function differ."""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from fractions import Fraction

import torch
from torch import Tensor

from ..tensors.distances import distance, of_other_kinds, scale_of, typical
from ..tensors.values import dtype_name
from . import probes, progress
from .call import Call, cast
from .difference import Trigger, after_comma
from .observe import GRADIENT, OUTPUT, observe
from .pair import SIDES, Case
from .probes import Probe
from .shrinking import cut_down, halves
from .trace import Trace
from .wording import THE_CALL

_PROBED_VALUES = 1 << 14
_IGNORED_LABELS = {-100: -101, -1: -2, 255: 254}
"""Each with a neighbour that has no such meaning."""
_VALUES_SHOWN = 12
_ROUNDINGS = 30  # a gap must be this many roundings of the quantity's usual size
_HALF_SIZES = (100, 1e3, 1e-3, 1e-4)


@dataclass(frozen=True)
class Disagreement:
    """A value on which the sides differ, under one probe."""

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
            return after_comma(str(self.case.native.mismatch))
        digits = 6 if len({f"{value:.6g}" for value in self.values}) > 1 else 12
        old, new = (f"{value:.{digits}g}" for value in self.values)
        text = f"the {self.quantity} is {old} in the reference and {new} in the candidate"
        if self.wrong is not None:
            return f"{text}. The {SIDES[self.wrong]} is wrong: {self.fault()}."
        ratio = self.values[1] / self.values[0] if self.values[0] else 0
        simple = Fraction(ratio).limit_denominator(16) if 0 < ratio < 100 else 1
        fractional = self.quantity == OUTPUT and self.values[0] % 1
        if simple in (0, 1) or abs(simple / ratio - 1) > 1e-5 or not fractional:
            return f"{text}."
        if self.probe.ignores_labels:
            return f"{text}: {simple} of it, as when one side's mean counts the ignored ones."
        return f"{text}: exactly {simple} of it."

    def fault(self) -> str | None:
        """What goes wrong in the side that strays from float64, and in which op."""
        if self.wrong is None:
            return None
        trace = Trace(values=True)
        observe(self.case.pair.copies[self.wrong], self.case.call, self.case.cast, trace=trace)
        for fault in ("overflow", "underflow", "cancellation"):
            if fault in trace.faults:
                return f"{fault} in its {trace.faults[fault]}"
        return "overflow" if math.isinf(self.values[self.wrong]) else "it loses precision"

    @property
    def place(self) -> str:
        """Completes "at ..."."""
        call, numbers = self.case.call, self.probe.numbers
        one_of_several = len(numbers) == 1 < len(call.varied)
        return self.probe.name + (f" in {call.names[numbers[0]]}" if one_of_several else "")

    @property
    def is_magnified_rounding(self) -> bool:
        """Huge inputs magnify the rounding in any gradient. One side may merely be lucky there."""
        rounds = self.wrong is not None or not self.case.has_exact
        in_gradient = (self.quantity or "").startswith(GRADIENT)
        if not (self.probe.size >= 100 and in_gradient and rounds):
            return False
        # A fused attention takes the exponential of what rounding leaves of a difference.
        hidden = self.probe.size >= 1e4 and self.fault() == "overflow"
        return hidden or all(map(math.isfinite, self.values))


class EdgeSearch:
    """Tries probes around one ordinary call."""

    def __init__(self, ordinary: Case) -> None:
        self._pair, self._given, self._dtype = ordinary.pair, ordinary.call, ordinary.dtype
        self.usual = {name: typical(old) for name, (old, _) in ordinary.native.values.items()}
        self.all_equal = True
        self.magnified: Disagreement | None = None

    @functools.cached_property
    def call(self) -> Call:
        """The ordinary call, cut down so that it is quick to run."""
        small = cut_down(self._pair, self._given, _PROBED_VALUES)
        return replace(small, gradients="some") if small.gradients == "all" else small

    def edge(self) -> Disagreement | None:
        """A disagreement in an output, or else in a gradient: best of all, one in float64 too."""
        weights, disagreements = any(self._pair.state), []
        calls = [*self._labels(), *probes.edge_calls(self.call, self._dtype, weights=weights)]
        calls += [] if weights or self.call.dtype else self._large_integers()
        for probe, call in progress.over(calls, "Trying unusual values"):
            case = Case(self._pair, call)
            found = self.disagreement(probe, case)
            if found and found.is_magnified_rounding:
                self.magnified = self.magnified or found
            elif found:
                found = self._rightly_named(found)
                if not (found.quantity or "").startswith(GRADIENT):
                    return found
                disagreements.append(found)
            self.all_equal &= case.native.equal or not case.native.ran
        return min(disagreements, key=lambda found: found.wrong is not None, default=None)

    def _labels(self) -> Iterator[tuple[Probe, Call]]:
        """A label is special where a side takes it, and rejects the number next to it."""
        for number in probes.integers(self.call):
            for label, neighbour in _IGNORED_LABELS.items():
                if self.call.inputs[number].dtype != torch.int8 or label < 0:
                    both = [probes.ignored(label), probes.ignored(neighbour)]
                    special, (_, other) = probes.probed(self.call, both, [number])
                    if not Case(self._pair, replace(other, gradients="none")).native.ran:
                        yield special

    def _large_integers(self) -> Iterator[tuple[Probe, Call]]:
        """Past those that float32 can hold, unless the outputs grow with them, as one_hot's do."""
        numbers = [n for n in probes.integers(self.call) if self.call.inputs[n].element_size() > 2]

        def shapes(call: Call) -> list[torch.Size]:
            return [old.shape for old, _ in Case(self._pair, call).native.outputs]

        for number in numbers[:2]:
            sizes = [probes.large_integer(1 << n, "large integers (past 2**24)") for n in (8, 24)]
            (_, trial), large = probes.probed(self.call, sizes, [number])
            if shapes(trial) == shapes(self.call):
                yield large

    def not_finite_inputs(self) -> Disagreement | None:
        """Where one side passes such a value on, and the other's outputs are all finite."""
        for probe, call in probes.not_finite(replace(self.call, gradients="none")):
            case = Case(self._pair, call)
            for name, (old, new) in case.native.values.items() if case.native.ran else ():
                if name.startswith(OUTPUT) and old.isfinite().all() != new.isfinite().all():
                    where = int((old.isfinite() != new.isfinite()).flatten().int().argmax())
                    return Disagreement(probe, case, name, where)
        return None

    def _rightly_named(self, found: Disagreement) -> Disagreement:
        """If noise does not cure it, the cause is the values' range, and not a tie or a zero."""
        probe, call = found.probe, found.case.call
        if not probe.needs or not found.quantity:
            return found
        noisy = probes.generic(call)
        values = torch.cat([noisy.inputs[n].double().flatten() for n in probe.numbers])
        low, high = float(values.min()), float(values.max())
        name = f"values outside the given range (from {low:.2g} to {high:.2g})"
        span = Probe(name, probe.change, numbers=probe.numbers)
        again = self.disagreement(span, Case(self._pair, noisy))
        return again if again and again.quantity == found.quantity else found

    def at_limits(self) -> Iterator[Disagreement]:
        """Where a square leaves the range of a dtype that has range to spare."""
        if self._dtype in (torch.float32, torch.bfloat16):
            for probe, call in self._sized(probes.FLOAT32_LIMITS, self.call):
                found = self.disagreement(probe, Case(self._pair, call), outputs_only=True)
                if found and found.wrong is not None:
                    yield found

    def hazard(self, dtype: torch.dtype) -> Disagreement | None:
        """Where a side that is right in the inputs' dtype goes wrong in a lower one."""
        for probe, call in [(probes.GIVEN, self.call), *self._sized(_HALF_SIZES, self.call)]:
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
        if (found := of_other_kinds_in(probe, case)) and math.isinf(found.values[0]):
            if probe.size == 1:  # large values overflow, and then either may come of it
                return found
        for name in native.values:
            if name.startswith(OUTPUT) or not (outputs_only or native.is_undefined):
                if found := self._in(name, probe, case):
                    return found
        return None

    def smallest(self, found: Disagreement) -> Disagreement:
        """The disagreement, on the smallest part of the input that shows it for the same cause."""
        probe, fault = found.probe, found.fault()
        control = probes.generic(self.call if probe.numbers else found.case.call)

        def kind(one: Disagreement) -> object:
            return one.quantity, one.wrong, [math.isfinite(value) for value in one.values]

        while True:
            for call, ordinary in zip(halves(found.case.call), halves(control), strict=True):
                if probe.needs and not all(probe.needs(call.inputs[n]) for n in probe.numbers):
                    continue
                case = Case(self._pair, call)
                smaller = self.disagreement(probe, case) if case.native.ran else None
                if not smaller or kind(smaller) != kind(found) or smaller.fault() != fault:
                    continue
                # The smaller shape must not be a cause of its own.
                if not self.disagreement(probes.GIVEN, Case(self._pair, ordinary)):
                    found, control = smaller, ordinary
                    break
            else:
                return found

    def trigger(self, found: Disagreement) -> Trigger:
        probe, call, given = found.probe, found.case.call, self._given
        shown = [f"{call.names[n]} = {_show(x)}" for n, x in enumerate(call.inputs) if call.data[n]]
        old, new = (
            (f"{value:.6g}" for value in found.values) if found.quantity else ("runs", "fails")
        )
        suited = [given.inputs[n] for n in probe.numbers or given.varied]
        reached, quantity = any(map(probe.near, suited)), found.quantity or THE_CALL
        return Trigger(probe.name, tuple(shown), quantity, old, new, reached, probe is probes.GIVEN)

    def _sized(self, sizes: tuple[float, ...], call: Call) -> Iterator[tuple[Probe, Call]]:
        return probes.probed(call, [probes.sized(size) for size in sizes], probes.floats(call)[:1])

    def _in(self, name: str, probe: Probe, case: Case) -> Disagreement | None:
        """The disagreement in one quantity, if it is more than rounding."""
        old, new = case.native.values[name]
        if torch.equal(old, new):
            return None
        if not old.is_floating_point():
            gap = distance(old, new)
            exact = case.best.values.get(name, (old, old))
            repeats = torch.equal(exact[0] != exact[1], old != new)  # or rounding chose an index
            repeats |= case.call.dtype is None and not any(case.pair.state)  # no float went in
            return Disagreement(probe, case, name, int(gap.argmax())) if repeats else None
        # What rounding leaves of a value that should be zero grows with the terms that cancelled.
        growth = max(probe.size, 1) ** 2 if name.startswith(GRADIENT) else min(probe.size, 1)
        floor = (
            _ROUNDINGS * case.eps * self.usual.get(name, 0) * growth + torch.finfo(case.dtype).tiny
        )
        if (old - new).abs().max() <= floor:
            return None
        gap = distance(old, new)
        scale = torch.minimum(scale_of(old), scale_of(new)).clamp(min=typical(old))
        large = gap > floor + _ROUNDINGS * case.eps * scale
        if not large.any():
            return None
        if not case.has_exact or name not in case.exact.values:
            large &= gap > 0.01 * scale
            lasting = large & (gap > _ROUNDINGS * case.sensitivity(name))
            if probe.size == 1:  # zeros and ties are exact, and noise would undo them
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


def of_other_kinds_in(probe: Probe, case: Case) -> Disagreement | None:
    """An output or a buffer that is finite on neither side, and is not the same on both."""
    for name, (old, new) in case.native.values.items():
        if not name.startswith(GRADIENT) and (unlike := of_other_kinds(old, new)).any():
            return Disagreement(probe, case, name, int(unlike.flatten().int().argmax()))
    return None


def hazard_sentence(found: Disagreement) -> str:
    return f"in {dtype_name(found.case.dtype)}, at {found.place}, {found.sentence()}"


def _first(flags: Tensor, gap: Tensor) -> int:
    return int(torch.where(flags, gap, -1).argmax())


def _show(tensor: Tensor) -> str:
    values = [
        f"{v:.6g}" if isinstance(v, float) else str(v)
        for v in tensor.flatten()[:_VALUES_SHOWN].tolist()
    ]
    more = ", ..." if tensor.numel() > _VALUES_SHOWN else ""
    return f"[{', '.join(values)}{more}] of shape {tuple(tensor.shape)}"

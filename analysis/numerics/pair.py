"""Running the reference and the candidate on one call, and telling rounding from a difference."""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ..tensors.distances import ErrorSums, distance, finite, scale_of
from ..tensors.matching import match_by_value
from ..tensors.values import dtype_name, same_values
from .call import Call, is_mask, is_packed
from .difference import Measurement
from .observe import BUFFER, GRADIENT, OUTPUT, Copies, Observation, Side, module_of, observe
from .trace import Trace

SIDES = ("reference", "candidate")
# In float64, rounding leaves 1e-15, and constants that were made in float32 leave 1e-7. Real
# differences, down to a changed epsilon, begin at several times this.
SAME_FUNCTION = 1e-6
_SAME_IN_FLOAT64 = 1e-11
_NOISE_MULTIPLE = 16


@dataclass(frozen=True)
class Pair:
    """The two sides: functions, modules or methods."""

    reference: Side
    candidate: Side
    on_cpu: tuple[Side, Side] | None = None
    """For each, what to try a call on before it may run on the device."""

    @property
    def sides(self) -> tuple[Side, Side]:
        return self.reference, self.candidate

    @functools.cached_property
    def copies(self) -> tuple[Copies, Copies]:
        old, new = map(Copies, self.on_cpu) if self.on_cpu else (None, None)
        return Copies(self.reference, on_cpu=old), Copies(self.candidate, on_cpu=new)

    @functools.cached_property
    def weights(self) -> list[dict[str, Tensor]]:
        """Each side's parameters, by name."""
        return [dict(module.named_parameters()) for module in self._modules]

    @functools.cached_property
    def buffers(self) -> list[dict[str, Tensor]]:
        return [dict(module.named_buffers()) for module in self._modules]

    @functools.cached_property
    def state(self) -> list[dict[str, Tensor]]:
        """Each side's parameters and buffers, under the names of their quantities."""
        return [
            {GRADIENT + n: x for n, x in weights.items()} | {BUFFER + n: x for n, x in own.items()}
            for weights, own in zip(self.weights, self.buffers, strict=True)
        ]

    @functools.cached_property
    def matching_names(self) -> dict[str, str]:
        """The candidate's name for each parameter and buffer that it shares."""
        return {
            kind + name: kind + other
            for kind, sides in ((GRADIENT, self.weights), (BUFFER, self.buffers))
            for name, other in match_by_value(*sides).items()
        }

    @property
    def _modules(self) -> list[nn.Module]:
        return [nn.Module() if one is None else one for one in map(module_of, self.sides)]


@dataclass(frozen=True)
class Observations:
    """Both sides' observations of one call in one dtype."""

    pair: Pair
    reference: Observation
    candidate: Observation

    @property
    def sides(self) -> tuple[Observation, Observation]:
        return self.reference, self.candidate

    @property
    def ran(self) -> bool:
        return not (self.reference.error or self.candidate.error)

    @functools.cached_property
    def values(self) -> dict[str, tuple[Tensor, Tensor]]:
        """Each quantity that both sides have in one shape, and that the call gave or changed."""
        old, new, found = self.reference, self.candidate, {}
        for name, value in old.values.items():
            match = self.pair.matching_names.get(name, "") if name in self.pair.state[0] else name
            other = new.values.get(match)
            given = (
                name.startswith((OUTPUT, GRADIENT)) or name in old.changed or match in new.changed
            )
            absent = name in old.no_gradient and match in new.no_gradient
            if given and not absent and value.numel():
                if other is not None and other.shape == value.shape:
                    found[name] = value, other
        return found

    @functools.cached_property
    def outputs(self) -> list[tuple[Tensor, Tensor]]:
        return [sides for name, sides in self.values.items() if name.startswith(OUTPUT)]

    @functools.cached_property
    def is_undefined(self) -> bool:
        """Some output is finite on neither side, so the gradients mean nothing."""
        return any((~old.isfinite() & ~new.isfinite()).any() for old, new in self.outputs)

    @property
    def equal(self) -> bool:
        return not self.mismatch and all(same_values(*values) for values in self.values.values())

    @functools.cached_property
    def mismatch(self) -> str | None:
        """A sentence on any difference that is not one of values."""
        for stage, errors in (
            (" raises", [side.error for side in self.sides]),
            ("'s backward pass raises", [side.backward_error for side in self.sides]),
        ):
            if errors.count(None) == 1:
                side, error = next(item for item in zip(SIDES, errors, strict=True) if item[1])
                return f"The {side}{stage} {error}."
        if self.candidate.writes_to_gradient and not self.reference.writes_to_gradient:
            return (
                "The candidate's backward pass writes to the gradient that it is given, which a "
                "skip connection shares."
            )
        old, new = (_outputs(side) for side in self.sides)
        if old.keys() != new.keys():
            return (
                f"The reference returns {', '.join(old)}, but the candidate "
                f"{', '.join(new) or 'nothing'}."
            )
        for name in old:
            if old[name] != new[name]:
                return (
                    f"The reference's {name} has {old[name]}, but the candidate's has {new[name]}."
                )
        return None

    def measurements(self, mode: str | None) -> Iterator[Measurement]:
        return (_measurement(name, mode, old, new) for name, (old, new) in self.values.items())

    @property
    def one_raises(self) -> str | None:
        """The side that alone raises, in either pass."""
        failed = [bool(side.error or side.backward_error) for side in self.sides]
        return SIDES[failed.index(True)] if sum(failed) == 1 else None


class Case:
    """One call in its own dtype, and in whatever others turn out to be needed."""

    def __init__(self, pair: Pair, call: Call, dtype: torch.dtype | None = None) -> None:
        """`dtype` stands in for the inputs' own."""
        self.pair, self.call, self.cast = pair, call, dtype
        self.dtype = dtype or call.dtype or torch.float32
        self.eps = torch.finfo(self.dtype).eps

    @functools.cached_property
    def native(self) -> Observations:
        """In the inputs' own dtype."""
        return self._both(self.call, self.cast)

    @functools.cached_property
    def exact(self) -> Observations:
        """In float64, with a trace of the ops."""
        return self._both(self.call, torch.float64, traced=True)

    @property
    def has_exact(self) -> bool:
        """Whether both sides really compute in float64 when given it."""
        return not any(map(self.why_not_exact, (0, 1)))

    def why_not_exact(self, side: int) -> str | None:
        exact, native = self.exact.sides[side], self.native.sides[side]
        if error := exact.error or (not native.backward_error and exact.backward_error):
            return error
        lower = exact.trace.dtypes - {torch.float64} if exact.trace else set()
        return f"it computes in {dtype_name(min(lower, key=str))}" if lower else None

    @property
    def best(self) -> Observations:
        """In float64 if both sides can run in it."""
        return self.exact if self.has_exact else self.native

    @functools.cached_property
    def perturbed(self) -> tuple[Observations, Observations]:
        """The best run, and that run with every input moved by one of its own dtype's roundings."""
        generator, moved = torch.Generator().manual_seed(0), {}
        for number, tensor in enumerate(self.call.inputs):
            if tensor.is_floating_point() and not (is_mask(tensor) or is_packed(tensor)):
                signs = torch.randint(3, tensor.shape, generator=generator, device="cpu") - 1
                wide = tensor.to(torch.promote_types(tensor.dtype, torch.float64))
                moved[number] = wide * (1 + self.eps * signs.to(tensor.device, torch.float64))
        if self.has_exact:
            return self.exact, self._both(self.call.with_inputs(moved), torch.float64)
        moved = {
            number: tensor.to(self.call.inputs[number].dtype) for number, tensor in moved.items()
        }
        return self.native, self._both(self.call.with_inputs(moved), self.cast)

    def sensitivity(self, name: str) -> float:
        """How far rounding the inputs alone moves a quantity. No formula can do better."""
        return _moved(name, *self.perturbed)

    @functools.cached_property
    def apart(self) -> list[str]:
        """The quantities in which the two sides are different functions."""
        if not self.has_exact:
            return [name for name in self.native.values if self._apart_natively(name)]
        found = []
        level = _SAME_IN_FLOAT64 if self.dtype == torch.float64 else SAME_FUNCTION
        for name, (old, new) in self.exact.values.items():
            if torch.equal(old, new):
                continue
            excess = distance(old, new) - level * scale_of(old) * old.is_floating_point()
            if excess.max() > 0:
                noise = _moved(name, self.exact, self._single)
                # Weights that were rounded to float32 leave as much as its own arithmetic does.
                constants = min(2 * noise, 10 * level * float(scale_of(old).max()))
                # A gradient whose true value is zero holds nothing but rounding, and has no scale.
                if excess.max() > max(constants * old.is_floating_point(), 1e-4 * noise):
                    found.append(name)
        return found

    @functools.cached_property
    def _single(self) -> Observations:
        return self.native if self.dtype == torch.float32 else self._both(self.call, torch.float32)

    def _apart_natively(self, name: str) -> bool:
        old, new = self.native.values[name]
        if same_values(old, new) or not old.is_floating_point():
            return not same_values(old, new)
        noise = self.eps * scale_of(old) + self.sensitivity(name) / 4
        truth = self.exact.reference.values.get(name)
        if truth is not None and truth.shape == old.shape and not self.why_not_exact(0):
            own = distance(truth, old).nan_to_num(0, 0)  # a deep network's rounding adds up
            noise += min(float(own.max()), 100 * float(noise.max())) / 4
        return bool((distance(old, new) > _NOISE_MULTIPLE * noise).any())

    def _both(self, call: Call, dtype: torch.dtype | None, *, traced: bool = False) -> Observations:
        seen = (
            observe(side, call, dtype, trace=Trace() if traced else None, cotangent=self.dtype)
            for side in self.pair.copies
        )
        return Observations(self.pair, *seen)


def _measurement(name: str, mode: str | None, old: Tensor, new: Tensor) -> Measurement:
    sums, about = ErrorSums.of(old, new), (name, mode, dtype_name(old.dtype))
    if not sums.finite_alike:
        return Measurement(*about, None, None, None)
    if old.is_floating_point():
        info, gap = torch.finfo(old.dtype), sums.largest
        unit = info.eps * 2.0 ** math.floor(math.log2(max(sums.peak, info.tiny)))
    else:  # float64 cannot tell the largest integers apart
        gap, unit = max(sums.largest, float(not torch.equal(old, new))), 1.0
    return Measurement(*about, finite(gap), finite(sums.relative), finite(gap / unit))


def _moved(name: str, one: Observations, other: Observations) -> float:
    """The furthest that either side's finite values of a quantity lie apart in two calls."""
    if name not in one.values or name not in other.values:
        return 0.0
    pairs = zip(one.values[name], other.values[name], strict=True)
    gaps = [distance(old, new).nan_to_num(0, 0) for old, new in pairs if old.shape == new.shape]
    return max((float(gap.max()) for gap in gaps), default=0.0)


def _outputs(seen: Observation) -> dict[str, str]:
    tensors = {
        name: f"shape {tuple(value.shape)} and dtype {dtype_name(value.dtype)}"
        for name, value in seen.values.items()
        if name.startswith(OUTPUT)
    }
    return tensors | {name: f"the value {value}" for name, value in seen.others.items()}

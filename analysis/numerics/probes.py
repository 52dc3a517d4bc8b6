"""Unusual inputs, made from the given ones."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..tensors.distances import typical
from .call import Call, is_integer, is_mask

_VARIED_ALONE = 4
_NEAR = 10  # a size this many times off the given one still counts as near
FLOAT32_LIMITS = (1e25, 1e-25)  # well past where a square overflows or underflows
Change = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Probe:
    """One way to make an input unusual."""

    name: str
    """Completes "they part at ..."."""
    change: Change
    near: Callable[[Tensor], bool] = lambda _: False
    """Whether a real input is close to being such a one."""
    size: float = 1.0
    may_raise: bool = False
    """It may well be outside what either side accepts."""
    needs: Callable[[Tensor], bool] | None = None
    """What an input must still be, once shrunk, for the name to be the cause. Noise undoes it."""
    numbers: tuple[int, ...] = ()
    """The inputs that it was made on."""
    ignores_labels: bool = False


GIVEN = Probe("the given inputs", lambda x: x, lambda _: True)


def edge_calls(call: Call, dtype: torch.dtype, *, weights: bool) -> Iterator[tuple[Probe, Call]]:
    """Each probe on the inputs that it suits: on each alone, and on all together."""
    half = torch.finfo(dtype).eps > 1e-4
    sizes = (10, 100, 1e3, 1e-2, 1e-3, 1e-4) if half else (10, 100, 1e4, 1e-3, 1e-6, 1e-10)
    offsets = (10, 100, -100) if half else (100, -200, 1e4)
    for number in floats(call):
        yield from probed(call, _ends(call.inputs[number]), [number])
    probes = [*_special_values(), *map(sized, sizes), *map(_offset, offsets)]
    yield from probed(call, probes, floats(call))
    yield from probed(call, _masks(), [n for n, x in call.varied.items() if is_mask(x)])
    yield from probed(call, _integers(indices=weights or call.dtype is not None), integers(call))


def integers(call: Call) -> list[int]:
    return [number for number, tensor in call.varied.items() if is_integer(tensor)]


def ignored(label: int) -> Probe:
    """Every fourth label is this one."""

    def change(x: Tensor) -> Tensor:
        fourth = torch.arange(x.numel(), device=x.device).view(x.shape) % 4 == 1
        return x.masked_fill(fourth, label % 256 if x.dtype == torch.uint8 else label)

    name = f"ignored labels ({label})"
    return Probe(
        name, change, lambda x: bool((x == label).any()), may_raise=True, ignores_labels=True
    )


def large_integer(size: int, name: str) -> Probe:
    def change(x: Tensor) -> Tensor:
        return x + (size + 1) * (torch.arange(x.numel(), device=x.device).view(x.shape) % 2 == 0)

    return Probe(name, change, lambda x: bool(x.abs().max() > size / _NEAR), may_raise=True)


def not_finite(call: Call) -> Iterator[tuple[Probe, Call]]:
    """One value of the first float input is NaN, and then each infinity."""
    for number in floats(call)[:1]:
        for value in (math.nan, math.inf, -math.inf):
            changed = call.inputs[number].clone()
            changed[(0,) * changed.ndim] = value
            name = "NaN inputs" if math.isnan(value) else f"infinite inputs ({value})"
            yield Probe(name, GIVEN.change, numbers=(number,)), call.with_inputs({number: changed})


def probed(call: Call, probes: list[Probe], numbers: list[int]) -> Iterator[tuple[Probe, Call]]:
    """Each probe on the inputs with these `numbers`: on each alone, and on all together."""
    groups = [[n] for n in numbers[:_VARIED_ALONE]] + ([numbers] if len(numbers) > 1 else [])
    for probe in probes:
        for group in groups:
            yield (
                replace(probe, numbers=tuple(group)),
                call.with_inputs({n: _changed(call.inputs[n], probe.change) for n in group}),
            )


def floats(call: Call) -> list[int]:
    return [n for n, x in call.varied.items() if x.is_floating_point() and not is_mask(x)]


def generic(call: Call) -> Call:
    """The call with noise on its inputs, which clears them of exact zeros, ties and kinks."""

    def change(x: Tensor) -> Tensor:
        noise = 0.05 * _noise(x)
        return torch.where(x == 0, (typical(x) or 1) * noise.abs(), x * (1 + noise))

    return call.with_inputs({n: _changed(call.inputs[n], change) for n in floats(call)})


def varied(call: Call) -> Call | None:
    """The call with noise in place of its inputs, if all are constant: ones hide most faults."""
    numbers = floats(call)
    if not numbers or any(call.inputs[n].min() != call.inputs[n].max() for n in numbers):
        return None
    return call.with_inputs({n: _noise(call.inputs[n], n).abs() for n in numbers})


def sized(size: float) -> Probe:
    return Probe(
        f"{'large' if size > 1 else 'tiny'} values (near {size:g})",
        lambda x: x * (size / (typical(x) or 1)),
        lambda x: 1 / _NEAR <= size / (typical(x) or 1) <= _NEAR,
        size,
    )


def _offset(offset: float) -> Probe:
    return Probe(
        f"a large offset ({offset:g})",
        lambda x: x / (typical(x) or 1) + offset,
        lambda x: (
            float(x.double().mean().abs() / x.double().std(correction=0)) > abs(offset) / _NEAR
        ),
        abs(offset),
    )


def _special_values() -> list[Probe]:
    def has_zero_vector(x: Tensor) -> bool:
        axes = range(1, x.ndim) if x.ndim > 1 else range(x.ndim)
        return any(x.shape[a] > 1 and (x.abs().amax(a) <= 1e-3 * typical(x)).any() for a in axes)

    def has_ties(x: Tensor) -> bool:
        return len(x.unique()) < 0.9 * x.numel()

    def has_a_tie(x: Tensor) -> bool:
        return len(x.unique()) < x.numel()

    def has_zeros(x: Tensor) -> bool:
        return bool((x == 0).any())

    def coarse(x: Tensor) -> Tensor:
        return (x / (typical(x) or 1)).round() * 0.7 + 0.35

    return [
        Probe("ties", coarse, has_ties, needs=has_a_tie),
        Probe("zeros", lambda x: x * (_noise(x) > -0.5), has_zeros, needs=has_zeros),
        Probe("a zero vector", torch.zeros_like, has_zero_vector, needs=has_zeros),
        Probe("ties (equal values)", lambda x: torch.full_like(x, 0.75), has_ties, needs=has_a_tie),
        Probe("values of either sign", _noise, lambda x: bool((x < 0).any())),
        Probe("a kink (whole and half numbers)", _kinks, has_ties, needs=lambda _: True),
    ]


def _ends(given: Tensor) -> list[Probe]:
    """For values that fill the range from -1 or 0 to 1, as coordinates and probabilities do."""
    low, high = float(given.min()), float(given.max())
    if given.numel() < 16 or not (low >= -1 and 0.8 < high <= 1):
        return []

    def end(which: str, value: int) -> Probe:
        return Probe(
            f"the {which} border of the range (exactly {value})",
            lambda x: x.masked_fill(_noise(x) > 0.5, value),
            lambda x: bool((x == value).any()),
        )

    return [end("upper", 1), *([end("lower", -1)] if low < -0.8 else [])]


def _kinks(x: Tensor) -> Tensor:
    grid = torch.tensor([1, -1, 3, -3, 0.5, -0.5, 2, -2, 1.5, -1.5, 2.5, -2.5, 6, -6, 4, -4, 5])
    return grid.to(x)[torch.arange(x.numel(), device=x.device) % len(grid)].view(x.shape)


def _masks() -> list[Probe]:
    def filled(pick: Callable[[Tensor], Tensor], rows: slice) -> Change:
        def change(x: Tensor) -> Tensor:
            mask: Tensor = torch.atleast_2d(x.clone())
            mask[..., rows, :] = pick(x) if x.is_floating_point() else pick is torch.max
            return mask.view(x.shape)

        return change

    def has_full_row(x: Tensor) -> bool:
        return bool((torch.atleast_1d(x).amax(-1) == torch.atleast_1d(x).amin(-1)).any())

    return [
        Probe(f"a mask with {part} {state}", filled(pick, rows), has_full_row)
        for part, rows in (("a row that is all", slice(1)), ("every entry", slice(None)))
        for state, pick in (("off", torch.min), ("on", torch.max))
    ]


def _integers(*, indices: bool) -> list[Probe]:
    """Beside floats or weights, integers are taken for indices, and kept in their range."""
    probes = [
        Probe("equal integers", lambda x: torch.full_like(x, int(x.min()))),
        Probe("equal integers", lambda x: torch.full_like(x, int(x.max()))),
        Probe("the first few integers", _counting, may_raise=True),
        Probe("negative integers", lambda x: -x if x.is_signed() else x, may_raise=True),
        Probe("the limit of the integer type", _near_limit, may_raise=True),
    ]
    return probes[:3] if indices else probes


def _counting(x: Tensor) -> Tensor:
    """A padding index is usually among them."""
    counted = torch.arange(x.numel(), device=x.device) % min(max(int(x.max()), 0) + 1, 8)
    return counted.view(x.shape).to(x.dtype) if x.ndim > 1 else x


def _near_limit(x: Tensor) -> Tensor:
    """Values near the largest of the dtype, but for int64, which no real count overflows."""
    return x if x.dtype == torch.int64 else torch.iinfo(x.dtype).max - x % 8


def _noise(like: Tensor, seed: int = 0) -> Tensor:
    generator = torch.Generator().manual_seed(seed + like.numel())
    return torch.randn(like.shape, generator=generator, dtype=torch.float64, device="cpu").to(like)


def _changed(tensor: Tensor, change: Change) -> Tensor:
    """In the tensor's own dtype and layout. Infinities mark masked entries, and stay."""
    if not tensor.is_floating_point() or is_mask(tensor):
        return change(tensor)
    limit = torch.finfo(tensor.dtype).max
    finite = tensor.double().nan_to_num(0, 0, 0)
    values = torch.where(tensor.isfinite(), change(finite).clamp(-limit, limit), tensor)
    return torch.empty_like(tensor).copy_(values)

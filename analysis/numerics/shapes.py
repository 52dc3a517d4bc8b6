"""Calls with other shapes and other layouts in memory, made from the given one."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..errors import listed
from .call import Call, Strides, is_integer, is_mask

_MOST_INPUTS, _MOST_DIMENSIONS = 6, 28
_LONG = (4099, 1031, 531, 263)  # odd, and just past the usual sizes of a window, a block or a table
_MOST_VALUES = 1 << 17


@dataclass(frozen=True)
class Dimension:
    """Axes that have one size, and are varied together. Each is an input's number and an axis."""

    axes: tuple[tuple[int, int], ...]
    size: int

    def name(self, call: Call) -> str:
        by_axes: dict[tuple[int, ...], list[str]] = {}
        for number in dict.fromkeys(n for n, _ in self.axes):
            own = tuple(axis for n, axis in self.axes if n == number)
            by_axes.setdefault(own, []).append(call.names[number])
        return " and ".join(
            f"ax{'e' if len(own) > 1 else 'i'}s {' and '.join(map(str, own))} of {listed(names, 4)}"
            for own, names in by_axes.items()
        )

    def sizes(self, call: Call, *, long: bool) -> list[int]:
        """The other parity, one, shorter and longer."""
        size = self.size
        wanted = [size + 1, 1, size // 2, 2 * size, 3]
        # A sequence's cost may grow as its square, unseen in the size of the inputs.
        longer = (
            n for n in _LONG if n > 2 * size and self._values(call, n) * n < _MOST_VALUES << 8
        )
        if long:
            wanted += [n for n in longer if self._values(call, n) <= _MOST_VALUES][:1]
        return [n for n in dict.fromkeys(wanted) if n and n != size]

    def resized(self, call: Call, size: int) -> Call:
        inputs = dict(enumerate(call.inputs))
        for number, axis in self.axes:
            inputs[number] = _resized(inputs[number], axis, size)
        for number, x in call.varied.items():
            if is_integer(x) and size <= int(x.max()) < self.size:
                inputs[number] = inputs[number].clamp(max=size - 1)
        return replace(call.with_inputs(inputs), cotangents={})

    def _values(self, call: Call, size: int) -> float:
        growth = size / self.size
        return sum(
            x.numel() * growth ** sum(n == number for n, _ in self.axes)
            for number, x in call.varied.items()
        )


def dimensions(call: Call) -> list[Dimension]:
    """Axes of one size together, then those in one place, then in all inputs but one, and alone."""
    data = dict(list(call.varied.items())[:_MOST_INPUTS])
    axes = {(n, a): size for n, x in data.items() for a, size in enumerate(x.shape)}
    placed: list[list[tuple[int, int]]] = []
    for (number, axis), size in axes.items():
        alike = [(n, a) for (n, a), other in axes.items() if other == size]
        from_the_end = axis - data[number].ndim
        placed.append([(n, a) for n, a in alike if a == axis])
        placed.append([(n, a) for n, a in alike if a - data[n].ndim == from_the_end])
    together = [[key for key in axes if axes[key] == size] for size in axes.values()]
    planes = [[key for key in group if key[1] >= data[key[0]].ndim - 2] for group in together]
    apart = [[key for key in group if key != left] for group in placed for left in group]
    groups = [*placed, *together, *planes, *apart, *([key] for key in axes)]
    distinct = list(dict.fromkeys(tuple(group) for group in groups if group))
    return [Dimension(group, axes[group[0]]) for group in distinct[:_MOST_DIMENSIONS]]


def layouts(call: Call) -> Iterator[tuple[str, Call]]:
    """Each with words that complete "with ..."."""
    data = {n: x for n, x in call.varied.items() if x.ndim and x.layout == torch.strided}
    for name, order in (
        ("transposed inputs (not contiguous)", _transposed),
        ("channels-last inputs (not contiguous)", _channels_last),
    ):
        if changed := {n: y for n, x in data.items() if not (y := order(x)).is_contiguous()}:
            yield name, replace(call.with_inputs(changed), strides={})
    if any(not x.is_contiguous() for x in data.values()) or call.strides:
        plain = call.with_inputs({n: x.contiguous() for n, x in data.items()})
        yield "contiguous inputs", replace(plain, strides={})
    gaps = {
        n: Strides(tuple(x.shape), tuple(2 * math.prod(x.shape[a + 1 :]) for a in range(x.ndim)), 1)
        for n, x in data.items()
    }
    yield "inputs sliced from larger tensors (not contiguous)", replace(call, strides=gaps)
    if call.gradients != "none":
        for layout in ("transposed", "strided", "expanded"):
            name = f"a gradient of the output that is {layout} (not contiguous)"
            yield name, replace(call, output_gradient=layout, cotangents={})


def _transposed(x: Tensor) -> Tensor:
    return x.mT.contiguous().mT if x.ndim > 1 else x


def _channels_last(x: Tensor) -> Tensor:
    return x.movedim(1, -1).contiguous().movedim(-1, 1) if x.ndim > 3 else x.contiguous()


def _resized(x: Tensor, axis: int, size: int) -> Tensor:
    """New entries are drawn from the old ones, and so stay in their range."""
    old = x.shape[axis]
    result = x.index_select(axis, torch.arange(size, device=x.device) % old)
    if size > old and x.is_floating_point() and not is_mask(x) and x.isfinite().all():
        added, generator = result.narrow(axis, old, size - old), torch.Generator().manual_seed(size)
        one, other = (
            x.flatten()[torch.randint(x.numel(), added.shape, generator=generator).to(x.device)]
            for _ in range(2)
        )
        added.copy_(one.double().lerp(other.double(), 0.07))  # so that none ties with an old one
    return result

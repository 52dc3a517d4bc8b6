"""Looking for shapes and memory layouts at which two forms of one function differ."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..errors import listed
from ..tensors.distances import distance, relative_error, typical
from . import causes, probes, progress
from .call import Call, Strides, is_integer, is_mask
from .difference import Trigger, after_comma
from .observe import GRADIENT
from .pair import Case, Pair
from .wording import THE_CALL

_MOST_INPUTS, _MOST_DIMENSIONS = 6, 28
_LONG = (4099, 1031, 531, 263)  # odd, and just past the usual sizes of a window, a block or a table
_MOST_VALUES = 1 << 17
_ROUNDINGS = 32
_MADE_LONG = 6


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
        """Those to try: one more, 1, half, double, and with `long` a much larger one."""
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


def _dimensions(call: Call) -> list[Dimension]:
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


def _layouts(call: Call) -> Iterator[tuple[str, Call]]:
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


@dataclass(frozen=True)
class ShapeFault:
    """As text, it completes "They agree on the given inputs, but ..."."""

    cause: str
    trigger: Trigger
    degenerate: bool = False
    """It is at a size of 1."""

    def __str__(self) -> str:
        return f"with {self.trigger.probe}, {after_comma(self.cause)}"


class ShapeSearch:
    """A side that raises at another shape misleads nobody, so that is only noted."""

    def __init__(self, pair: Pair, call: Call, usual: Mapping[str, float]) -> None:
        """`usual` is the size of each quantity on the given call."""
        self._pair, self._call, self._usual = pair, call, usual
        self.compared: list[int] = []
        """The size that was varied, for each shape that both sides took."""
        self.layouts = 0
        self.all_equal = True
        self.random = False
        """Both sides draw random numbers, so only the form of their outputs was compared."""
        self._refused: dict[str, str] = {}

    def other_shapes(self) -> ShapeFault | None:
        tries = [
            (dimension, size)
            for number, dimension in enumerate(_dimensions(self._call))
            for size in dimension.sizes(self._call, long=number < _MADE_LONG)
        ]
        tries.sort(key=lambda one: one[1] == 1)  # any other size says more about the cause
        # The fused kernel does not check that its keys and values have one length.
        with sdpa_kernel(SDPBackend.MATH):
            for dimension, size in progress.over(tries, "Trying other shapes"):
                case = self._at(dimension, size)
                if self._differs(case, f"size {size} along {dimension.name(self._call)}"):
                    return self._explained(dimension, size)
                self.compared += [size] if case.native.ran else []
        return None

    def other_layouts(self) -> ShapeFault | None:
        for name, call in _layouts(self._call):
            case = Case(self._pair, call)
            if self._differs(case, name):
                return _fault(name, case, self._usual)
            self.layouts += case.native.ran
        return None

    @property
    def notes(self) -> list[str]:
        if not self._refused:
            return []
        error, _ = Counter(self._refused.values()).most_common(1)[0]
        first = next(name for name in self._refused if self._refused[name] == error)
        others = f", and at {len(self._refused) - 1} more" if len(self._refused) > 1 else ""
        return [f"Only the candidate raises with {first} ({error[:90]}){others}."]

    def _at(self, dimension: Dimension, size: int) -> Case:
        return Case(self._pair, dimension.resized(self._call, size))

    def _differs(self, case: Case, name: str | None = None) -> bool:
        native = case.native
        if native.one_raises == "candidate" and name:
            self._refused[name] = str(native.candidate.error or native.candidate.backward_error)
        if not native.ran or native.one_raises:
            return False
        if native.mismatch:  # an empty result is a refusal too
            return all(any(v.numel() for v in side.values.values()) for side in native.sides)
        if all(side.random for side in native.sides):  # the same draws land on other values
            self.random = True
            return False
        self.all_equal &= native.equal
        if not _differing(case, self._usual):
            return False
        # New values may happen to sit on a tie or a kink, which is not the shape's doing.
        return bool(_differing(Case(self._pair, probes.generic(case.call)), self._usual))

    def _explained(self, dimension: Dimension, size: int) -> ShapeFault:
        def differs(size: int) -> bool:
            return self._differs(self._at(dimension, size))

        given = dimension.size
        if size == 1:
            kind = "a size of 1"
        elif size == given + 1 and given > 1 and differs(size + 2) and not differs(size + 1):
            kind = "odd sizes" if size % 2 else "even sizes"
        elif size > given and differs(size + 1) and differs(size + 2):
            agrees, fails = given, size
            while fails - agrees > 1:
                middle = (agrees + fails) // 2
                agrees, fails = (agrees, middle) if differs(middle) else (middle, fails)
            kind = f"a size above {agrees}"
        else:
            kind = f"a size of {size}, not {given},"
        case = self._at(dimension, size)
        numbers = dict.fromkeys(number for number, _ in dimension.axes)
        shown = dict.fromkeys(str(tuple(case.call.inputs[n].shape)) for n in numbers)
        where = f"{kind} along {dimension.name(self._call)}, as in {listed(list(shown), 3)}"
        if size > given and not numbers.keys().isdisjoint(probes.integers(self._call)):
            where += " (where the integers repeat, and so are neither distinct nor sorted)"
        return replace(_fault(where, case, self._usual), degenerate=size == 1)


def _differing(case: Case, usual: Mapping[str, float]) -> list[str]:
    """The quantities that are further apart than rounding, which longer sums have more of."""
    values = case.native.values
    suspects = [
        name
        for name, (old, new) in values.items()
        if not (case.native.is_undefined and name.startswith(GRADIENT))
        and not torch.equal(old, new)
        and distance(old, new).max()
        > min(_ROUNDINGS * case.eps, 0.05) * max(typical(old), usual.get(name, 0))
    ]
    if not suspects or not case.has_exact:
        suspects = [name for name in suspects if relative_error(*values[name]) > 1e-3]
    return [name for name in suspects if name in case.apart] if suspects else []


def _fault(where: str, case: Case, usual: Mapping[str, float]) -> ShapeFault:
    inputs = tuple(
        f"{case.call.names[n]} of shape {tuple(x.shape)}" for n, x in case.call.varied.items()
    )
    quantity, old, new = THE_CALL, "one form", "another"
    if not case.native.mismatch:
        quantity = _differing(case, usual)[0]
        sides = case.native.values[quantity]
        worst = int(distance(*sides).argmax())
        old, new = (f"{float(side.flatten()[worst]):.6g}" for side in sides)
    trigger = Trigger(where, inputs, quantity, old, new, False)
    return ShapeFault(causes.explain(case), trigger)

"""Looking for shapes and layouts at which two forms of one function differ."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..errors import listed
from ..tensors.distances import distance, relative_error, typical
from . import causes, probes, progress, shapes
from .call import Call
from .difference import Trigger
from .observe import GRADIENT, OUTPUT
from .pair import Case, Pair
from .shapes import Dimension

_ROUNDINGS = 32
_MADE_LONG = 6


@dataclass(frozen=True)
class ShapeFault:
    where: str
    """Completes "They agree on the given inputs, but ..."."""
    cause: str
    trigger: Trigger
    degenerate: bool = False
    """It is at a size of 1."""

    def __str__(self) -> str:
        return f"{self.where}, {self.cause[0].lower()}{self.cause[1:]}"


class ShapeSearch:
    """A side that raises has refused the input, which misleads nobody. That is only noted."""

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
            for number, dimension in enumerate(shapes.dimensions(self._call))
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
        for name, call in shapes.layouts(self._call):
            case = Case(self._pair, call)
            if self._differs(case, name):
                return _fault(f"with {name}", case, self._usual)
            self.layouts += case.native.ran
        return None

    @property
    def notes(self) -> list[str]:
        notes = []
        if self._refused:
            error, _ = Counter(self._refused.values()).most_common(1)[0]
            first = next(name for name in self._refused if self._refused[name] == error)
            others = f", and at {len(self._refused) - 1} more" if len(self._refused) > 1 else ""
            notes.append(f"Only the candidate raises with {first} ({error[:90]}){others}.")
        return notes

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
        where = f"with {kind} along {dimension.name(self._call)}, as in {listed(list(shown), 3)}"
        if size > given and not numbers.keys().isdisjoint(probes.integers(self._call)):
            where += " (where the integers repeat, and so are neither distinct nor sorted)"
        return replace(_fault(where, case, self._usual), degenerate=size == 1)


def _differing(case: Case, usual: Mapping[str, float]) -> list[str]:
    """The quantities that are further apart than rounding, which longer sums have more of."""
    values = case.native.values
    outputs = [sides for name, sides in values.items() if name.startswith(OUTPUT)]
    undefined = any((~old.isfinite() & ~new.isfinite()).any() for old, new in outputs)
    suspects = [
        name
        for name, (old, new) in values.items()
        if not (undefined and name.startswith(GRADIENT))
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
    quantity, old, new = "the call", "one form", "another"
    if not case.native.mismatch:
        quantity = _differing(case, usual)[0]
        sides = case.native.values[quantity]
        worst = int(distance(*sides).argmax())
        old, new = (f"{float(side.flatten()[worst]):.6g}" for side in sides)
    trigger = Trigger(where.removeprefix("with "), inputs, quantity, old, new, False)
    return ShapeFault(where, causes.explain(case), trigger)

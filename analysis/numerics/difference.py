"""The result of comparing a candidate computation with a reference. Imports no torch."""

import dataclasses
from dataclasses import dataclass
from enum import Enum
from typing import Any

FORMAT = 1
ROOT = "(model)"
"""The name shown for the outermost module, whose own is empty."""
_ROWS_SHOWN = 8


class Kind(str, Enum):
    """From the least difference to the greatest."""

    IDENTICAL = "identical"
    ROUNDING = "rounding"
    EDGE = "edge"
    DIFFERENT = "different"

    @property
    def rank(self) -> int:
        return list(Kind).index(self)

    def __str__(self) -> str:
        return self.value


_ADVICE = {
    Kind.IDENTICAL: "No trial is needed: on this device both arms compute the same numbers.",
    Kind.ROUNDING: (
        "A trial is seldom worth it: rounding acts like another seed. If you need evidence, run "
        "one with the control ulp_noise beside it."
    ),
    Kind.EDGE: (
        "Guard that case, or check that your inputs stay clear of it. A trial shows it only if "
        "training gets there."
    ),
    Kind.DIFFERENT: (
        "If that is not a bug, a trial is worth running: only it can say what this costs."
    ),
}


@dataclass(frozen=True)
class Measurement:
    """How far apart one quantity is. None stands for an error that is not finite."""

    quantity: str
    mode: str | None
    dtype: str
    absolute: float | None
    relative: float | None
    """The norm of the difference over the reference's norm."""
    ulps: float | None
    """The largest difference, in units in the last place of the reference's largest value."""
    place: str | None = None


@dataclass(frozen=True)
class Trigger:
    """An input on which an `edge` pair disagrees."""

    probe: str
    inputs: tuple[str, ...]
    quantity: str
    reference: str
    candidate: str
    reached: bool
    """The given inputs are at or near it."""


@dataclass(frozen=True)
class Place:
    name: str
    rewrite: str
    kind: Kind
    cause: str
    probed: bool = True
    """If not, it was compared on its real inputs alone, where no edge need show."""

    @property
    def shown_kind(self) -> str:
        sure = self.probed or self.kind in (Kind.EDGE, Kind.DIFFERENT)
        return self.kind.value if sure else f"{self.kind} on this batch"


@dataclass(frozen=True)
class Layer:
    name: str
    relative: float | None


@dataclass(frozen=True)
class Difference:
    """Prints as a short account. `kind` is what `to_dict` calls `class`."""

    kind: Kind
    cause: str
    measurements: tuple[Measurement, ...] = ()
    nearer: str | None = None
    """The side nearer the reference's float64 result: reference, candidate or neither."""
    trigger: Trigger | None = None
    hazards: tuple[str, ...] = ()
    """What goes wrong in lower precision, or at float32's limits. It does not change the class."""
    notes: tuple[str, ...] = ()
    replacement: str | None = None
    """A built-in variant that does the same job exactly."""
    places: tuple[Place, ...] = ()
    layers: tuple[Layer, ...] = ()
    picture: dict[str, Any] | None = dataclasses.field(default=None, repr=False)

    @property
    def advice(self) -> str:
        exact = f" The variant {self.replacement} is an exact replacement."
        return _ADVICE[self.kind] + (exact if self.replacement else "")

    def within(self, kind: Kind | str) -> bool:
        return self.kind.rank <= Kind(kind).rank

    def to_dict(self) -> dict[str, Any]:
        fields = dataclasses.asdict(self, dict_factory=_with_class)
        return {"format": FORMAT, **fields, "advice": self.advice, "text": str(self)}

    def __str__(self) -> str:
        parts = [[f"{self.kind}: {self.cause}"], self._trigger(), self._places(), self._errors()]
        if self.layers:
            shown = self.layers[:: -(-len(self.layers) // _ROWS_SHOWN)]
            shown = tuple(dict.fromkeys((*shown, self.layers[-1])))
            rows = [(layer.name, _figure(layer.relative)) for layer in shown]
            parts.append(_table([("Layer, from the first that differs", "relative"), *rows]))
        parts += [[*self.notes, *(f"Hazard: {hazard}" for hazard in self.hazards)], [self.advice]]
        return "\n\n".join("\n".join(part) for part in parts if part)

    def _trigger(self) -> list[str]:
        if not (trigger := self.trigger):
            return []
        sides = f"reference {trigger.reference}, candidate {trigger.candidate}"
        if trigger.quantity.startswith("gradient"):
            sides += " (for a random gradient of the output)"
        return [
            "For example:",
            *(f"  {line}" for line in (*trigger.inputs, f"{trigger.quantity}: {sides}")),
        ]

    def _places(self) -> list[str]:
        rows = [(place.name, place.shown_kind, place.rewrite) for place in self.places]
        return _table([("Fired in", "class", "rewrite"), *rows]) if rows else []

    def _errors(self) -> list[str]:
        """The worst of each quantity in each dtype."""
        worst: dict[tuple[str, str], Measurement] = {}
        for m in sorted(
            self.measurements, key=lambda m: m.relative if m.relative is not None else 1e300
        ):
            worst[m.quantity, m.dtype] = m
        order = list(dict.fromkeys(m.quantity for m in self.measurements))
        order.sort(
            key=lambda quantity: all(
                m.absolute == 0 for m in worst.values() if m.quantity == quantity
            )
        )
        rows = [
            (m.quantity, m.mode or "", m.dtype, *map(_figure, (m.absolute, m.relative, m.ulps)))
            for quantity in order[: _ROWS_SHOWN // 2]
            for (name, _), m in sorted(worst.items())
            if name == quantity
        ]
        if not rows or self.kind is Kind.IDENTICAL:
            return []
        return _table([("Error in", "mode", "dtype", "absolute", "relative", "ULPs"), *rows])


def _with_class(items: list[tuple[str, Any]]) -> dict[str, Any]:
    return dict(
        ("class", value.value) if name == "kind" else (name, value) for name, value in items
    )


def _figure(value: float | None) -> str:
    return "not finite" if value is None else f"{value:.2g}"


def _table(rows: list[tuple[str, ...]]) -> list[str]:
    columns = [column for column in zip(*rows, strict=True) if any(column[1:])]
    padded = [[cell.ljust(max(map(len, column))) for cell in column] for column in columns]
    return ["  ".join(row).rstrip() for row in zip(*padded, strict=True)]

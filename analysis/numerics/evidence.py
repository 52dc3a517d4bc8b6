"""The evidence for a class: measurements, a picture, and what was and was not compared."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ..errors import listed
from ..tensors.distances import relative_error
from ..tensors.values import dtype_name
from .cpu_checks import devices_of
from .difference import Measurement
from .observe import BUFFER, GRADIENT
from .pair import SIDES, Case

_PICTURE_SIDE = 64


def measurements(ordinary: Sequence[Case]) -> Iterator[Measurement]:
    for case in ordinary:
        yield from case.native.measurements(case.call.mode)
        if case.has_exact and case.dtype != torch.float64:
            yield from case.exact.measurements(case.call.mode)


def covered(case: Case) -> Iterator[str]:
    yield "outputs"
    if _has(case, GRADIENT):
        yield "gradients"
    if _has(case, BUFFER):
        yield "buffers"
    yield dtype_name(case.dtype)
    if case.has_exact:
        yield "float64"
    yield from (f"on {device}" for device in devices_of(case.pair, case.call))


def _has(case: Case, kind: str) -> bool:
    return any(name.startswith(kind) for name in case.native.values)


def rounding(ordinary: Sequence[Case]) -> str:
    def worst(exact: bool) -> float:
        seen = (case.exact if exact else case.native for case in ordinary)
        return max((relative_error(*sides) for both in seen for sides in both.outputs), default=0)

    dtype = dtype_name(ordinary[0].dtype)
    text = f"the outputs differ by a relative error of {worst(False):.2g} in {dtype}"
    if not worst(False):
        return (
            f"The same function, to rounding: the outputs are equal in {dtype}, and all else "
            "differs only by rounding."
        )
    if dtype != "float64" and all(case.has_exact for case in ordinary):
        text += f", and by {worst(True):.2g} in float64"
    return f"The same function, to rounding: {text}."


def nearer(ordinary: Sequence[Case]) -> tuple[str | None, str | None]:
    for case in ordinary:
        names = [
            name for name, (old, new) in case.native.values.items() if not torch.equal(old, new)
        ]
        name = next((name for name in names if name in case.exact.reference.values), None)
        if name and not case.why_not_exact(0) and case.dtype != torch.float64:
            truth = case.exact.reference.values[name]
            errors = [relative_error(truth, side) for side in case.native.values[name]]
            best = (
                SIDES[errors.index(min(errors))] if max(errors) > 1.1 * min(errors) else "neither"
            )
            return best, (
                f"Nearer the float64 {name}: {'' if best == 'neither' else 'the '}{best} "
                f"(the reference is {errors[0]:.2g} off, and the candidate {errors[1]:.2g})."
            )
    return None, None


def notes(everything: Sequence[Case]) -> Iterator[str]:
    """What was not compared."""
    for case in everything:
        native = case.native
        if native.reference.error and native.candidate.error:
            yield f"Both sides raise on the given inputs ({native.reference.error})."
        if not native.ran:
            continue
        for side, name in enumerate(SIDES):
            if why := case.why_not_exact(side):
                yield (
                    f"The {name} cannot run in float64 ({why}), so a difference as small as "
                    f"{dtype_name(case.dtype)}'s rounding would be missed."
                )
        if native.reference.backward_error and native.candidate.backward_error:
            yield (
                f"Both backward passes raise ({native.reference.backward_error}), so no gradient "
                "was compared."
            )
        elif case.call.gradients != "none" and not (native.mismatch or _has(case, GRADIENT)):
            yield "Neither side has a gradient, so none was compared."
    pair = everything[0].pair
    shared = pair.matching_names.keys(), set(pair.matching_names.values())
    for name, state, matched in zip(SIDES[::-1], pair.state, shared, strict=True):
        if alone := [
            quantity.removeprefix(GRADIENT) for quantity in state if quantity not in matched
        ]:
            yield f"The {name} has no {listed(alone, 3)}, so that was not compared."


def picture(ordinary: Sequence[Case]) -> dict[str, Any] | None:
    """The plane, of the first quantity that differs, in which it differs most."""
    for case in sorted(ordinary, key=lambda case: not (case.native.ran and case.apart)):
        for name in (case.apart if case.native.ran else []) or case.native.values:
            old, new = case.native.values.get(name, (torch.zeros(1),) * 2)
            gap: Tensor = torch.atleast_2d((new.double() - old.double()).nan_to_num(0, 0, 0))
            if gap.any():
                planes = gap.reshape(-1, *gap.shape[-2:])
                plane = planes[planes.abs().sum((1, 2)).argmax(), :_PICTURE_SIDE, :_PICTURE_SIDE]
                rows = [[float(f"{value:.3g}") for value in row] for row in plane.tolist()]
                return {"of": name.split("[")[0].split()[0], "values": rows}
    return None

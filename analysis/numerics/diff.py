"""Classing a candidate computation against a reference."""

import math
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..errors import InputError
from . import causes, probes
from .difference import Difference, Kind, Measurement
from .edges import Parting, Search, hazard_sentence
from .observe import GRADIENT, OUTPUT, Call, Side, module_of
from .pair import SIDES, Pair, Runs, dtype_name, relative_error
from .state import random_state_kept

MODES = ("train", "eval")
_PICTURE_SIDE = 64


def diff(
    reference: Side, candidate: Side, inputs: Any, *, modes: Sequence[str] = MODES
) -> Difference:
    """Say how `candidate` differs from `reference`, forward and backward.

    Each is a function or a module. `inputs` is a tuple of arguments for both, or a function that
    returns one. Modules are compared in each of `modes`. The modules, the inputs and the random
    state are left as they were. Raises `ValueError` if nothing could be compared.
    """
    if not (callable(reference) and callable(candidate)):
        raise InputError("reference and candidate must each be a function or a module.")
    if not modes or not set(modes) <= set(MODES):
        raise InputError(f"modes={modes!r} must list one or both of {MODES}.")
    with random_state_kept():
        arguments = inputs() if callable(inputs) else inputs
    arguments = tuple(arguments) if isinstance(arguments, tuple | list) else (arguments,)
    with torch.inference_mode(False):
        call = Call.of(arguments, {})
    modal = any(module_of(side) is not None for side in (reference, candidate))
    return classify(
        Pair(reference, candidate), [replace(call, mode=m) for m in modes] if modal else [call]
    )


def assert_same(
    reference: Side,
    candidate: Side,
    inputs: Any,
    *,
    require: str = "rounding",
    modes: Sequence[str] = MODES,
) -> Difference:
    """`diff` for a test: raises `AssertionError` if the class is beyond `require`."""
    __tracebackhide__ = True
    if require not in ("identical", "rounding", "edge"):
        raise InputError(f"require={require!r} must be identical, rounding or edge.")
    found = diff(reference, candidate, inputs, modes=modes)
    if not found.within(require):
        raise AssertionError(f"The candidate is not within {require} of the reference.\n{found}")
    return found


def classify(pair: Pair, calls: Sequence[Call], *, probing: bool = True) -> Difference:
    """Without `probing`, only the given calls are tried, so no edge can be found beyond them."""
    with (
        random_state_kept(),
        torch.inference_mode(False),
        torch.enable_grad(),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore")
        calls = [*calls, *filter(None, map(probes.varied, calls))]
        everything = [Runs(pair, call) for call in calls]
        ordinary = [runs for runs in everything if runs.native.mismatch or _compares(runs)]
        if not ordinary:
            errors = [side.error for runs in everything for side in runs.native.sides if side.error]
            why = (
                f"both sides raise ({errors[0]})"
                if errors
                else "neither side gives a finite number"
            )
            raise InputError(f"Nothing could be compared: {why}. Check the inputs.")
        found = _classify(ordinary, probing)
        nearer, sentence = (
            _nearer(ordinary) if found.kind in (Kind.ROUNDING, Kind.EDGE) else (None, None)
        )
        return replace(
            found,
            measurements=tuple(_measurements(ordinary)),
            nearer=nearer,
            notes=tuple(dict.fromkeys([*filter(None, [sentence]), *_notes(everything)])),
            picture=_picture(ordinary),
        )


def _measurements(ordinary: Sequence[Runs]) -> Iterator[Measurement]:
    for runs in ordinary:
        yield from runs.native.measurements(runs.call.mode)
        if runs.has_exact and runs.dtype != torch.float64:
            yield from runs.exact.measurements(runs.call.mode)


def _compares(runs: Runs) -> bool:
    given = (v for name, v in runs.native.values.items() if not name.startswith(GRADIENT))
    return any(side.isfinite().any() for values in given for side in values)


def _classify(ordinary: Sequence[Runs], probing: bool) -> Difference:
    apart = [runs for runs in ordinary if runs.native.mismatch or runs.apart]
    # Given inputs may sit on an edge themselves, as the zeros after a ReLU do.
    lasting = [r for r in apart if r.native.mismatch or Runs(r.pair, probes.generic(r.call)).apart]
    if lasting:
        cause = causes.explain(lasting, [runs.call.mode for runs in ordinary])
        return Difference(Kind.DIFFERENT, cause, replacement=causes.exact_replacement(lasting[0]))

    if warmed := _apart_once_warm(ordinary):
        cause = causes.explain([warmed], ["eval"])
        return Difference(
            Kind.DIFFERENT, f"In eval mode after a training call, {cause[0].lower()}{cause[1:]}"
        )

    searches = [Search(runs) for runs in ordinary]
    for search, runs in zip(searches, ordinary, strict=True):
        found = search.parting(probes.given(), runs)
        if not found and runs in apart:
            old, new = runs.best.values[runs.apart[0]]
            where = int((old.double() - new.double()).abs().nan_to_num(math.inf).argmax())
            found = Parting(probes.given(), runs, runs.apart[0], where)
        if found:
            return _edge(search, found)
    hazards = []
    if probing:
        for search in searches:
            if found := search.edge():
                return replace(
                    _edge(search, found), hazards=tuple(_hazards(searches[0], ordinary[0]))
                )
        for found in searches[0].at_limits():
            if not math.isfinite(found.values[found.wrong or 0]) and found.probe.size > 1:
                return replace(
                    _edge(searches[0], found), hazards=tuple(_hazards(searches[0], ordinary[0]))
                )
            hazards.append(hazard_sentence(found))
        hazards = [*_hazards(searches[0], ordinary[0]), *hazards[:1]]
    if all(runs.native.equal for runs in ordinary) and all(search.all_equal for search in searches):
        return Difference(
            Kind.IDENTICAL, "Every value compared is equal, bit for bit.", hazards=tuple(hazards)
        )
    return Difference(Kind.ROUNDING, _rounding(ordinary), hazards=tuple(hazards))


def _apart_once_warm(ordinary: Sequence[Runs]) -> Runs | None:
    """A mean of 0 and a variance of 1 hide most faults in how running statistics are used."""
    if any(runs.call.mode == "train" and runs.native.reference.changed for runs in ordinary):
        for runs in ordinary:
            if runs.call.mode == "eval":
                warmed = Runs(runs.pair, replace(probes.generic(runs.call), warmed=True))
                return warmed if warmed.native.ran and warmed.apart else None
    return None


def _edge(search: Search, found: Parting) -> Difference:
    trigger, mode = search.trigger(found), found.runs.call.mode
    where = f"at {found.probe.name}" + f" in {dtype_name(found.runs.dtype)}" * (
        found.wrong is not None
    )
    where += f", in {mode} mode," if mode else ""
    usual = "nearby inputs" if found.probe.name == probes.given().name else "ordinary input"
    return Difference(
        Kind.EDGE, f"They agree on {usual}, but {where} {found.sentence()}", trigger=trigger
    )


def _hazards(search: Search, runs: Runs) -> Iterator[str]:
    for dtype in (torch.float16, torch.bfloat16):
        if runs.eps < 1e-4 and runs.has_exact and (found := search.hazard(dtype)):
            yield hazard_sentence(found)


def _rounding(ordinary: Sequence[Runs]) -> str:
    def worst(exact: bool) -> float:
        runs = (r.exact if exact else r.native for r in ordinary)
        values = [v for both in runs for name, v in both.values.items() if name.startswith(OUTPUT)]
        return max((relative_error(*sides) for sides in values), default=0)

    dtype = dtype_name(ordinary[0].dtype)
    text = f"the outputs differ by {worst(False):.2g} of their size in {dtype}"
    if not worst(False):
        return (
            f"The same function, to rounding: the outputs are equal in {dtype}, and the rest "
            "nearly."
        )
    if dtype != "float64" and all(runs.has_exact for runs in ordinary):
        text += f", and by {worst(True):.2g} in float64"
    return f"The same function, to rounding: {text}."


def _nearer(ordinary: Sequence[Runs]) -> tuple[str | None, str | None]:
    for runs in ordinary:
        names = [
            name for name, (old, new) in runs.native.values.items() if not torch.equal(old, new)
        ]
        name = next((name for name in names if name in runs.exact.reference.values), None)
        if name and not runs.why_not_exact(0) and runs.dtype != torch.float64:
            truth = runs.exact.reference.values[name]
            errors = [relative_error(truth, side) for side in runs.native.values[name]]
            nearer = (
                SIDES[errors.index(min(errors))] if max(errors) > 1.1 * min(errors) else "neither"
            )
            return nearer, (
                f"Nearer the float64 {name}: {'the ' * (nearer != 'neither')}{nearer} "
                f"(reference {errors[0]:.2g} off, candidate {errors[1]:.2g})."
            )
    return None, None


def _notes(everything: Sequence[Runs]) -> Iterator[str]:
    """What was not compared."""
    for runs in everything:
        native = runs.native
        if native.reference.error and native.candidate.error:
            yield f"Both sides raise in {runs.call.mode} mode ({native.reference.error})."
        if not native.ran:
            continue
        for side, name in enumerate(SIDES):
            if why := runs.why_not_exact(side):
                yield (
                    f"The {name} cannot run in float64 ({why}), so a difference as small as "
                    f"{dtype_name(runs.dtype)}'s rounding would be missed."
                )
        if native.reference.backward_error and native.candidate.backward_error:
            yield (
                f"Both backward passes raise ({native.reference.backward_error}), so no gradient "
                "was compared."
            )
        elif not native.mismatch and not any(name.startswith(GRADIENT) for name in native.values):
            yield "Neither side has a gradient, so none was compared."
    pair = everything[0].pair
    shared = pair.twins.keys(), set(pair.twins.values())
    for name, state, matched in zip(SIDES, pair.state, shared, strict=True):
        if alone := [
            quantity.removeprefix(GRADIENT) for quantity in state if quantity not in matched
        ]:
            more = f" and {len(alone) - 3} more" * (len(alone) > 3)
            yield (
                f"The other side has no equal of the {name}'s {', '.join(alone[:3])}{more}: not "
                "compared."
            )


def _picture(ordinary: Sequence[Runs]) -> dict[str, Any] | None:
    """The plane, of the first quantity that differs, in which it differs most."""
    for runs in sorted(ordinary, key=lambda runs: not (runs.native.ran and runs.apart)):
        for name in (runs.apart if runs.native.ran else []) or runs.native.values:
            old, new = runs.native.values.get(name, (torch.zeros(1),) * 2)
            gap: Tensor = torch.atleast_2d((new.double() - old.double()).nan_to_num(0, 0, 0))
            if gap.any():
                planes = gap.reshape(-1, *gap.shape[-2:]) if gap.ndim > 3 else gap.flatten(1)[None]
                plane = planes[planes.abs().sum((1, 2)).argmax(), :_PICTURE_SIDE, :_PICTURE_SIDE]
                rows = [[float(f"{value:.3g}") for value in row] for row in plane.tolist()]
                return {"of": name.split("[")[0].split(" of ")[0].split()[0], "values": rows}
    return None

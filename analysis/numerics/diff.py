"""Classing a candidate computation against a reference."""

import math
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..errors import InputError, listed
from . import causes, probes
from .difference import Difference, Kind, Measurement
from .edges import Disagreement, Search, hazard_sentence
from .observe import GRADIENT, OUTPUT, Call, Side, module_of
from .pair import SIDES, Case, Pair, dtype_name, relative_error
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
        everything = [Case(pair, call) for call in calls]
        ordinary = [case for case in everything if case.native.mismatch or _compares(case)]
        if not ordinary:
            errors = [side.error for case in everything for side in case.native.sides if side.error]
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


def _measurements(ordinary: Sequence[Case]) -> Iterator[Measurement]:
    for case in ordinary:
        yield from case.native.measurements(case.call.mode)
        if case.has_exact and case.dtype != torch.float64:
            yield from case.exact.measurements(case.call.mode)


def _compares(case: Case) -> bool:
    given = (v for name, v in case.native.values.items() if not name.startswith(GRADIENT))
    return any(side.isfinite().any() for values in given for side in values)


def _classify(ordinary: Sequence[Case], probing: bool) -> Difference:
    apart = [case for case in ordinary if case.native.mismatch or case.apart]
    # Given inputs may sit on an edge themselves, as the zeros after a ReLU do.
    lasting = [c for c in apart if c.native.mismatch or Case(c.pair, probes.generic(c.call)).apart]
    if lasting:
        cause = causes.explain(lasting, [case.call.mode for case in ordinary])
        return Difference(Kind.DIFFERENT, cause, replacement=causes.exact_replacement(lasting[0]))

    if warmed := _apart_once_warm(ordinary):
        cause = causes.explain([warmed], ["eval"])
        return Difference(
            Kind.DIFFERENT, f"In eval mode after a training call, {cause[0].lower()}{cause[1:]}"
        )

    searches = [Search(case) for case in ordinary]
    for search, case in zip(searches, ordinary, strict=True):
        found = search.disagreement(probes.given(), case)
        if not found and case in apart:
            old, new = case.best.values[case.apart[0]]
            where = int((old.double() - new.double()).abs().nan_to_num(math.inf).argmax())
            found = Disagreement(probes.given(), case, case.apart[0], where)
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
    if all(case.native.equal for case in ordinary) and all(search.all_equal for search in searches):
        return Difference(
            Kind.IDENTICAL, "Every value compared is equal, bit for bit.", hazards=tuple(hazards)
        )
    return Difference(Kind.ROUNDING, _rounding(ordinary), hazards=tuple(hazards))


def _apart_once_warm(ordinary: Sequence[Case]) -> Case | None:
    """A mean of 0 and a variance of 1 hide most faults in how running statistics are used."""
    if any(case.call.mode == "train" and case.native.reference.changed for case in ordinary):
        for case in ordinary:
            if case.call.mode == "eval":
                warmed = Case(case.pair, replace(probes.generic(case.call), warmed=True))
                return warmed if warmed.native.ran and warmed.apart else None
    return None


def _edge(search: Search, found: Disagreement) -> Difference:
    found = search.smallest(found)
    trigger, mode = search.trigger(found), found.case.call.mode
    where = f"at {found.probe.name}"
    where += "" if found.wrong is None else f" in {dtype_name(found.case.dtype)}"
    where += f", in {mode} mode," if mode else ""
    usual = "nearby inputs" if found.probe.name == probes.given().name else "ordinary input"
    return Difference(
        Kind.EDGE, f"They agree on {usual}, but {where} {found.sentence()}", trigger=trigger
    )


def _hazards(search: Search, case: Case) -> Iterator[str]:
    for dtype in (torch.float16, torch.bfloat16):
        if case.eps < 1e-4 and case.has_exact and (found := search.hazard(dtype)):
            yield hazard_sentence(found)


def _rounding(ordinary: Sequence[Case]) -> str:
    def worst(exact: bool) -> float:
        seen = (case.exact if exact else case.native for case in ordinary)
        values = [v for both in seen for name, v in both.values.items() if name.startswith(OUTPUT)]
        return max((relative_error(*sides) for sides in values), default=0)

    dtype = dtype_name(ordinary[0].dtype)
    text = f"the outputs differ by {worst(False):.2g} of their size in {dtype}"
    if not worst(False):
        return (
            f"The same function, to rounding: the outputs are equal in {dtype}, and the rest "
            "nearly."
        )
    if dtype != "float64" and all(case.has_exact for case in ordinary):
        text += f", and by {worst(True):.2g} in float64"
    return f"The same function, to rounding: {text}."


def _nearer(ordinary: Sequence[Case]) -> tuple[str | None, str | None]:
    for case in ordinary:
        names = [
            name for name, (old, new) in case.native.values.items() if not torch.equal(old, new)
        ]
        name = next((name for name in names if name in case.exact.reference.values), None)
        if name and not case.why_not_exact(0) and case.dtype != torch.float64:
            truth = case.exact.reference.values[name]
            errors = [relative_error(truth, side) for side in case.native.values[name]]
            nearer = (
                SIDES[errors.index(min(errors))] if max(errors) > 1.1 * min(errors) else "neither"
            )
            return nearer, (
                f"Nearer the float64 {name}: {'' if nearer == 'neither' else 'the '}{nearer} "
                f"(reference {errors[0]:.2g} off, candidate {errors[1]:.2g})."
            )
    return None, None


def _notes(everything: Sequence[Case]) -> Iterator[str]:
    """What was not compared."""
    for case in everything:
        native = case.native
        if native.reference.error and native.candidate.error:
            yield f"Both sides raise in {case.call.mode} mode ({native.reference.error})."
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
        elif not native.mismatch and not any(name.startswith(GRADIENT) for name in native.values):
            yield "Neither side has a gradient, so none was compared."
    pair = everything[0].pair
    shared = pair.matching_names.keys(), set(pair.matching_names.values())
    for name, state, matched in zip(SIDES, pair.state, shared, strict=True):
        if alone := [
            quantity.removeprefix(GRADIENT) for quantity in state if quantity not in matched
        ]:
            yield f"The other side has no equal of the {name}'s {listed(alone, 3)}: not compared."


def _picture(ordinary: Sequence[Case]) -> dict[str, Any] | None:
    """The plane, of the first quantity that differs, in which it differs most."""
    for case in sorted(ordinary, key=lambda case: not (case.native.ran and case.apart)):
        for name in (case.apart if case.native.ran else []) or case.native.values:
            old, new = case.native.values.get(name, (torch.zeros(1),) * 2)
            gap: Tensor = torch.atleast_2d((new.double() - old.double()).nan_to_num(0, 0, 0))
            if gap.any():
                planes = gap.reshape(-1, *gap.shape[-2:]) if gap.ndim > 3 else gap.flatten(1)[None]
                plane = planes[planes.abs().sum((1, 2)).argmax(), :_PICTURE_SIDE, :_PICTURE_SIDE]
                rows = [[float(f"{value:.3g}") for value in row] for row in plane.tolist()]
                return {"of": name.split("[")[0].split(" of ")[0].split()[0], "values": rows}
    return None

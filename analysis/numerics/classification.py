"""Deciding whether two computations are identical, rounding, edge or different."""

import math
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Literal

import torch

from ..coverage import Coverage
from ..errors import InputError, one_line
from ..tensors.gpus import without_default_tf32
from ..tensors.values import dtype_name
from . import causes, evidence, hidden_faults, probes
from .call import Call
from .cpu_checks import with_cpu_checks
from .difference import EQUAL, Difference, Kind, after_comma, without_repeats
from .edge_search import Disagreement, EdgeSearch, hazard_sentence, of_other_kinds_in
from .observe import GRADIENT
from .pair import Case, Pair
from .shape_search import ShapeFault, ShapeSearch
from .shrinking import CallErrors, smaller_call
from .state import random_state_kept

_PROBED = ("unusual values", "repeated calls")
_NOT_PROBED = (
    "unusual inputs, which could end the process on the GPU (the reference does not run on a CPU, "
    "where they could be tried first)"
)


class NothingComparedError(InputError):
    def __init__(self, why: str) -> None:
        super().__init__(why)
        self.finding = f"Nothing could be compared: {why}."

    def __str__(self) -> str:
        return f"{self.finding} Check the inputs."


@dataclass(frozen=True)
class Effort:
    """How far to search for a difference."""

    probes: bool = True
    """Without them only the given call is tried, so no edge can be found beyond it."""
    other_shapes: Literal["edge", "hazard"] | None = "edge"
    """What a difference at another shape or layout counts as, if any is tried."""
    warm: bool = False
    """Eval mode is also tried after a training call."""
    trains: bool = True
    """Train mode counts, so the weights may yet move."""
    differentiates_twice: bool = False
    """The code does. Otherwise a wrong second derivative is a hazard."""


@contextmanager
def leaving_no_trace() -> Iterator[None]:
    """Restores the random state afterwards. Meanwhile gradients are on, and warnings off."""
    with (
        _naming_a_failed_device(),
        random_state_kept(),
        without_default_tf32(),
        torch.inference_mode(False),
        torch.enable_grad(),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore")
        yield


@contextmanager
def _naming_a_failed_device() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if "CUDA error" not in str(error):
            raise
        raise InputError(
            f"A kernel failed, and this process cannot use the GPU again ({one_line(error)}). "
            "If it supports only some shapes or values, have its wrapper raise for the others."
        ) from error


def classify(pair: Pair, given: Call, effort: Effort, real: CallErrors | None = None) -> Difference:
    """The class of a pair on one call. `real` has its errors at full size, if they are known."""
    if (checked := with_cpu_checks(pair, given)) is not None:
        return _classify(checked, given, effort, real)
    found = _classify(pair, given, replace(effort, probes=False), real)
    return found.covering(Coverage(unseen=(_NOT_PROBED,))) if effort.probes else found


def _classify(pair: Pair, given: Call, effort: Effort, real: CallErrors | None) -> Difference:
    call, real = smaller_call(pair, given, real)
    everything = [Case(pair, one) for one in (call, probes.varied(call)) if one]
    ordinary = [case for case in everything if case.native.mismatch or _compares(case)]
    if not ordinary:
        error = everything[0].native.reference.error
        why = f"both sides raise ({error})" if error else "neither side gives a finite number"
        raise NothingComparedError(why)
    found = _different(ordinary, effort) or _edge_or_less(ordinary, effort, not real or real.none)
    nearer, sentence = None, None
    if found.kind in (Kind.ROUNDING, Kind.EDGE):
        nearer, sentence = evidence.nearer(ordinary)
    notes = [*filter(None, [sentence]), *evidence.notes(everything), *found.notes]
    measurements = {(m.quantity, m.dtype): m for m in evidence.measurements(ordinary[:1])}
    if real:
        measurements |= {(m.quantity, m.dtype): m for m in real.measurements}
        what = (
            "gradients, float64"
            if len(real.measurements) < len(everything[0].native.values)
            else "float64"
        )
        shape = tuple(next(iter(call.varied.values())).shape)
        notes.append(f"A part of the inputs, such as {shape}, stood in for {what} and the probes.")
    return replace(
        found,
        measurements=(*measurements.values(), *evidence.measurements(ordinary[1:])),
        nearer=nearer,
        notes=tuple(dict.fromkeys(notes)),
        covered=without_repeats([*evidence.covered(ordinary[0]), *found.covered]),
        picture=evidence.picture(ordinary),
    )


def across_modes(found: Mapping[str | None, Difference]) -> Difference:
    """The worst, with what each mode shows. Evaluation leads: no batch statistics cloud it."""
    modes = sorted(found, key=lambda mode: (-found[mode].kind.rank, mode != "eval"))
    each = [found[mode] for mode in modes]
    worst, cause = each[0], each[0].cause
    if len(each) > 1 and not worst.within(Kind.ROUNDING):
        if each[1].within(Kind.ROUNDING):
            cause = f"In {modes[0]} mode only, {after_comma(cause)}"
        elif len({re.sub(r"[-+.\de]*\d|nan|inf", "", one.cause) for one in each}) > 1:
            cause = " ".join(f"In {m} mode, {after_comma(found[m].cause)}" for m in modes)
    distinct = list({id(one): one for one in each}.values())
    named = [f"{mode} mode" for mode in found if mode]
    return replace(
        worst,
        cause=cause,
        measurements=tuple(m for one in distinct for m in one.measurements),
        hazards=without_repeats(text for one in each for text in one.hazards),
        provisos=tuple(dict.fromkeys(text for one in each for text in one.provisos)),
        notes=without_repeats(text for one in each for text in one.notes),
        covered=without_repeats([*named, *(text for one in each for text in one.covered)]),
    )


def with_training_aside(found: Difference, training: Difference, why: str) -> Difference:
    """Classed by eval mode, with a note on train mode. `why` completes "... because"."""
    if training.within(Kind.ROUNDING) or training.kind.rank <= found.kind.rank:
        return replace(found, notes=(*found.notes, f"It is classed by eval mode, because {why}."))
    note = (
        f"It is classed by eval mode, because {why}. In train mode it would be {training.kind}: "
        f"{after_comma(training.cause)}"
    )
    proviso = "That does not hold if you train it: see --mode train."
    return replace(found, notes=(note, *found.notes), provisos=(*found.provisos, proviso))


def _compares(case: Case) -> bool:
    """Whether any output or buffer has a finite value to compare."""
    given = (v for name, v in case.native.values.items() if not name.startswith(GRADIENT))
    return any(side.isfinite().any() for values in given for side in values) or bool(
        of_other_kinds_in(probes.GIVEN, case)
    )


def _different(ordinary: Sequence[Case], effort: Effort) -> Difference | None:
    for case in ordinary:
        if not case.native.mismatch and (unlike := of_other_kinds_in(probes.GIVEN, case)):
            return Difference(Kind.DIFFERENT, f"Where neither is finite, {unlike.sentence()}")
        if case.native.mismatch or (case.apart and not _agree_nearby(case)):
            replacement = None if case.native.mismatch else causes.exact_replacement(case)
            return Difference(Kind.DIFFERENT, causes.explain(case), replacement=replacement)
    # A mean of 0 and a variance of 1 hide most faults in how running statistics are used.
    pair, call = ordinary[0].pair, ordinary[0].call
    if effort.warm and call.mode == "eval" and any(pair.state):
        training = Case(pair, replace(call, mode="train", gradients="none"))
        if training.native.reference.changed and not training.apart:
            warmed = Case(pair, replace(probes.generic(call), warmed=True))
            if warmed.native.ran and warmed.apart:
                cause = f"After a training call, {after_comma(causes.explain(warmed))}"
                return Difference(Kind.DIFFERENT, cause)
    return None


def _agree_nearby(case: Case) -> bool:
    """Given inputs may sit on an edge themselves, as the zeros after a ReLU do."""
    nearby = Case(case.pair, probes.generic(case.call))
    return _compares(nearby) and not nearby.apart  # noise may leave the op's domain


def _edge_or_less(ordinary: Sequence[Case], effort: Effort, equal: bool) -> Difference:
    searches = [EdgeSearch(case) for case in ordinary]
    for search, case in zip(searches, ordinary, strict=True):
        found = search.disagreement(probes.GIVEN, case)
        if not found and case.apart:
            old, new = case.best.values[case.apart[0]]
            where = int((old.double() - new.double()).abs().nan_to_num(math.inf).argmax())
            found = Disagreement(probes.GIVEN, case, case.apart[0], where)
        if found:
            return _edge(search, search.smallest(found))
    result = EQUAL
    equal &= all(case.native.equal for case in ordinary)
    if effort.probes:
        result, equal_on_probes = _probed(searches[-1], ordinary[-1], effort)
        equal &= equal_on_probes
    if equal or not result.within(Kind.ROUNDING):
        return result
    return replace(result, kind=Kind.ROUNDING, cause=evidence.rounding(ordinary))


def _probed(search: EdgeSearch, case: Case, effort: Effort) -> tuple[Difference, bool]:
    """An edge, or else what was tried; and whether every probe gave equal values."""
    checks = [hidden_faults.without_gradients, hidden_faults.among_other_calls]
    if effort.trains:
        checks = [hidden_faults.with_trained_weights, *checks, hidden_faults.after_an_update]
    for check in checks:
        if later := check(case.pair, search.call):
            return later, False
    second = hidden_faults.second_derivative(case.pair, search.call)
    if second and effort.differentiates_twice:
        cause = f"The outputs and gradients agree, but the code differentiates twice, and {second}"
        return Difference(Kind.DIFFERENT, cause), False
    found, hazards = search.edge(), [*filter(None, [second]), *_in_lower_precision(search, case)]
    for extreme in () if found else search.at_limits():
        if not math.isfinite(extreme.values[extreme.wrong or 0]) and extreme.probe.size > 1:
            found = extreme
            break
        hazards.append(hazard_sentence(extreme))
    hazards += [hazard_sentence(search.magnified)] if search.magnified else []
    found = found and search.smallest(found)
    result = _edge(search, found) if found else replace(EQUAL, covered=_PROBED)
    if second:
        result = replace(result, provisos=("That does not hold if you differentiate it twice.",))
    if unlike := None if found else search.not_finite_inputs():
        hazards.insert(0, f"at {unlike.place}, {unlike.sentence()}")
        proviso = f"That does not hold for {unlike.probe.name}."
        result = replace(result, provisos=(*result.provisos, proviso))
    if case.native.candidate.returns_an_input and not case.native.reference.returns_an_input:
        hazards.append("only the candidate's output shares its memory with an input.")
        proviso = "That does not hold if an in-place op then writes to the output or that input."
        result = replace(result, provisos=(*result.provisos, proviso))
    if not effort.other_shapes:
        return replace(result, hazards=tuple(hazards[:3])), search.all_equal

    shapes = ShapeSearch(case.pair, search.call, search.usual)
    faults = [one for one in (shapes.other_shapes(), shapes.other_layouts()) if one]
    if faults and effort.other_shapes == "edge":
        result = _with_shape_faults(result, faults, found)
    elif faults:
        hazards[:0] = map(str, faults)
        proviso = "That is for the shapes and layouts that were seen: the first hazard has another."
        result = replace(result, provisos=(*result.provisos, proviso))
    covered = [*result.covered, *([f"{shapes.layouts} other layouts"] if shapes.layouts else [])]
    if sizes := shapes.compared:
        what = "the form of the output at " if shapes.random else ""
        covered.append(f"{what}{len(sizes)} other shapes (sizes from {min(sizes)} to {max(sizes)})")
    result = replace(result, hazards=tuple(hazards[:4]), covered=tuple(covered))
    equal = search.all_equal and (shapes.all_equal or effort.other_shapes == "hazard")
    return replace(result, notes=(*result.notes, *shapes.notes)), equal


def _with_shape_faults(
    found: Difference, faults: Sequence[ShapeFault], edge: Disagreement | None
) -> Difference:
    """A fault at another shape is met sooner than one at an unusual value, so it leads."""
    first, *others = faults
    if first.degenerate and edge:
        return replace(found, notes=tuple(f"Also, {fault}" for fault in faults))
    notes = [f"Also, {fault}" for fault in (*others, *([_at_edge(edge)] if edge else ()))]
    cause = f"They agree on the given inputs, but {first}"
    return Difference(Kind.EDGE, cause, trigger=first.trigger, notes=tuple(notes))


def _edge(search: EdgeSearch, found: Disagreement) -> Difference:
    usual = "nearby inputs" if found.probe is probes.GIVEN else "ordinary input"
    cause = f"They agree on {usual}, but {_at_edge(found)}"
    return Difference(Kind.EDGE, cause, trigger=search.trigger(found))


def _at_edge(found: Disagreement) -> str:
    dtype = "" if found.wrong is None else f" in {dtype_name(found.case.dtype)}"
    return f"at {found.place}{dtype}, {found.sentence()}"


def _in_lower_precision(search: EdgeSearch, case: Case) -> Iterator[str]:
    for dtype in (torch.float16, torch.bfloat16):
        if case.eps < 1e-4 and case.has_exact and (found := search.hazard(dtype)):
            yield hazard_sentence(found)

"""Classing a candidate computation against a reference."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch

from ..coverage import Coverage
from ..errors import InputError
from ..tensors.values import same_values
from . import layers, outside_torch
from .call import Call
from .classification import (
    Effort,
    NothingComparedError,
    across_modes,
    classify,
    leaving_no_trace,
    with_training_aside,
)
from .cpu_checks import with_cpu_checks
from .difference import MODES, Difference, Kind
from .observe import Side, as_called, module_of, observe
from .pair import Pair
from .shrinking import cut_down
from .state import buffers_kept, random_state_kept, seed_everything
from .timing import timed
from .trace import Trace

_GLANCE = 1 << 14  # values


def diff(
    reference: Side,
    candidate: Any,
    inputs: Any,
    *,
    modes: Sequence[str] | None = None,
    fixed_shapes: bool = False,
) -> Difference:
    """Say how `candidate` differs from `reference`, forward and backward.

    Each is a function or a module; the candidate may also be a NumPy function or an ONNX Runtime
    session. `inputs` is a tuple of arguments for both, or a function that returns one. Modules are
    classed by each of `modes`: by default both, or eval alone if they are given in eval mode. With
    `fixed_shapes`, no other shape or layout is tried. The modules, the inputs and the random state
    are left as they were. Raises `ValueError` if nothing could be compared.
    """
    return _diff(reference, candidate, inputs, modes, fixed_shapes, with_times=True)


def assert_same(
    reference: Side,
    candidate: Any,
    inputs: Any,
    *,
    require: str = "rounding",
    modes: Sequence[str] = MODES,
    fixed_shapes: bool = False,
) -> Difference:
    """`diff` for a test: raises `AssertionError` if the class is beyond `require`."""
    __tracebackhide__ = True
    if require not in ("identical", "rounding", "edge"):
        raise InputError(f"require={require!r} must be identical, rounding or edge.")
    found = _diff(reference, candidate, inputs, modes, fixed_shapes, with_times=False)
    if not found.meets(require):
        raise AssertionError(f"The candidate is not within {require} of the reference.\n{found}")
    return found


def _diff(
    reference: Side,
    candidate: Any,
    inputs: Any,
    modes: Sequence[str] | None,
    fixed_shapes: bool,
    *,
    with_times: bool,
) -> Difference:
    pair = Pair(reference, outside_torch.as_function(candidate))
    if not all(map(callable, pair.sides)):
        raise InputError("reference and candidate must each be a function or a module.")
    if modes is not None and (not modes or not set(modes) <= set(MODES)):
        raise InputError(f"modes={modes!r} must list one or both of {MODES}.")
    with random_state_kept():
        arguments = inputs() if callable(inputs) else inputs
    arguments = tuple(arguments) if isinstance(arguments, tuple | list) else (arguments,)
    with leaving_no_trace():
        call = Call.of(arguments, {})
        modules = [module for module in map(module_of, pair.sides) if module is not None]
        if adapted := _opaque(pair, replace(call, mode="eval" if modules else None)):
            pair, call, modes = adapted, replace(call, gradients="none"), ["eval"]
        aside = modes is None and bool(modules) and not any(m.training for m in modules)
        wanted = [*(["eval"] if aside else modes or MODES)] if modules else [None]
        shapes: Any = None if fixed_shapes else "edge"
        effort = Effort(other_shapes=shapes, warm="train" in wanted, trains=wanted != ["eval"])
        pair = with_cpu_checks(pair, replace(call, mode=wanted[0])) or pair
        found = _in_modes(pair, call, wanted, effort)
        if aside:
            with suppress(NothingComparedError):
                training = classify(pair, replace(call, mode="train"), Effort(probes=False))
                found = with_training_aside(found, training, "the modules were given in it")
        call = replace(call, mode=wanted[0])
        if len(modules) == 2 and found.kind is not Kind.IDENTICAL:
            found = _with_growth(found, pair, cut_down(pair, call, 64 * _GLANCE), wanted)
        timing = timed(pair, call) if with_times else None
    left_out = ["other shapes and layouts"] if fixed_shapes else []
    left_out += [f"{m} mode" for m in MODES if modules and m not in wanted]
    if adapted:
        left_out += ["gradients, buffers and the ops inside (the candidate is outside torch)"]
        found = replace(found, provisos=(*found.provisos, "That is for inference alone."))
    found = found.covering(Coverage(left_out=tuple(left_out)))
    return replace(found, timings=(timing,) if timing else ())


def _opaque(pair: Pair, call: Call) -> Pair | None:
    if pair.weights[1]:
        return None
    alone = Pair(pair.reference, pair.reference)
    small = cut_down(with_cpu_checks(alone, call) or alone, call, _GLANCE)
    if small is call or not observe(pair.copies[1], replace(small, gradients="none")).error:
        call = small  # an exported file may take only the given shapes
    with (
        pair.copies[0].borrowed(call.mode, None) as (reference, _),
        buffers_kept(),
        torch.no_grad(),
    ):
        args, kwargs = call.filled(call.laid_out(call.inputs))
        try:
            output = reference(*args, **kwargs)
        except Exception:
            return None
    return outside_torch.adapted(pair, call, output)


def _in_modes(pair: Pair, call: Call, modes: Sequence[str | None], effort: Effort) -> Difference:
    if len(modes) > 1 and not _depends_on_the_mode(pair, call):
        one = classify(pair, replace(call, mode="eval"), replace(effort, warm=False))
        return across_modes(dict.fromkeys(modes, one))
    found, failures = {}, {}
    for mode in modes:
        try:
            found[mode] = classify(pair, replace(call, mode=mode), effort)
        except NothingComparedError as error:
            failures[mode] = error
    if not found:
        raise failures[modes[0]]
    worst = across_modes(found)
    notes = (f"In {mode} mode: {error}" for mode, error in failures.items())
    worst = worst.covering(Coverage(left_out=tuple(f"{mode} mode" for mode in failures)))
    return replace(worst, notes=(*notes, *worst.notes))


def _depends_on_the_mode(pair: Pair, call: Call) -> bool:
    """If the sides run the same ops to the same effect in both modes, one is probed."""
    call = cut_down(pair, call, _GLANCE)
    for copies in pair.copies:
        one, other = (observe(copies, replace(call, mode=mode), trace=Trace()) for mode in MODES)
        assert one.trace and other.trace
        if one.error or other.error or one.trace.calls != other.trace.calls:
            return True
        if one.values.keys() != other.values.keys() or one.changed != other.changed:
            return True
        if not all(same_values(value, other.values[name]) for name, value in one.values.items()):
            return True
    return False


def _with_growth(found: Difference, pair: Pair, call: Call, modes: Sequence[Any]) -> Difference:
    """For two modules, by the names that their layers share."""
    each_mode, call = [], replace(call, gradients="none")
    for mode in modes:
        with suppress(Exception):  # the class has said that a side raises
            seen = []
            for copies in pair.copies:
                with copies.borrowed(mode, None) as (side, module), as_called(call):
                    args, kwargs = call.filled(call.laid_out(call.inputs))
                    seed_everything(0)
                    with layers.watching(module) as activations:
                        side(*args, **kwargs)
                    seen.append(activations)
            each_mode.append(layers.errors(*seen))
    return layers.with_layers(found, [own for own in each_mode if len(own) > 1])

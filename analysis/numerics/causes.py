"""Why two sides are different functions, where the evidence shows it."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from . import patterns, probes
from .observe import BUFFER, GRADIENT, OUTPUT, Observation, cotangent_for, equal, observe
from .pair import SAME_FUNCTION, SIDES, Case, distance, relative_error

_DRAWS = 40


def explain(apart: Sequence[Case], modes: Sequence[str | None]) -> str:
    """`apart` holds the ordinary calls on which they differ, and `modes` all that were tried."""
    failing = {case.call.mode for case in apart}
    only = f"In {next(iter(failing))} mode only, " if len(failing) < len(set(modes)) else ""
    # Evaluation has no batch statistics and no dropout to cloud a pattern.
    ordered = sorted(apart, key=lambda case: case.call.mode != "eval")
    sentence = next(filter(None, map(_specific, ordered)), None) or _plain(ordered[0])
    return only + sentence[0].lower() + sentence[1:] if only else sentence


def exact_replacement(case: Case) -> str | None:
    resizes = [side.trace.calls["interpolate"] if side.trace else 0 for side in case.exact.sides]
    return "matmul_interp" if resizes[1] > resizes[0] == 1 else None


def _specific(case: Case) -> str | None:
    if case.native.mismatch:
        return case.native.mismatch
    own, others = case.pair.state
    unequal = [
        n
        for n in own
        if n in others and own[n].shape == others[n].shape and not equal(own[n], others[n])
    ]
    outputs = [name for name in case.apart if name.startswith(OUTPUT)]
    if not outputs:
        return _beyond_the_output(case)
    name = outputs[0]
    if found := _relation(case, name):
        return f"The candidate's {name} is {found}."
    if unequal and own.keys() == others.keys():
        first = unequal[0].removeprefix(GRADIENT)
        return (
            f"The two sides hold different weights ({first}), so their outputs differ "
            f"{_size(case, name)}."
        )
    return _randomness(case, name) or _batch_statistics(case, name)


def _plain(case: Case) -> str:
    name = case.apart[0]
    return f"The {name} differs {_size(case, name)}, with no pattern found in it."


def _size(case: Case, name: str) -> str:
    old, new = case.best.values[name]
    if distance(old, new).isinf().any():
        return f"in that the {SIDES[int(old.isfinite().all())]}'s is not finite"
    if not old.is_floating_point():
        return f"in {int((old != new).sum())} of {old.numel()} values"
    error = relative_error(old, new)
    return (
        f"by {100 * error:.{int(error < 0.1)}f}%"
        if error >= 0.001
        else f"by {error:.2g} of its size"
    )


def _relation(case: Case, name: str) -> str | None:
    old, new = case.best.values[name]
    level = SAME_FUNCTION if case.has_exact else 16 * case.eps
    # A fit must leave far less than the difference that it claims to explain.
    tolerance = min(level * float(old.double().abs().max()), 0.01 * float(distance(old, new).max()))
    return patterns.relation(old, new, tolerance)


def _beyond_the_output(case: Case) -> str:
    best, agree = case.best, "The outputs agree, but"
    for name in case.apart:
        if not name.startswith(GRADIENT):
            wrote = [
                name in best.reference.changed,
                case.pair.matching_names.get(name, name) in best.candidate.changed,
            ]
            if not all(wrote):
                what = name.removesuffix(" after the call")
                return (
                    f"{agree} only the {SIDES[wrote.index(True)]} writes to "
                    f"{'the ' if what.startswith(BUFFER) else ''}{what}."
                )
            return f"{agree} the {name} differs {_size(case, name)}."
    name = case.apart[0]
    for side, value in zip(SIDES, best.values[name], strict=True):
        if not value.any():
            return f"{agree} the {side} has no {name}: a cut gradient."
    wrong = _wrong_backward(case)
    traces = [side.trace.cuts if side.trace else 0 for side in case.exact.sides]
    if wrong is not None and traces[wrong] > traces[1 - wrong]:
        return (
            f"{agree} the {name} differs {_size(case, name)}: the {SIDES[wrong]} detaches a value, "
            "a cut gradient."
        )
    if found := _relation(case, name):
        return f"{agree} the candidate's {name} is {found}."
    blame = (
        "" if wrong is None else f": the {SIDES[wrong]}'s backward pass does not match its forward"
    )
    return f"{agree} the {name} differs {_size(case, name)}{blame}."


def _wrong_backward(case: Case) -> int | None:
    """The one side, if any, whose gradient contradicts a finite difference of the forward."""
    call, name = case.call, case.apart[0]
    if not case.has_exact or name.removeprefix(GRADIENT) not in call.names:
        return None
    number = call.names.index(name.removeprefix(GRADIENT))
    old, new = case.exact.values[name]
    start = call.inputs[number].double()
    if start.shape != old.shape or not distance(old, new).isfinite().all():
        return None
    step = (old - new) * (1e-6 * float(start.abs().max()) / float((old - new).abs().max()))

    def loss(sign: int) -> float:
        moved = call.with_inputs({number: start + sign * step.to(start.device)})
        values = observe(case.pair.reference, moved, torch.float64).values
        outputs = {
            n: v for n, v in values.items() if n.startswith(OUTPUT) and v.is_floating_point()
        }
        return sum(float((v * cotangent_for(n, v, case.dtype)).sum()) for n, v in outputs.items())

    slope = (loss(1) - loss(-1)) / 2
    errors = [abs(float((gradient * step).sum()) - slope) for gradient in (old, new)]
    return errors.index(max(errors)) if min(errors) < 0.01 * max(errors) else None


def _randomness(case: Case, name: str) -> str | None:
    random = [side.random for side in case.native.sides]
    if not any(random):
        return None
    if not all(random):
        return (
            f"The {name} differs {_size(case, name)}, and only the {SIDES[random.index(True)]} "
            "draws random numbers."
        )
    still = replace(case.call, differentiable=(False,) * len(case.call.inputs))
    with torch.no_grad():
        old, new = (
            torch.stack(
                [observe(side, replace(still, seed=seed)).values[name].double() for seed in seeds]
            )
            for side, seeds in zip(
                case.pair.sides, (range(_DRAWS), range(_DRAWS, 2 * _DRAWS)), strict=True
            )
        )
    variances = old.var(0), new.var(0)
    if not variances[0].any():
        return None
    shift = (
        (old.mean(0) - new.mean(0)).square().sum() * _DRAWS / (variances[0] + variances[1]).sum()
    )
    slack = 4 * (2 / old[0].numel()) ** 0.5
    ratio = float(variances[1].sum() / variances[0].sum())
    if shift < 1.2 + slack and abs(ratio - 1) < 0.05 + 2 * slack / _DRAWS**0.5:
        return (
            f"Random numbers are drawn in another order: under one seed the {name} differs "
            f"{_size(case, name)}, but over {_DRAWS} seeds its mean and spread agree."
        )
    return (
        f"Both sides draw random numbers, and over {_DRAWS} seeds the {name} differs in mean or "
        "spread."
    )


def _batch_statistics(case: Case, name: str) -> str | None:
    rows = [side.trace.normalised_rows if side.trace else [] for side in case.exact.sides]
    size = _size(case, name)
    if rows[0] and rows[1] and set(rows[0]) != set(rows[1]):
        return (
            f"Batch statistics are shared across other samples: BatchNorm sees {rows[1][0]} at "
            f"once in the candidate and {rows[0][0]} in the reference, so the {name} differs "
            f"{size}."
        )
    numbers = probes.floats(case.call)
    first, output = case.call.inputs[numbers[0]] if numbers else None, case.native.values[name][0]
    if first is None or min(first.ndim, output.ndim) < 2 or not 1 < len(first) == len(output):
        return None
    moved = first.clone()
    moved[0] = 2 * moved[0] + 1
    other = Case(case.pair, case.call.with_inputs({numbers[0]: moved})).native
    coupled = [
        _others_moved(name, *both) for both in zip(case.native.sides, other.sides, strict=True)
    ]
    if coupled[0] == coupled[1]:
        return None
    return (
        f"In the {SIDES[coupled.index(True)]} alone, each sample's {name} depends on the other "
        f"samples, as when batch statistics are shared across them. It differs {size}."
    )


def _others_moved(name: str, before: Observation, after: Observation) -> bool:
    old, new = before.values[name], after.values.get(name)
    return new is not None and new.shape == old.shape and relative_error(old[1:], new[1:]) > 1e-3

"""Explaining why the reference and the candidate are different functions."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from ..tensors.distances import distance, relative_error, scale_of
from ..tensors.values import dtype_name, same_values
from . import known_mistakes, patterns, probes
from .observe import BUFFER, CHANGED, GRADIENT, OUTPUT, Observation, cotangent_for, observe
from .pair import SAME_FUNCTION, SIDES, Case

_DRAWS = 40


def explain(case: Case) -> str:
    """The cause of a difference on an ordinary call. It may run both sides again."""
    if case.native.mismatch:
        return case.native.mismatch
    outputs = [name for name in case.apart if name.startswith(OUTPUT)]
    if not outputs:
        return _beyond_the_output(case)
    name = outputs[0]
    if found := _relation(case, name):
        return f"The candidate's {name} is {found}."
    return (
        _randomness(case, name)
        or known_mistakes.in_the_weights(case, name)
        or _other_weights(case, name)
        or _batch_statistics(case, name)
        or _known_mistake(case, name)
        or _mixed_samples(case, name)
        or _plain(case, name)
    )


def describe(case: Case) -> str:
    """The difference, from its values alone: for sides that cannot be run again."""
    if case.native.mismatch:
        return case.native.mismatch
    name = case.apart[0]
    if found := _relation(case, name):
        return f"The candidate's {name} is {found}."
    return f"The {name} differs {_size_and_place(case, name)}."


def exact_replacement(case: Case) -> str | None:
    """The built-in variant to use instead, where one bilinear resize was made into several."""
    old, new = (options.get("interpolate", []) for options in _options(case))
    bilinear = all(one.get("mode") == "bilinear" and not one.get("antialias") for one in old + new)
    return "matmul_interp" if len(new) > len(old) == 1 and bilinear else None


def _options(case: Case) -> list[dict[str, list[dict[str, Any]]]]:
    return [side.trace.options if side.trace else {} for side in case.exact.sides]


def _other_options(case: Case) -> str | None:
    """A keyword argument that differs between the sides. It is a hint, and no proof."""
    old, new = _options(case)
    for op in old:
        if len(old[op]) == len(new.get(op, ())) == 1 and op not in ("to", "softmax", "sum", "mean"):
            [one], [other] = old[op], new[op]
            for key in (k for k in one | other if k not in ("inplace", "keepdim", "dim")):
                if one.get(key) != other.get(key) and (one.get(key) or other.get(key)):
                    was, now = (repr(o[key]) if key in o else "left out" for o in (one, other))
                    return (
                        f"Both call {op}, but the argument {key} is {was} in the reference and "
                        f"{now} in the candidate."
                    )
    return None


def _other_weights(case: Case, name: str) -> str | None:
    own, others = case.pair.state
    for n in own if own.keys() == others.keys() else ():
        if own[n].shape == others[n].shape and not same_values(own[n], others[n]):
            return (
                f"The two sides hold different weights ({n.removeprefix(GRADIENT)}), so their "
                f"outputs differ {_size(case, name)}."
            )
    return None


def _known_mistake(case: Case, name: str) -> str | None:
    found = known_mistakes.in_the_call(case, name, lambda ndim: _axes(case, ndim))
    return found and f"{found} The {name} differs {_size_and_place(case, name)}."


def _plain(case: Case, name: str) -> str:
    text = f"The {name} differs {_size_and_place(case, name)}"
    if found := _precision(case, name) or _other_options(case):
        return f"{text}. {found}"
    if _place(case, name):
        return f"{text}."
    most = patterns.peak(distance(*case.best.values[name]), _given(case))
    if most:
        return f"{text}, {most}."
    evenly = ", all over it" if case.best.values[name][0].numel() > 1 else ""
    return f"{text}{evenly}, with no pattern found in it."


def _precision(case: Case, name: str) -> str | None:
    """The cause, if only one side rounds a value to a lower precision."""
    if case.eps > 1e-4:
        wider = Case(case.pair, case.call, torch.float32)
        if wider.native.ran and not wider.native.mismatch and name not in wider.apart:
            low = dtype_name(case.dtype)
            return (
                f"That is in {low} only, and in float32 they agree: one side rounds to {low} a "
                "value that the other keeps wide."
            )
    used = [side.trace.dtypes if side.trace else set() for side in case.exact.sides]
    for side, own, others in zip(SIDES, used, reversed(used), strict=True):
        if low_types := (own - others) & {torch.float16, torch.bfloat16}:
            return f"Only the {side} computes in {dtype_name(min(low_types, key=str))}."
    return None


def _axes(case: Case, ndim: int, *, weight: bool = False) -> Sequence[str]:
    calls = {op: 1 for side in case.exact.sides if side.trace for op in side.trace.calls}
    return patterns.axis_names(ndim, calls, weight=weight)


def _given(case: Case) -> dict[str, torch.Tensor]:
    return {case.call.names[n]: x.cpu() for n, x in case.call.varied.items()}


def _place(case: Case, name: str) -> str | None:
    old, new = case.best.values[name]
    level = 1e-9 if case.has_exact else 4 * case.eps
    gap = distance(old, new)
    # What is far below the largest gap is rounding, such as that of a float32 constant.
    floor = min(1e-5 * float(gap.nan_to_num(0, 0).max()), 1e-6 * float(scale_of(old).max()))
    apart = gap > (level * scale_of(old) + floor) * old.is_floating_point()
    weight = name.startswith(GRADIENT) and name.removeprefix(GRADIENT) not in _given(case)
    # A gap that only fades away, as an approximation's does, has no threshold in the input.
    sharp = not case.has_exact or (gap <= 1e-13 * scale_of(old))[~apart].all()
    given = _given(case) if sharp and not weight else {}
    return patterns.locate(old, new, apart, _axes(case, old.ndim, weight=weight), given)


def _size_and_place(case: Case, name: str) -> str:
    return ", ".join(filter(None, [_size(case, name), _place(case, name)]))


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
        else f"by a relative error of {error:.2g}"
    )


def _relation(case: Case, name: str) -> str | None:
    old, new = case.best.values[name]
    level = SAME_FUNCTION if case.has_exact else 16 * case.eps
    # A fit must leave far less than the difference that it claims to explain.
    tolerance = min(level * float(old.double().abs().max()), 0.01 * float(distance(old, new).max()))
    return patterns.relation(old, new, tolerance, _axes(case, old.ndim))


def _beyond_the_output(case: Case) -> str:
    best, agree = case.best, "The outputs agree, but"
    for name in case.apart:
        if not name.startswith(GRADIENT):
            wrote = [
                name in best.reference.changed,
                case.pair.matching_names.get(name, name) in best.candidate.changed,
            ]
            if not all(wrote):
                what = name.removesuffix(CHANGED)
                return (
                    f"{agree} only the {SIDES[wrote.index(True)]} writes to "
                    f"{'the ' if what.startswith(BUFFER) else ''}{what}."
                )
            return f"{agree} the {name} differs {_size_and_place(case, name)}."
    name = case.apart[0]
    for side, value in zip(SIDES, best.values[name], strict=True):
        if not value.any():
            return f"{agree} the {side} has no {name}: the gradient is cut off there."
    wrong = _wrong_backward(case)
    traces = [side.trace.cuts if side.trace else 0 for side in case.exact.sides]
    if wrong is not None and traces[wrong] > traces[1 - wrong]:
        return (
            f"{agree} the {name} differs {_size(case, name)}: the {SIDES[wrong]} detaches a value, "
            "so the gradient is cut off."
        )
    if found := _relation(case, name):
        return f"{agree} the candidate's {name} is {found}."
    blame = (
        "" if wrong is None else f": the {SIDES[wrong]}'s backward pass does not match its forward"
    )
    return f"{agree} the {name} differs {_size_and_place(case, name)}{blame}{_padding(case, name)}."


def _padding(case: Case, name: str) -> str:
    for side, seen, gradient in zip(SIDES, case.exact.sides, case.best.values[name], strict=True):
        if seen.trace and seen.trace.calls["embedding"] and gradient.ndim == 2:
            rows = distance(*case.best.values[name]).sum(1) > 1e-6
            if rows.sum() == 1 and not gradient[rows].any():
                return f": only the {side} has that row as its padding_idx"
    return ""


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
        values = observe(case.pair.copies[0], moved, torch.float64).values
        outputs = {
            n: v for n, v in values.items() if n.startswith(OUTPUT) and v.is_floating_point()
        }
        return sum(
            float((v * cotangent_for(n, v, call, case.dtype)).sum()) for n, v in outputs.items()
        )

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
    still = replace(case.call, gradients="none")
    with torch.no_grad():
        old, new = (
            torch.stack(
                [observe(side, replace(still, seed=seed)).values[name].double() for seed in seeds]
            )
            for side, seeds in zip(
                case.pair.copies, (range(_DRAWS), range(_DRAWS, 2 * _DRAWS)), strict=True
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
            f"{_size(case, name)}, but over {_DRAWS} seeds its mean and spread agree. "
            "The shape of the distribution, and which values share a draw, may still differ."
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
    return None


def _mixed_samples(case: Case, name: str) -> str | None:
    numbers, size = probes.floats(case.call), _size(case, name)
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

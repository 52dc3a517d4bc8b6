"""Common mistakes in a rewrite, such as a wrong axis or an inverted mask.

Each is made in the reference, to see whether that then computes what the candidate does. A mistake
is named only if it accounts for the whole difference.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import combinations, islice
from typing import Any

import torch
from torch import Tensor, nn

from ..tensors.distances import distance
from .call import Call, InputSlot, is_mask, is_packed
from .observe import Copies, module_of, observe
from .pair import Case
from .state import copy_module

_MOST_TRIED, _MOST_VALUES = 400, 1 << 19
_OTHER_WORDS = {
    "none": ("tanh", "mean", "sum"), "tanh": ("none",), "mean": ("sum",), "sum": ("mean",),
    "constant": ("reflect", "replicate"), "reflect": ("constant", "replicate"),
    "zeros": ("border",), "border": ("zeros",), "nearest": ("nearest-exact",),
    "bilinear": ("nearest",), "bicubic": ("bilinear",),
}  # fmt: skip


@dataclass(frozen=True)
class _Mistake:
    words: str
    """Completes "The candidate computes what the reference does ..."."""
    call: Call
    undo: Callable[[Tensor], Tensor] = lambda output: output


def in_the_call(case: Case, name: str, axes: Callable[[int], Sequence[str]]) -> str | None:
    """A mistake in the arguments. `axes` names the axes of a tensor, given their number."""
    if case.call.size > _MOST_VALUES:
        return None
    call = replace(case.call, gradients="none")
    found = (*_arguments(call), *_values(call), *_orders(call, case.best.values[name][0], axes))
    for mistake in islice(found, _MOST_TRIED):
        if _fits(case, name, case.pair.copies[0], mistake, 1):
            return f"The candidate computes what the reference does {mistake.words}."
    return None


def in_the_weights(case: Case, name: str) -> str | None:
    """A weight of the candidate that is transposed, mirrored or scaled along the wrong axis."""
    module = module_of(case.pair.candidate)
    if module is None or module is not case.pair.candidate:
        return None
    own, others = case.pair.weights
    alike = (
        (old, new)
        for new, weight in others.items()
        if weight.ndim > 1 and type(weight) is nn.Parameter
        for old in own
        if own[old].shape == weight.shape and type(own[old]) is nn.Parameter
    )
    mistake = _Mistake("", replace(case.call, gradients="none"))
    for old, new in islice(alike, 6):
        for words, weight in _mended(own[old].detach(), others[new].detach(), old):
            mended = copy_module(module)
            mended.get_parameter(new).data = weight.contiguous()
            if _fits(case, name, Copies(mended), mistake, 0):
                return f"The candidate's {new} {words}, and the two agree."
    return None


def _mended(old: Tensor, new: Tensor, name: str) -> Iterator[tuple[str, Tensor]]:
    for one, other in combinations(range(new.ndim), 2):
        if new.shape[one] != new.shape[other] or new.shape[one] == 1:
            continue
        yield f"is transposed. Swap its axes {one} and {other}", new.transpose(one, other)
        for wrong, right in (one, other), (other, one):
            rest = [axis for axis in range(new.ndim) if axis != wrong]
            factors = (new * old).sum(rest, keepdim=True) / old.square().sum(rest, keepdim=True)
            words = (
                f"is the reference's {name} times a factor for each index of axis {wrong}, which "
                f"is the wrong axis. Scale along axis {right} instead"
            )
            yield words, old * factors.transpose(wrong, right)
    if new.ndim > 2:
        yield "is mirrored. Flip the kernel", new.flip(list(range(2, new.ndim)))


def _fits(case: Case, name: str, copies: Copies, mistake: _Mistake, side: int) -> bool:
    values = case.best.values[name]
    output = observe(copies, mistake.call, torch.float64 if case.has_exact else case.cast).values
    if name not in output or output[name].shape != values[side].shape:
        return False
    allowed = float(distance(*values).nan_to_num(0, 0).max())
    allowed *= 1e-3 if case.has_exact or case.eps < 1e-4 else 0.05
    return float(distance(mistake.undo(output[name]), values[side]).max()) <= allowed


def _arguments(call: Call) -> Iterator[_Mistake]:
    args, kwargs = call.arguments
    ndim = max((x.ndim for x in call.inputs), default=0)
    for key, value in [*enumerate(args), *kwargs.items()]:
        others: Sequence[Any] = ()
        if isinstance(value, bool) or (value is None and key == "align_corners"):
            others = [not value]
        elif isinstance(value, int) and -ndim <= value < ndim:
            others = [axis for axis in range(-1, ndim - 1) if (axis - value) % ndim]
        elif isinstance(value, float):
            others = [0.0, 1.0, *((1e-5, 1e-6, 1e-8, 1e-12) if value < 1e-2 else ())]
        elif isinstance(value, str):
            others = _OTHER_WORDS.get(value, ())
        elif isinstance(value, InputSlot) and value.number:
            others = [None]
        for other in others:
            name = key if isinstance(key, str) else f"argument {key}"
            words = f"with {name}={other!r}, where it was given {value!r}"
            if isinstance(value, InputSlot):
                words = f"without {key if isinstance(key, str) else call.names[value.number]}"
            changed = tuple(other if n == key else arg for n, arg in enumerate(args))
            keywords = {n: other if n == key else arg for n, arg in kwargs.items()}
            yield _Mistake(words, replace(call, arguments=(changed, keywords)))


def _values(call: Call) -> Iterator[_Mistake]:
    def having(words: str, number: int, changed: Tensor) -> _Mistake:
        return _Mistake(f"with {call.names[number]}{words}", call.with_inputs({number: changed}))

    for n, x in enumerate(call.inputs):
        if not x.numel() or not x.ndim or x.is_complex() or is_packed(x):
            continue
        if is_mask(x) or (not x.is_floating_point() and x.min() == 0 and x.max() == 1):
            low, high = x.min(), x.max()
            yield having(", a mask, inverted", n, torch.where(x == low, high, low))
            yield having(", a mask, ignored", n, high.expand_as(x).clone())
            yield having(", a mask, ignored", n, low.expand_as(x).clone())
        elif x.is_floating_point():
            size = x.shape[-1]
            factors = {f"sqrt({size})": size**0.5, f"1/sqrt({size})": size**-0.5}
            for words, factor in (factors | {"2": 2, "1/2": 0.5, "-1": -1}).items():
                yield having(f" times {words}", n, x.double().mul(factor).to(x.dtype))
        else:
            yield from (having(f" off by {step:+}", n, x + step) for step in (1, -1))
        if x.ndim > 1 and x.shape[-1] == x.shape[-2]:
            yield having(" transposed", n, x.mT)
        planes: list[tuple[int, ...]] = [(axis,) for axis in range(x.ndim)]
        planes += [(x.ndim - 2, x.ndim - 1)] if x.ndim > 1 else []
        for along in (plane for plane in planes if min(x.shape[a] for a in plane) > 1):
            words = f"along ax{'e' if len(along) > 1 else 'i'}s {' and '.join(map(str, along))}"
            yield having(f" reversed {words}", n, x.flip(along))
            for step in (1, -1):
                yield having(f" shifted by {step} {words}", n, x.roll([step] * len(along), along))
    for (n, x), (m, y) in combinations(call.varied.items(), 2):
        if (x.shape, x.dtype) == (y.shape, y.dtype):
            words = f"with {call.names[n]} and {call.names[m]} swapped"
            yield _Mistake(words, call.with_inputs({n: y, m: x}))


def _orders(
    call: Call, output: Tensor, names: Callable[[int], Sequence[str]]
) -> Iterator[_Mistake]:
    """An axis that is split into groups one way, where it should be the other."""
    places = dict.fromkeys(
        (a - x.ndim, size) for x in call.varied.values() for a, size in enumerate(x.shape)
    )
    for axis, size in places:
        inputs = {n: x for n, x in call.varied.items() if x.ndim >= -axis and x.shape[axis] == size}
        where = names(max(x.ndim for x in inputs.values()))[axis]
        divisors = [d for d in range(2, size // 2 + 1) if size % d == 0]
        for groups in sorted(divisors, key=lambda d: min(d, size // d))[:8]:
            order = torch.arange(size).view(groups, -1).T.flatten()
            moved = call.with_inputs({n: _taken(x, axis, order) for n, x in inputs.items()})
            shown = f"[{', '.join(map(str, order[:6].tolist()))}{', ...' if size > 6 else ''}]"
            words = f"with {where} in the order {shown}: {_grouping(call, axis, size, groups)}"
            yield _Mistake(words, moved)
            if output.ndim >= -axis and output.shape[axis] == size:
                yield _Mistake(words, moved, _putting_back(axis, order))


def _grouping(call: Call, axis: int, size: int, groups: int) -> str:
    """The reference is given the entries 0, size / groups, ... as neighbours."""
    step = size // groups
    fewer = {x.shape[axis] for x in call.varied.values() if x.ndim >= -axis} - {size, 1}
    if step in fewer:
        return (
            f"it tiles the {step} shared ones, as repeat does, where the reference repeats each in "
            "turn, as repeat_interleave does"
        )
    if groups in fewer:
        return (
            f"it repeats each of the {groups} shared ones in turn, as repeat_interleave does, "
            "where the reference tiles them, as repeat does"
        )
    if groups == 2:
        return f"it pairs the two halves (i with i + {step}) where the reference pairs neighbours"
    if step == 2:
        return f"it pairs neighbours where the reference pairs the two halves (i with i + {groups})"
    return f"one splits it as ({groups}, {step}) and the other as ({step}, {groups})"


def _taken(x: Tensor, axis: int, order: Tensor) -> Tensor:
    return x.index_select(axis, order.to(x.device))


def _putting_back(axis: int, order: Tensor) -> Callable[[Tensor], Tensor]:
    return lambda output: _taken(output, axis, order.argsort())

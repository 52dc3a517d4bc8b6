"""Measuring what rounding does to the step at hand, by repeating it with its values moved a little.

Each weight, layer output and gradient is moved by up to one unit in its last place. Before a
difference is called real, the step is also tried with larger moves, which flip a ReLU at its kink.
Such moves average out in a long sum, whose rounding does not. So if the arms have other layouts in
memory, and thus other orders of summing, the step is repeated in the baseline's layout too.
"""

import functools
import itertools
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

import torch
from torch import Tensor

from runner.analysis.tensors.torch_internals import is_plain
from runner.analysis.tensors.walking import map_tensors, tensors_in
from runner.instrument.lockstep import calls
from runner.instrument.lockstep.measures import EPSILONS, FINE, distance, precision_of, total
from runner.instrument.lockstep.records import RandomState
from runner.instrument.lockstep.repeating import (
    as_at_the_call,
    forward,
    in_modes,
    leaving_no_trace,
)
from runner.instrument.lockstep.step_watcher import LiveCall, StepWatcher

Quantity = tuple[str, object]
"""A kind, and which one of it. With None, all of that kind together."""
Move = Callable[[Tensor], Tensor]
Errors = dict[Quantity, float]
"""Relative."""
OUTPUTS, GRADIENTS = ("output", None), ("gradient", None)
TIMES_THE_FLOOR = 5
_TRIES = ((1, 1.0), (4, 0.3), (4, 0.3), (4, 0.3), (4, 0.3))
"""The units by which values are moved, and the share of the result that counts as the floor."""
_STEPS_A_FLOOR_HOLDS = 50
_NOISE_VALUES = 65_521


class Repeat(NamedTuple):
    """A call as it was made, and the gradients that came back to it."""

    live: LiveCall
    training: Mapping[str, bool]
    random_state: RandomState
    gradients: Mapping[str, Tensor]
    baseline_has_other_layout: bool


class Rounding:
    def __init__(self, watcher: StepWatcher) -> None:
        self._watcher = watcher
        self._kept: dict[object, tuple[int, Errors]] = {}
        self._key: object = None
        self._measured: list[Errors] = []
        self._unmoved: dict[Quantity, Tensor] | None = None
        self.failure: str | None = None

    def forget_the_step(self) -> None:
        self._key, self._measured, self._unmoved = None, [], None

    def floors(
        self,
        repeats: Sequence[Repeat],
        precision: str,
        is_enough: Callable[[Errors], bool],
        *,
        kind: str,
        may_measure: bool = True,
    ) -> Errors:
        """From an earlier step if those are enough, and else from this one.

        `kind` is "evaluation", "training", or "backward" where the forward passes were identical.
        For the last two, all ranks must ask together.
        """
        step, key = self._watcher.step, (kind, precision)
        since, floors = self._kept.get(key, (0, {}))
        may_measure = (
            may_measure if kind == "evaluation" else all(self._watcher.channel.gather(may_measure))
        )
        if not may_measure or (
            floors and step - since < _STEPS_A_FLOOR_HOLDS and is_enough(floors)
        ):
            return floors
        if self._key != key:
            self.forget_the_step()
            self._key = key
        floors = {}
        for number, (units, share) in enumerate(_TRIES):
            if number == len(self._measured):
                own = self._measure(repeats, units * _unit(precision), number, kind)
                everyone = [own] if kind == "evaluation" else self._watcher.channel.gather(own)
                self._measured.append(largest(*everyone))
            floors = largest(floors, {q: share * e for q, e in self._measured[number].items()})
            if is_enough(floors):
                break
        self._kept[key] = step, self._measured[0]
        return floors

    def measured_floor(self, kind: str, precision: str, quantity: Quantity) -> float | None:
        return self._kept.get((kind, precision), (0, {}))[1].get(quantity)

    def _measure(self, repeats: Sequence[Repeat], size: float, seed: int, kind: str) -> Errors:
        try:
            if self._unmoved is None:
                self._unmoved = self._repeat(repeats, _Mover(0, 0), kind)
            moved = self._repeat(repeats, _Mover(size, seed), kind)
        except Exception as error:  # such as a model that keeps a state, or no memory to spare
            self.failure = f"{type(error).__name__}: {error}".splitlines()[0]
            return dict.fromkeys((OUTPUTS, GRADIENTS), 8 * size)
        errors = _errors(self._unmoved, moved)
        odd = [one.live.record for one in repeats if one.baseline_has_other_layout]
        if odd and not seed and kind != "backward":
            lay_out = functools.partial(_laid_out, channels_last=not odd[0].is_channels_last)
            with suppress(RuntimeError):  # the code may take a view that needs its own layout
                other = _errors(self._unmoved, self._repeat(repeats, lay_out, kind))
                errors = largest(errors, {q: error / 2 for q, error in other.items()})
        return errors

    def _repeat(self, repeats: Sequence[Repeat], move: Move, kind: str) -> dict[Quantity, Tensor]:
        found: dict[Quantity, Tensor] = {}
        weights = self._watcher.weights
        with leaving_no_trace(self._watcher):
            for number, weight in weights if kind != "backward" else ():
                if number not in weights.buffers and not weight.is_inference():
                    weight.data = move(weight.data)
            torch.clear_autocast_cache()
            for index, repeat in enumerate(repeats):
                found |= dict(_call(index, repeat, move, only_backward=kind == "backward"))
            for number, weight in weights:
                if number in weights.buffers:
                    found["buffer", number] = weight.detach().clone()
                elif weight.grad is not None:
                    found["gradient", number] = weight.grad.to_dense()
        return found


def _errors(first: Mapping[Quantity, Tensor], second: Mapping[Quantity, Tensor]) -> Errors:
    alike = (q for q, x in first.items() if q in second and second[q].shape == x.shape)
    each = {quantity: distance(first[quantity], second[quantity]) for quantity in alike}
    for together in (OUTPUTS, GRADIENTS):
        each[together] = total(d for (name, _), d in list(each.items()) if name == together[0])
    return {quantity: min(one.relative, 2.0) for quantity, one in each.items()}


def _laid_out(tensor: Tensor, *, channels_last: bool) -> Tensor:
    if not (is_plain(tensor) and tensor.ndim > 3):
        return tensor
    return (
        tensor.movedim(1, -1).contiguous().movedim(-1, 1) if channels_last else tensor.contiguous()
    )


def _call(
    index: int, repeat: Repeat, move: Move, *, only_backward: bool
) -> Iterator[tuple[Quantity, Tensor]]:
    def move_gradient(output: Tensor) -> Tensor:
        if output.requires_grad:
            output.register_hook(lambda gradient: None if gradient is None else move(gradient))
        return output

    live, module = repeat.live, repeat.live.call.module
    watcher = calls.LayerWatcher(module, move_gradient if only_backward else move)
    with in_modes(module, repeat.training), watcher.watching(on=live.shows_layers):
        with as_at_the_call(live, repeat.random_state, gradients=bool(repeat.gradients)) as given:
            returned = forward(live, given if only_backward else map_tensors(move, given))
        layers, outputs = list(watcher.layers), calls.outputs_of(returned, watcher)
        scalars = [x for x in tensors_in(returned) if not x.ndim and x.requires_grad]
        ends = outputs | {f"scalar {n}": scalar for n, scalar in enumerate(scalars)}
        if reached := [name for name in repeat.gradients if name in ends and ends[name].grad_fn]:
            gradients = [move(repeat.gradients[name]) for name in reached]
            torch.autograd.backward([ends[name] for name in reached], gradients)
    yield from ((("output", (index, name)), x.detach()) for name, x in outputs.items())
    yield from ((("layer", (index, n)), layer.sample) for n, layer in enumerate(layers))


class _Mover:
    def __init__(self, size: float, seed: int) -> None:
        self._size, self._random = size, random.Random(seed)

    def __call__(self, tensor: Tensor) -> Tensor:
        if not (self._size and is_plain(tensor) and tensor.is_floating_point() and tensor.numel()):
            return tensor
        count, start = tensor.numel(), self._random.randrange(_NOISE_VALUES)
        noise = _noise(tensor.device).roll(start)[:count]
        noise = noise.repeat(-(-count // len(noise)))[:count].view(tensor.shape)
        size = max(self._size, 0.75 * EPSILONS[precision_of(tensor)])  # or it would round back
        wide = tensor.float() if tensor.element_size() < 4 else tensor
        return torch.addcmul(wide, wide.nan_to_num(0, 0, 0).detach(), noise, value=size).to(
            tensor.dtype
        )


@functools.cache
def _noise(device: torch.device) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    values = torch.rand(_NOISE_VALUES, generator=generator, device="cpu", dtype=torch.float32)
    return (2 * values - 1).to(device)


def _unit(precision: str) -> float:
    """Sums in float32 round at every term, and those of coarser values only once."""
    return max(EPSILONS[precision] / 2, 2 * FINE)


def largest(*errors: Errors) -> Errors:
    found: Errors = {}
    for quantity, error in itertools.chain.from_iterable(one.items() for one in errors):
        found[quantity] = max(error, found.get(quantity, 0.0))
    return found

"""One of the variant's calls, made with the baseline's items, modes and random state."""

import math
from collections import Counter
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from runner.analysis.report import step_wording as words
from runner.analysis.tensors.walking import map_tensors, tensors_in
from runner.instrument.lockstep import calls
from runner.instrument.lockstep.conversions import errors_when_converted
from runner.instrument.lockstep.items import Match, Names, pair_names
from runner.instrument.lockstep.measures import (
    EPSILONS,
    Distance,
    coarsest,
    distance,
    precision_of,
    widened,
)
from runner.instrument.lockstep.records import CallRecord, Layer, ModuleRecord
from runner.instrument.lockstep.repeating import call_again, in_modes
from runner.instrument.lockstep.rounding import Repeat
from runner.instrument.lockstep.step_watcher import LiveCall, StepWatcher

_PLAINLY_EQUAL = 1e-5


class PairedCall:
    def __init__(
        self, watcher: StepWatcher, live: LiveCall, match: Match | None, numbers: Mapping[int, int]
    ) -> None:
        """`numbers` has the baseline's number for each weight."""
        self.watcher, self.live, self.own, self.match = watcher, live, live.record, match
        self.numbers = numbers
        self.modules = pair_modules(self.own, match.first, numbers) if match else {}
        self.training = {path: module.training for path, module in self.own.modules.items()}
        self.precision = "float32"
        self.not_compared: str | None = None if match else "the variant has different items"
        """Why its outputs were not. It follows "since"."""
        self.is_split_otherwise = False
        """The baseline's call takes in other layers, so their outputs are not the same thing."""
        self.is_joined = False
        """It stands for the last of several calls, in this arm or the other."""
        self.prepares_inside = False
        """The inputs differ, and yet the first layer agrees."""
        self.other_modes: list[str] = []
        self.modes_matter = self.stream_is_shifted = self.draws_otherwise = False
        self.outputs: Names = {}
        self.errors: dict[str, Distance] = {}
        self.layers: list[tuple[int, str, float]] = []
        """The number, path and relative error of each that the baseline has too."""
        self.ends_otherwise = False
        """The last layer agrees, and the outputs are something else, as with a softmax moved."""
        self.converted: list[Distance] = []
        """If so, the outputs' error under each conversion."""
        self.left_over = 0.0
        """The outputs' largest relative error that the loss still saw, after they were reset."""
        self.residuals: dict[str, Tensor] = {}
        self.gradients: dict[str, Tensor] = {}
        """Those that went on into the model."""
        self.gradient_pairs: list[tuple[Tensor, Tensor]] = []
        self.all_reset, self.has_its_loss = True, False
        self._passes = Counter[str]()
        if match:
            mine = {numbers[n] for n in self.own.weights if n in numbers}
            theirs = match.first.weights & set(numbers.values())
            self.is_split_otherwise = bool(mine and theirs and mine != theirs)

    def run(self, modes: ExitStack, *, may_prepare_inside: bool) -> Any:
        """`modes` puts the modules back in their own. A block may be computed again till then."""
        live, match = self.live, self.match
        if not match:
            return self.watcher.compute(live)
        old = match.first
        if not match.is_same and match.is_whole and may_prepare_inside:
            self.prepares_inside = self._agrees_anyway()
        arguments = () if self.prepares_inside else self._with_baselines_inputs()
        self._find_other_modes()
        modes.enter_context(in_modes(live.call.module, self.training))
        can_replay = match.is_whole and all(
            device in self.own.random_before
            for device, state in old.random_before.items()
            if state != old.random_after.get(device)
        )
        if can_replay and (old.is_random or not match.is_same):
            used = [d for d, s in old.random_before.items() if s != old.random_after.get(d)] or [
                "cpu"
            ]
            self.stream_is_shifted = any(
                self.own.random_before[d] != old.random_before[d] for d in used
            )
            calls.set_random_state({device: old.random_before[device] for device in used})
            self.own.random_before = calls.random_state()
        returned = self.watcher.compute(live, *arguments)
        self.precision = coarsest(old.precision, self.own.precision)
        self.has_its_loss = any(not x.ndim and x.requires_grad for x in tensors_in(returned))
        if old.is_random and self.own.is_random:
            devices = old.random_after.keys() & self.own.random_after.keys()
            self.draws_otherwise = any(
                old.random_after[d] != self.own.random_after[d] for d in devices
            )
            if not can_replay:
                self.not_compared = DRAWS_OTHER_NUMBERS
        return (
            returned if self.not_compared or self.is_split_otherwise else self._compared(returned)
        )

    def compare_as_it_was(self) -> None:
        """For a call that has been made already, in eval mode."""
        assert self.match
        self.precision = coarsest(self.match.first.precision, self.own.precision)
        if self.own.is_random and self.is_joined:
            self.not_compared = DRAWS_OTHER_NUMBERS
        elif not (self.own.is_random or self.is_split_otherwise):
            self._compared(None)

    @property
    def error(self) -> float:
        return max((one.relative for one in self.errors.values()), default=0.0)

    @property
    def repeat(self) -> Repeat:
        by_item = {n: g for n, g in self.gradients.items() if n in self.own.outputs}
        ends = {n: g for n, g in by_item.items() if n not in self.live.inner_outputs}
        gradients, old = ends or by_item or self.gradients, self.match and self.match.first
        other_layout = bool(old and old.is_channels_last != self.own.is_channels_last)
        return Repeat(self.live, self.training, self.own.random_before, gradients, other_layout)

    def exchange_gradient(self, name: str, gradient: Tensor, *, resets: bool) -> Tensor | None:
        """Compares the gradient at an output with the baseline's, and gives that one."""
        index, factor, theirs = self._passes[name], self.watcher.factor, None
        self._passes[name] += 1
        if name in self.own.outputs and name not in self.live.inner_outputs:
            if self.match and name in self.outputs and resets and not gradient.requires_grad:
                theirs = self.match.values(
                    lambda call: next(
                        iter(call.gradients.get(self.outputs[name], [])[index:]), None
                    ),
                    widened(gradient),
                    zeros=True,
                )
            self.all_reset &= theirs is not None
        if theirs is not None:
            self.gradient_pairs.append((theirs, widened(gradient) / factor))
            gradient = torch.empty_like(gradient).copy_(theirs * factor)
        kept = gradient.detach()
        self.gradients[name] = kept + self.gradients[name] if index else kept.clone()
        return None if theirs is None else gradient

    def describe_module(self, path: str) -> str:
        """Its class, and how its settings differ."""
        assert self.match
        own, old = self.own.modules[path], self.match.first.modules[self.modules[path]]
        kind = own.kind if own.kind == old.kind else words.against(own.kind, old.kind)
        return "; ".join(
            [kind, *list(words.other_settings(own.settings, old.settings).values())[:3]]
        )

    def has_other_weights(self, path: str) -> bool:
        assert self.match
        own = self.own.modules[path].weight_sample
        old = self.match.first.modules[self.modules[path]].weight_sample
        if own is None or old is None or own.shape != old.shape:
            return False
        return distance(old, own).relative > 4 * EPSILONS[precision_of(old, own)]

    def fitting_conversions(self) -> list[int]:
        return [
            n for n, one in enumerate(self.converted) if one.norm and self._agrees(one.relative)
        ]

    def _agrees(self, error: float) -> bool:
        return error < max(10 * _PLAINLY_EQUAL, 4 * EPSILONS[self.precision])

    def _with_baselines_inputs(self) -> tuple[Any, ...]:
        match, live = self.match, self.live
        assert match
        if match.is_same and not match.error:
            return ()
        inputs, new = calls.named_inputs(live.call), {}
        for name, other in match.names.items():
            mine = inputs[name]
            theirs = match.input(other, mine.detach())
            if theirs is not None and not (match.is_padded or live.call.is_split):
                new[id(mine)] = _with_values(mine, theirs)
            elif not match.is_same:
                self.not_compared = "the variant could not be given the baseline's items"
                return ()
        arguments = map_tensors(lambda x: new.get(id(x), x), (live.call.args, live.call.kwargs))
        live.arguments = map_tensors(lambda x: x.detach().clone(), arguments)
        return () if live.call.is_split else tuple(arguments)

    def _agrees_anyway(self) -> bool:
        assert self.match
        if self.match.first.is_random or self.live.call.is_split:
            return False
        again = call_again(self.watcher, self.live, self.training).record
        weighted = (
            e for _, path, e in self._layer_errors(again) if again.modules[path].weight is not None
        )
        return next(weighted, 1.0) < _PLAINLY_EQUAL

    def _find_other_modes(self) -> None:
        """A mode counts only where it changes what the call computes."""
        assert self.match
        old = self.match.first.modules
        wanted = {path: old[other].training for path, other in self.modules.items()}
        if len(flags := {module.training for module in old.values()}) == 1:
            wanted = dict.fromkeys(self.training, flags.pop())
        self.other_modes = [path for path, flag in wanted.items() if flag != self.training[path]]
        if not self.other_modes:
            return
        self.modes_matter = True
        if not self.live.call.is_split:
            one, other = (
                call_again(self.watcher, self.live, m).record for m in (self.training, wanted)
            )
            limit = max(_PLAINLY_EQUAL, 4 * EPSILONS[one.precision])
            pairs = zip(one.outputs.values(), other.outputs.values(), strict=False)
            errors = [distance(a, b).relative if a.shape == b.shape else 1 for a, b in pairs]
            self.modes_matter = one.is_random != other.is_random or max(errors, default=1) > limit
            layers = zip(one.layers, other.layers, strict=False)
            first = (
                a.path
                for a, b in layers
                if a.shape != b.shape or not torch.equal(a.sample, b.sample)
            )
            path = next(first, None)
            self.other_modes.sort(key=lambda own: own != path)
        self.training |= wanted

    def _compared(self, returned: Any) -> Any:
        match, own = self.match, self.own
        assert match
        self.outputs, new = pair_names(own.outputs, match.first.outputs), {}
        for name, other in list(self.outputs.items()):
            theirs = match.output(other, own.outputs[name])
            if theirs is None:
                del self.outputs[name]
            else:
                self.errors[name], new[name] = distance(theirs, own.outputs[name]), theirs
        if not self.errors and (own.outputs or match.first.outputs):
            self.errors["shape"] = Distance(math.inf, 1.0)
        if not self.error:
            return returned
        self.layers = self._layer_errors(own)
        weighted = [e for _, path, e in self.layers if own.modules[path].weight is not None]
        self.ends_otherwise = self.error > 0.3 and bool(weighted) and self._agrees(max(weighted))
        if self.ends_otherwise:
            self.converted = errors_when_converted([(x, own.outputs[n]) for n, x in new.items()])
            self.outputs = {}
            return returned
        replaced = {}
        for name, theirs in new.items():
            mine = self.live.outputs[name]
            given = replaced[id(mine)] = _with_values(mine, theirs)
            seen = mine if self.has_its_loss or name == calls.LAST_LAYER else given
            self.residuals[name] = (widened(seen) - theirs).nan_to_num(0, 0, 0)
            self.left_over = max(self.left_over, distance(theirs, seen).relative)
        return map_tensors(lambda x: replaced.get(id(x), x), returned)

    def _layer_errors(self, own: CallRecord) -> list[tuple[int, str, float]]:
        assert self.match
        match, found, seen = self.match, [], Counter[str]()
        counts, by_path = Counter(layer.path for layer in own.layers), {}
        for part in match.parts:
            by_path[part.call] = paths = dict[str, list[Layer]]()
            for layer in part.call.layers:
                paths.setdefault(layer.path, []).append(layer)
        for number, layer in enumerate(own.layers):
            turn = seen[layer.path]
            seen[layer.path] += 1

            def pick(call: CallRecord, layer: Layer = layer, turn: int = turn) -> Tensor | None:
                theirs = by_path[call].get(self.modules.get(layer.path, ""), [])
                fits = (
                    len(theirs) == counts[layer.path] and theirs[turn].shape[1:] == layer.shape[1:]
                )
                return theirs[turn].sample if fits else None

            if (match.is_whole or not match.axis) and (
                old := match.values(pick, layer.sample)
            ) is not None:
                found.append((number, layer.path, distance(old, layer.sample).relative))
        return found


DRAWS_OTHER_NUMBERS = (
    "the model draws random numbers, and the arms split or order their items differently"
)


class _WithValues(torch.autograd.Function):
    @staticmethod
    def forward(_: Any, tensor: Tensor, values: Tensor) -> Tensor:
        return torch.empty_like(tensor).copy_(values)

    @staticmethod
    def backward(_: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


def _with_values(tensor: Tensor, values: Tensor) -> Tensor:
    """A new tensor, through which the gradient still reaches the old one."""
    return _WithValues.apply(tensor, values)  # type: ignore[no-any-return, no-untyped-call]


def pair_modules(own: CallRecord, old: CallRecord, numbers: Mapping[int, int]) -> Names:
    """By their weights; and the others by their paths, or if those have changed by their class."""

    def key(module: ModuleRecord, path: str, number: int | None) -> object:
        return number if module.weight is not None else path if paths_agree else module.kind

    holders = {m.weight: path for path, m in reversed(old.modules.items()) if m.weight is not None}
    firsts = {m.weight: path for path, m in reversed(own.modules.items()) if m.weight in numbers}
    paths_agree = all(
        holders.get(numbers[n], path) == path for n, path in firsts.items() if n is not None
    )
    mine, theirs = dict[object, list[str]](), dict[object, list[str]]()
    for path, module in list(own.modules.items())[1:]:
        number = None if module.weight is None else numbers.get(module.weight, -1)
        mine.setdefault(key(module, path, number), []).append(path)
    for path, module in list(old.modules.items())[1:]:
        theirs.setdefault(key(module, path, module.weight), []).append(path)
    pairs = {"": ""}
    for one, paths in mine.items():
        if len(paths) == len(theirs.get(one, ())):
            pairs |= zip(paths, theirs[one], strict=True)
    return pairs

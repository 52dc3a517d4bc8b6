"""Cutting a run into optimizer steps, in the same way for both arms."""

import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from runner.analysis.tensors.gpus import is_capturing
from runner.analysis.tensors.torch_internals import (
    is_making_a_graph,
    is_plain,
    is_transformed,
    modes_off,
    modes_on,
)
from runner.analysis.tensors.walking import map_tensors, tensors_in
from runner.cache.recording import unrecorded
from runner.instrument import ranks
from runner.instrument.events import Call, Observer
from runner.instrument.lockstep import calls
from runner.instrument.lockstep.channel import Channel, absence
from runner.instrument.lockstep.dropout import turn_off_dropout
from runner.instrument.lockstep.measures import coarsest, precision_of, sample
from runner.instrument.lockstep.records import CallRecord, Layer, NewWeight, Passes, Settings
from runner.instrument.lockstep.weights import Weights
from runner.patches import patch

_LOSS = re.compile(r"_loss$|cross_entropy|kl_div")
_GENERATES = re.compile(r"_?generate")
_GRADIENT_VALUES = 32


@dataclass(eq=False)
class LiveCall:
    """A call of this process, and the means to repeat it."""

    record: CallRecord
    call: Call
    compute: Callable[..., Any]
    arguments: tuple[Any, Any]
    autocast: dict[str, torch.dtype]
    shows_layers: bool
    outputs: dict[str, Tensor] = field(default_factory=dict)
    inner_outputs: set[str] = field(default_factory=set)
    """Those that went on into another output or call. Their gradients are not the loss's alone."""


class StepWatcher(Observer):
    """A step ends at the first call of a model after the weights have been updated."""

    def start(self) -> None:
        assert self.spec.lockstep
        self.settings = self.spec.lockstep
        self.weights, self.step = Weights(), 1
        self.scale = 1.0
        """A gradient scaler's factor, in the backward pass that is next or running."""
        self.is_repeating = self.is_over = False
        self.has_optimizer = self._in_backward = False
        self.lines: dict[str, str | None] = {}
        """The script's lines of the last backward pass and update."""
        self._channel: Channel | None = None
        self._dropouts: list[tuple[float, int]] = []
        self._layers: list[Layer] = []
        self._new_models: list[nn.Module] = []
        self.live: list[LiveCall] = []
        """The step's calls that a backward pass has reached, or may yet."""
        self._begin_step()
        self.script_seed: int | None = None
        patch("torch:manual_seed", self._manual_seed)
        patch("torch.optim:Optimizer.__init__", self._new_optimizer)
        patch("torch.autograd:backward", self._backward)
        patch("torch.amp:GradScaler.scale", self._scale)
        patch("torch.amp:GradScaler.step", self._scaler_step)
        register_optimizer_step_pre_hook(self._before_update)
        if self.settings.dropout_off:
            turn_off_dropout(lambda chance: self._dropouts.append((chance, len(self._layers))))

    def _manual_seed(self, native: Callable[..., torch.Generator], seed: Any) -> torch.Generator:
        generator = native(seed)
        self.script_seed = generator.initial_seed()
        return generator

    # What each arm does

    def run_call(self, live: LiveCall) -> Any:
        raise NotImplementedError

    def add_weights(self, added: dict[int, NewWeight]) -> None:
        raise NotImplementedError

    def output_gradient(self, live: LiveCall, name: str, gradient: Tensor) -> Tensor | None:
        """May give another gradient to go on with."""
        raise NotImplementedError

    def end_passes(self) -> None:
        """The step's gradients are ready, or the run has ended."""
        raise NotImplementedError

    def take_gradients(
        self, groups: dict[Tensor, Settings], optimizer: Optimizer | None, *, skipped: bool
    ) -> None:
        raise NotImplementedError

    def end_step(self) -> None:
        raise NotImplementedError

    def never_trains(self, record: CallRecord) -> None:
        """A call that had a graph is now taken for an evaluation."""

    def before_roots(self, roots: Sequence[Tensor]) -> None:
        """A backward pass is about to begin."""

    def after_roots(self) -> None:
        """A backward pass has ended."""

    # Calls

    @property
    def channel(self) -> Channel:
        if self._channel is None:
            self._channel = Channel(self.settings, ranks.rank_and_world()[0], ranks.ranks_started())
        return self._channel

    @property
    def _ignores_events(self) -> bool:
        return self.is_over or self.is_repeating or self._channel is None or is_capturing()

    @contextmanager
    def own_work(self) -> Iterator[None]:
        self.tap.ops.listen(self._hear_loss, on=False)
        with unrecorded(), modes_off():
            yield

    def new_model(self, model: nn.Module, weights_before_swaps: set[Tensor]) -> None:
        self._new_models.append(model)

    def around_call(self, call: Call, compute: Callable[..., Any]) -> Any:
        given = tensors_in((call.args, call.kwargs))
        if (
            self.is_over
            or self.is_repeating
            or is_making_a_graph()
            or any(map(is_transformed, given))
        ):
            return compute()
        with self.own_work():
            if self._is_updated():
                self._end_step()
            self.passes.world = self.channel.world
            while self._new_models:
                self.add_weights(self.weights.add_model(self._new_models.pop(0)))
            if self._passes_ended or _is_generating():  # as in a line search
                self.passes.calls_left_out += 1
                with modes_on():
                    return compute()
            record = calls.begin_record(call, self.weights)
            if record.is_inner:
                self._mark_inner(call.inputs, self.live)
            kept = map_tensors(
                lambda x: x.detach().clone() if is_plain(x) else x, (call.args, call.kwargs)
            )
            shows_layers = self.tap.shows_layers and not call.is_split
            live = LiveCall(record, call, compute, kept, calls.autocast_dtypes(), shows_layers)
            returned = self.run_call(live)
        self.tap.ops.listen(self._hear_loss, on=bool(self.live) and self.live[-1] is live)
        return returned

    def compute(self, live: LiveCall, *arguments: Any) -> Any:
        """Make the call, and finish its record."""
        watcher = calls.LayerWatcher(live.call.module)
        self._dropouts, self._layers = [], watcher.layers
        with watcher.watching(on=live.shows_layers), modes_on():
            returned = live.compute(*arguments)
        for chance, count in self._dropouts:
            paths = (layer.path for layer in reversed(watcher.layers[:count]))
            weighted = (path for path in paths if live.record.modules[path].weight is not None)
            live.record.dropouts.append((chance, next(weighted, "")))
        live.outputs = calls.end_record(live.record, returned, watcher)
        scalars = [x for x in tensors_in(returned) if not x.ndim and x.requires_grad]
        hooked = live.outputs | {f"scalar {n}": scalar for n, scalar in enumerate(scalars)}
        hooked = {name: x for name, x in hooked.items() if x.grad_fn and not self.is_repeating}
        for name, output in hooked.items():
            output.register_hook(partial(self._hear_gradient, live.record, name))
        if hooked:
            if len(live.outputs) > 1:
                self._mark_inner(list(live.outputs.values()), [live], strictly=True)
            self._keep(live)
        return returned

    def _keep(self, live: LiveCall) -> None:
        """A script may evaluate with gradients on, and those graphs must not pile up."""
        waiting = [one for one in self.live if not one.record.trained and not one.record.training]
        for old in waiting[:-8]:
            self.live.remove(old)
            self.never_trains(old.record)
            old.outputs = {}
        self.live.append(live)

    def _mark_inner(
        self, tensors: Sequence[Tensor], earlier: Sequence[LiveCall], *, strictly: bool = False
    ) -> None:
        nodes = calls.upstream_of(tensors) | (set() if strictly else {x.grad_fn for x in tensors})
        for live in earlier:
            live.inner_outputs |= {n for n, x in live.outputs.items() if x.grad_fn in nodes}

    def _hear_loss(self, function: Any, args: Any, kwargs: Any, _: Any) -> None:
        name = getattr(function, "__name__", "")
        if _LOSS.search(name) and self.live and self.live[-1].record.targets is None:
            targets = args[1] if len(args) > 1 else kwargs.get("target")
            if isinstance(targets, Tensor) and is_plain(targets) and not targets.requires_grad:
                with modes_off():
                    record = self.live[-1].record
                    record.targets = targets.clone()
                    record.loss_settings = {"function": name} | calls.plain_settings(kwargs.items())

    # Backward passes

    def _scale(self, native: Any, scaler: Any, outputs: Any) -> Any:
        scaled = native(scaler, outputs)
        self.scale = 1.0 if self._ignores_events else float(scaler.get_scale())
        return scaled

    def _backward(self, native: Any, tensors: Any, *args: Any, **kwargs: Any) -> Any:
        if self._ignores_events or self._in_backward:
            return native(tensors, *args, **kwargs)
        with self.own_work():
            roots = [root for root in tensors_in(tensors) if is_plain(root)]
            loss = sum(float(root.detach().double().sum()) for root in roots)
            self.passes.loss = (self.passes.loss or 0.0) + loss / self.factor
            self.passes.loss_precision = coarsest(self.passes.loss_precision, precision_of(*roots))
            self.lines["backward"] = next(iter(calls.script_lines()), None)
            self.before_roots(roots)
        self._in_backward = self._has_gradients = True
        try:
            returned = native(tensors, *args, **kwargs)
        finally:
            self._in_backward = False
        with self.own_work():
            self.after_roots()
            self.last_scale, self.scale = self.scale, 1.0
            for live in self.live:
                live.outputs = {} if live.record.trained else live.outputs
        return returned

    @property
    def factor(self) -> float:
        """By which a gradient in this process is larger than its share of the step's."""
        return self.scale * self.channel.world

    def _hear_gradient(self, record: CallRecord, name: str, gradient: Tensor) -> Tensor | None:
        live = next((one for one in (*self.live, *self._earlier) if one.record is record), None)
        if self.is_repeating or self.is_over or gradient is None or not live:
            return None
        record.trained = self._has_gradients = True
        with unrecorded(), modes_off():
            return self.output_gradient(live, name, gradient) if is_plain(gradient) else None

    # Updates

    def _new_optimizer(self, native: Any, /, *args: Any, **kwargs: Any) -> None:
        self.has_optimizer = True
        native(*args, **kwargs)

    def _before_update(self, optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        """Lightning computes the gradients in a closure, inside the optimizer's step."""
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if closure is None:
            self._gradients_are_ready(optimizer)
            return None

        def closure_and_then() -> Any:
            loss = closure()
            self._gradients_are_ready(optimizer)
            return loss

        return (args[0], closure_and_then, *args[2:]) if len(args) > 1 else args, (
            kwargs if len(args) > 1 else kwargs | {"closure": closure_and_then}
        )

    def _scaler_step(
        self, native: Any, scaler: Any, optimizer: Any, *args: Any, **kwargs: Any
    ) -> Any:
        returned = native(scaler, optimizer, *args, **kwargs)
        self._gradients_are_ready(optimizer, skipped=True)  # nothing is left to take if it stepped
        return returned

    def _gradients_are_ready(self, optimizer: Optimizer, *, skipped: bool = False) -> None:
        if self._ignores_events:
            return
        with self.own_work():
            groups = {
                weight: settings
                for group in optimizer.param_groups
                for settings in [_settings_of(optimizer, group)]
                for weight in group["params"]
                if is_plain(weight) and weight not in self._taken
            }
            self.lines["update"] = next(iter(calls.script_lines()), None)
            found_inf = getattr(optimizer, "found_inf", None)  # a fused one skips by itself
            self.take(groups, optimizer, skipped=skipped or bool(found_inf))
            self._has_stepped = True

    def take(
        self, groups: dict[Tensor, Settings], optimizer: Optimizer | None, *, skipped: bool = False
    ) -> None:
        if added := self.weights.add_others(groups):
            self.add_weights(added)
        self._taken.update(groups)
        if not self._passes_ended:
            self._end_passes(groups, unscaled_by(optimizer))
        if groups and not self.is_over:
            self.take_gradients(groups, optimizer, skipped=skipped)

    def take_by_hand(self) -> None:
        self.take(
            {x: {} for _, x in self.weights if x.requires_grad and x not in self._taken}, None
        )

    def _end_passes(self, groups: dict[Tensor, Settings], scale: float = 1.0) -> None:
        self._passes_ended = True
        self.passes.is_last |= self.settings.steps is not None and self.step > self.settings.steps
        self.passes.compile_calls = list(self.tap.compile_calls)
        numbers = self.weights.numbers() if self.passes.world > 1 else {}
        self.passes.gradient_sample = {
            self.weights.names[numbers[x]]: sample(x.grad, _GRADIENT_VALUES) / scale
            for x in groups
            if x in numbers and x.grad is not None and is_plain(x.grad)
        }
        self.end_passes()

    def _is_updated(self) -> bool:
        if self.has_optimizer or not self._has_gradients:
            return self._has_stepped
        return self.weights.has_moved()

    def _end_step(self) -> None:
        if not self._passes_ended:
            self._end_passes({})
        self.end_step()
        self.step += 1
        self._begin_step()

    def _begin_step(self) -> None:
        self.passes = Passes()
        self._earlier = [one for one in self.live if not one.record.trained and one.record.training]
        self.live = []
        self.last_scale = 1.0
        self._taken: set[Tensor] = set()
        self._passes_ended = self._has_stepped = self._has_gradients = self._in_backward = False

    def forked(self) -> None:
        self.is_over |= self._channel is not None

    def before_call(self, call: Call) -> None:
        self.is_over |= torch.utils.data.get_worker_info() is not None

    def at_exit(self) -> None:
        if self.is_over or self.tap.error:
            return
        with self.own_work():
            if self._channel is None:
                if self.tap.world > 1:
                    absence(self.settings, self.settings.is_baseline, self.tap.rank).touch()
                return
            if self._passes_ended or self._is_updated():
                self._end_step()
            self.passes.world = self.channel.world
            self.passes.is_last = self.passes.script_ended = True
            self._end_passes({})


def unscaled_by(optimizer: Optimizer | None) -> float:
    """A fused optimizer is given scaled gradients, and divides them itself."""
    scale = getattr(optimizer, "grad_scale", None)
    return 1.0 if scale is None else float(scale)


def _settings_of(optimizer: Optimizer, group: dict[str, Any]) -> Settings:
    def number(value: Any) -> Any:
        is_number = hasattr(value, "item") and not getattr(value, "ndim", 0)
        return value.item() if is_number else value

    settings = {"optimizer": type(optimizer).__name__} | {k: number(v) for k, v in group.items()}
    for index, beta in enumerate(settings.pop("betas", ()), 1):
        settings[f"beta{index}"] = number(beta)
    return calls.plain_settings(item for item in settings.items() if item[0] != "params")


def _is_generating() -> bool:
    """Each token depends on the last, and a cache of past tokens cannot be reset."""
    frame: FrameType | None = sys._getframe(1)
    while frame and not torch.is_grad_enabled():
        if _GENERATES.fullmatch(frame.f_code.co_name):
            return True
        frame = frame.f_back
    return False

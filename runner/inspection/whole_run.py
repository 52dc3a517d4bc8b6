"""`diff --whole-run`: the baseline runs as it is, and the rewrites are tried beside it.

At a sampled step each call's inputs are copied, and then the gradient that its output gets. Both
sides run on those copies at the start of a later step, with the random state put back afterwards.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor, nn

from runner.analysis.errors import InputError
from runner.analysis.numerics.classing import leaving_no_trace
from runner.analysis.numerics.observe import named
from runner.analysis.numerics.pair import Pair
from runner.analysis.numerics.state import copy_module
from runner.inspection.questions import DiffQuestion, Report
from runner.inspection.sites import Recorder, Site
from runner.inspection.watched import Watched
from runner.rewriting.in_force import inside_the_model, recomputing, running
from runner.rewriting.replacements import replacement_for
from runner.rewriting.resolved import Swap
from runner.rewriting.swaps import Computation, Swaps

_FREE_SECONDS, _SHARE_OF_THE_RUN = 3, 0.25
_STEPS_TO_WAIT = 8  # for a gradient: other models may be called before the backward pass


@dataclass
class _Step:
    number: int
    sites: list[Site] = field(default_factory=list)
    awaited: list[dict[str, Tensor]] = field(default_factory=list)


class Shadow(Swaps):
    """Swaps nothing. A step is a call of a model, with whatever follows it up to the next."""

    def __init__(self, question: DiffQuestion, report: Report, *, look_up: bool) -> None:
        super().__init__(question.variant, look_up=look_up)
        self._watched, self._recorder = Watched(question, report), Recorder(self)
        self._step: _Step | None = None
        self._waiting: list[_Step] = []
        self._steps, self._began, self._spent = 0, 0.0, 0.0
        self._had_gradients = True
        self._models: dict[nn.Module, tuple[nn.Module, str]] = {}
        self._keep_function: Callable[[], None] = lambda: None
        self.before_call = self._before_function
        native = nn.Module._call_impl
        setattr(nn.Module, "_call_impl", lambda *a, **k: self._module(native, *a, **k))  # noqa: B010
        torch.autograd.grad = wraps(torch.autograd.grad)(partial(self._grad, torch.autograd.grad))

    def adopt(self, model: nn.Module, *, place: str = "") -> nn.Module:
        if not place:
            self.learn_names(model)
        classes = tuple(swap.target for swap in self.all if swap.is_module)
        for module in model.modules():
            if isinstance(module, classes):
                self._models[module] = model, place
        return model

    def fire(self, swap: Swap, place: str, new: Computation, old: Computation) -> Any:
        if self.paused:
            return NotImplemented
        recorded = len(self._recorder.sites)
        self._keep_function()
        own = self._recorder.sites[recorded:]
        running.swaps.append(swap)
        try:
            output = old()
        finally:
            running.swaps.pop()
        self.count(swap, place)
        self._await_gradient(own, output)
        return output

    def __enter__(self) -> Swaps:
        if not (inside_the_model() or recomputing() or self.paused):
            self._next_step()
        return super().__enter__()

    def finish(self) -> None:
        if self._steps:
            self._step = None
            self._compare(everything=True)
            with self._aside():
                self._watched.report(self._steps, self)

    def _grad(self, native: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._watched.twice |= bool(kwargs.get("create_graph")) and not self.paused
        return native(*args, **kwargs)

    def _next_step(self) -> None:
        self._steps, self._step = self._steps + 1, None
        self._began = self._began or time.monotonic()
        self._compare(everything=False)
        if self._steps % _STEPS_TO_WAIT == 0:
            self._watched.so_far(self._steps, self)
        own = time.monotonic() - self._began - self._spent
        allowed = _FREE_SECONDS + _SHARE_OF_THE_RUN * own
        gradients = torch.is_grad_enabled()
        # The first evaluation after some training is worth more than another step of it.
        if self._spent <= allowed * (1 if gradients == self._had_gradients else 2):
            if not any(step.awaited for step in self._waiting) or self._spent < _FREE_SECONDS:
                self._step, self._had_gradients = _Step(self._steps), gradients
                self._waiting.append(self._step)
                modules = list(self._names)
                mode = "train" if gradients and any(m.training for m in modules) else "eval"
                self._recorder.start(modules, mode=mode, gradients="all" if gradients else "none")

    def _compare(self, *, everything: bool) -> None:
        for step in list(self._waiting):
            late = everything or self._steps > step.number + _STEPS_TO_WAIT
            if late or not step.awaited or any(step.awaited):
                self._waiting.remove(step)
                with self._aside():
                    self._watched.compare(step.number, step.sites)

    def _before_function(self, *call: Any) -> Callable[[], None]:
        recording = self._step and not (self.paused or recomputing())
        self._keep_function = self._recorder.function(*call) if recording else lambda: None
        return lambda: None

    def _module(self, native: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if self.paused or module not in self._models:
            return native(module, *args, **kwargs)
        model, place = self._models[module]
        place, recorded = place or self._names[module], len(self._recorder.sites)
        for swap in self.all:
            if swap.is_module and isinstance(module, swap.target) and swap.covers([place]):
                self.count(swap, place)
                if self._step and not recomputing() and swap.applies_now():
                    self._keep_module(swap, module, place, model, args, kwargs)
        own = self._recorder.sites[recorded:]
        output = native(module, *args, **kwargs)
        self._await_gradient(own, output)
        return output

    def _keep_module(
        self, swap: Swap, old: nn.Module, place: str, model: nn.Module, args: Any, kwargs: Any
    ) -> None:
        always = replace(swap, rewrite=swap.rewrite.model_copy(update={"when": "always"}))
        with self._aside(), torch._C.DisableTorchFunction():
            new = replacement_for(always, copy_module(old), place, model)
            pair = None if new is None else Pair(copy_module(old), new)
        if pair:
            self._recorder.module(place, swap.rewrite, pair, args, kwargs)

    def _await_gradient(self, sites: list[Site], output: Any) -> None:
        for site in sites if self._step else ():
            assert self._step
            cotangents: dict[str, Tensor] = {}
            with torch._C.DisableTorchFunction():
                weights = {
                    n: x.clone() for n, x in enumerate(site.call.inputs) if not site.call.data[n]
                }
                outputs = {n: x for n, x in named(output) if torch.is_tensor(x) and x.requires_grad}
                for name, tensor in outputs.items():
                    if tensor.grad_fn:
                        tensor.register_hook(partial(_keep_gradient, cotangents, name))
            call = replace(site.call.with_inputs(weights), cotangents=cotangents)
            self._step.sites.append(replace(site, call=call))
            self._step.awaited += [cotangents] if outputs else []

    @contextmanager
    def _aside(self) -> Iterator[None]:
        began, self.paused = time.monotonic(), True
        try:
            with leaving_no_trace(), _without_autocast(), torch._C._EnableTorchFunction():
                yield
        except InputError as error:
            self._watched.refuse(error)
        finally:
            self.paused = False
            self._spent += time.monotonic() - began


@contextmanager
def _without_autocast() -> Iterator[None]:
    before = {device: torch.is_autocast_enabled(device) for device in ("cpu", "cuda")}
    try:
        for device in before:
            torch.set_autocast_enabled(device, False)
        yield
    finally:
        for device, enabled in before.items():
            torch.set_autocast_enabled(device, enabled)


def _keep_gradient(kept: dict[str, Tensor], name: str, gradient: Tensor | None) -> None:
    if gradient is not None:
        kept[name] = gradient.detach().clone()

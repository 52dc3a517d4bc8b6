"""Collecting the calls of the user's models for `diff`, `ops` and `blame`, before any training.

The code runs on past its first call, up to its first backward pass, its end, or a few seconds.
That shows which other shapes it has, and whether it trains at all.
"""

import importlib
import os
import signal
import sys
import threading
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, NoReturn
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from runner.analysis.numerics.state import copy_module, copy_values
from runner.cache.recording import ReadRecorder
from runner.instrument import ranks
from runner.instrument.methods import running_owner
from runner.instrument.model_calls import ModelCall, Sample
from runner.instrument.observers.capturing import Capture
from runner.instrument.patching import wrap
from runner.instrument.spec import RunSpec
from runner.instrument.targets import Targets

_SECONDS, _SECONDS_TO_CAPTURE, _MOST_CALLS = 3, 20, 8


class Sampler:
    _waiting: ClassVar["Sampler | None"] = None

    def __init__(self, spec: RunSpec, native_call: Callable[..., Any], targets: Targets) -> None:
        self._spec, self._native_call, self._targets = spec, native_call, targets
        self._calls: dict[object, ModelCall] = {}
        self._copies: WeakKeyDictionary[nn.Module, nn.Module] = WeakKeyDictionary()
        self._capture = Capture(spec.wanted) if spec.wanted else None
        self._main, self._pid = sys.modules["__main__"], 0
        self._trains = self._in_model = self._due = self._twice = self.is_done = False

    @classmethod
    def code_ended(cls) -> None:
        if cls._waiting and cls._waiting._pid == os.getpid():
            cls._waiting._hand_over("the code ended without training")

    def install(self) -> None:
        wrap(torch.optim.Optimizer, "__init__", self._new_optimizer)
        wrap(torch.autograd, "backward", self._backward)
        wrap(torch.autograd, "grad", self._grad)

    def forward(
        self, model: nn.Module, args: Any, kwargs: Any, method: Callable[..., Any] | None = None
    ) -> Any:
        is_first = not self._pid
        if self._capture and self._capture.is_full((args, kwargs)):
            self._hand_over("the code had not trained by then")
        if is_first:
            self._targets.make_importable()
            self._main, self._pid = sys.modules["__main__"], os.getpid()
        can_wait = threading.current_thread() is threading.main_thread()
        if is_first and not (self._spec.follow and can_wait and ranks.rank_and_world()[1] == 1):
            name = method.__name__ if method else ""
            self._calls[None] = replace(_as_called(model, args, kwargs), method=name)
            self._hand_over("the code had made no optimizer by its first call")
        self._in_model = True
        try:
            if is_first:
                self._wait()
            compute = partial(method or self._native_call, model, *args, **kwargs)
            if self._capture:
                return self._capture.add(self._in_its_model(model, args, kwargs, method), compute)
            self._keep(model, args, kwargs)
            return compute()
        finally:
            self._in_model = False
            if is_first:
                signal.signal(signal.SIGALRM, self._time_is_up)
                signal.setitimer(
                    signal.ITIMER_REAL, _SECONDS_TO_CAPTURE if self._capture else _SECONDS
                )
            elif self._due and self._pid == os.getpid():
                self._time_is_up()

    def _in_its_model(
        self, module: nn.Module, args: Any, kwargs: Any, method: Callable[..., Any] | None
    ) -> ModelCall:
        """So that its places have the names that they have in a run."""
        held = (m for m in self._copies if module in set(m.modules()))
        model = next(m for m in (*held, running_owner(module), module) if m is not None)
        if model not in self._copies:
            self._copies[model] = copy_module(model, model.parameters())
        part = next(name for name, inner in model.named_modules() if inner is module)
        call = _as_called(self._copies[model], args, kwargs, module.training)
        return replace(call, part=part, method=method.__name__ if method else "")

    def _keep(self, model: nn.Module, args: Any, kwargs: Any) -> None:
        forms = [
            (leaf.shape, leaf.dtype) if isinstance(leaf, Tensor) else _plain(leaf)
            for leaf in tree_leaves((args, kwargs))
        ]
        if model not in self._copies:  # the code may go on to convert or move it
            self._copies[model] = copy_module(model, model.parameters())
        key = id(self._copies[model]), model.training, torch.is_grad_enabled(), *forms
        if key not in self._calls:
            if len(self._calls) == _MOST_CALLS:
                self._calls.popitem()  # the latest, which is often the longest, is always kept
            self._calls[key] = _as_called(self._copies[model], args, kwargs, model.training)

    def _wait(self) -> None:
        Sampler._waiting = self
        for name in ("thread", "process"):  # they cannot be imported once Python is ending
            importlib.import_module(f"concurrent.futures.{name}")
        assert ReadRecorder.current
        ReadRecorder.current.at_exit.append(Sampler.code_ended)

    def _time_is_up(self, *_: Any) -> None:
        self._due = True
        if not self._in_model:
            self._hand_over(f"the code had not trained {_SECONDS} s after its first call")

    def _new_optimizer(self, native: Any, *args: Any, **kwargs: Any) -> None:
        self._trains = True
        native(*args, **kwargs)

    def _grad(self, native: Any, *args: Any, **kwargs: Any) -> Any:
        self._twice |= bool(kwargs.get("create_graph"))
        return native(*args, **kwargs)

    def _backward(self, native: Any, *args: Any, **kwargs: Any) -> Any:
        self._trains = True
        self._twice |= bool(kwargs.get("create_graph"))
        if Sampler._waiting and not self._in_model and self._pid == os.getpid():
            self._hand_over("")
        return native(*args, **kwargs)

    def _hand_over(self, grounds: str) -> NoReturn:
        assert self._spec.receive
        Sampler._waiting, self.is_done = None, True
        signal.setitimer(signal.ITIMER_REAL, 0)
        setattr(nn.Module, "__call__", self._native_call)  # noqa: B010
        sys.modules["__main__"] = self._main
        backends: Any = torch.backends
        if backends.fp32_precision == "none":  # or the older switch would clash with the code's
            backends.cudnn.allow_tf32 = False
        for device in ("cpu", "cuda"):
            torch.set_autocast_enabled(device, False)
        rank, world = ranks.rank_and_world()
        if rank:
            threading.Event().wait()
        if world > 1:  # or a layer such as SyncBatchNorm would wait for the other ranks
            torch.distributed.distributed_c10d._update_default_pg(None)
        first, *later = (self._capture and self._capture.calls) or self._calls.values()
        never_trained = None if self._trains else grounds
        sample = Sample(first.model, first.model, first, later, never_trained, self._twice)
        with torch._C._EnableTorchFunction():
            self._spec.receive(sample)


def _as_called(model: nn.Module, args: Any, kwargs: Any, training: bool | None = None) -> ModelCall:
    casting = [device for device in ("cpu", "cuda") if torch.is_autocast_enabled(device)]
    gradients = torch.is_grad_enabled()
    with torch.inference_mode(False):
        batch = copy_values((args, kwargs))
    return ModelCall(
        model,
        batch,
        training=model.training if training is None else training,
        gradients=gradients,
        autocast=torch.get_autocast_dtype(casting[0]) if casting else None,
    )


def _plain(argument: Any) -> object:
    return argument if isinstance(argument, bool | str | None) else type(argument)

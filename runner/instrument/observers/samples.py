"""Collecting the calls of the user's models for `diff`, `ops` and `blame`, before any training.

The code runs on past its first call, until it has called its models and begun a backward pass, or
to its end, or for a few seconds. That shows its other shapes, and whether it trains at all.
"""

import importlib
import os
import signal
import sys
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, ClassVar, NoReturn
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor, nn

from runner.analysis.numerics.state import copy_module, copy_values
from runner.analysis.outputs.torch_calls import outputs_of
from runner.analysis.report.run_notes import worded
from runner.analysis.tensors.gpus import is_capturing, without_default_tf32
from runner.analysis.tensors.torch_internals import (
    leave_process_group,
    unwrap_compiled,
    without_modes,
)
from runner.analysis.tensors.walking import leaves, tensors_in
from runner.cache.recording import ReadRecorder
from runner.instrument import ranks
from runner.instrument.events import Call, Observer
from runner.instrument.model_calls import ModelCall, Sample, Wanted
from runner.instrument.models import is_calibrating
from runner.instrument.op_watcher import OpWatcher
from runner.instrument.prediction_detection import PredictionDetector
from runner.instrument.spec import NO_MODEL, RunSpec
from runner.instrument.uncalled_models import outermost_modules, uncalled
from runner.patches import patch
from runner.rewriting.interception import give_apply_python_code, intercept

_SECONDS, _SECONDS_FOR_TEST_ITEMS, _MOST_CALLS = 3, 20, 8
_LONGEST_WARM_UP, _LEAST_CALLS = 64, 8


class Sampler(Observer):
    _waiting: ClassVar["Sampler | None"] = None

    @classmethod
    def is_wanted(cls, spec: RunSpec) -> bool:
        return spec.sampling is not None

    @classmethod
    def code_ended(cls) -> None:
        if cls._waiting and cls._waiting._pid == os.getpid():
            cls._waiting._hand_over(worded("untrained_at_end"), has_ended=True)

    def start(self) -> None:
        assert self.spec.sampling
        self._sampling, wanted = self.spec.sampling, self.spec.sampling.wanted
        self._calls: dict[object, ModelCall] = {}
        self._copies: WeakKeyDictionary[nn.Module, nn.Module] = WeakKeyDictionary()
        self._items = _TestItems(wanted, self.tap.ops) if wanted else None
        self._main, self._pid = sys.modules["__main__"], 0
        self._called: WeakSet[nn.Module] = WeakSet()
        self._outermost: WeakSet[nn.Module] | None = None
        self._trains = self._in_model = self._due = self._twice = False
        patch("torch.optim:Optimizer.__init__", self._new_optimizer)
        patch("torch.autograd:grad", self._grad)
        give_apply_python_code()  # the question's rewrites are looked up only at the end

    def around_call(self, call: Call, compute: Callable[[], Any]) -> Any:
        if is_calibrating(call.model):
            return compute()
        is_first = not self._pid
        self._called.add(call.module)
        if self._items and self._items.is_full((call.args, call.kwargs)):
            self._hand_over(worded("untrained_when_sampled"))
        if is_first:
            self.tap.swapper.targets.make_importable()
            self._main, self._pid = sys.modules["__main__"], os.getpid()
        can_wait = threading.current_thread() is threading.main_thread()
        is_alone = ranks.rank_and_world()[1] == 1
        if is_first and not (self._sampling.follow and can_wait and is_alone):
            self._calls[None] = _as_called(unwrap_compiled(call.module), call)
            self._hand_over(worded("untrained_at_first_call"))
        self._in_model = True
        try:
            if is_first:
                self._wait()
            if self._items:  # in the whole model, so that its places have their names in a run
                whole = replace(_as_called(self._copy(call.model), call), part=call.part)
                return self._items.add(whole, compute)
            self._keep(call)
            return compute()
        finally:
            self._in_model = False
            if is_first:
                signal.signal(signal.SIGALRM, self._time_is_up)
                seconds = _SECONDS_FOR_TEST_ITEMS if self._items else _SECONDS
                signal.setitimer(signal.ITIMER_REAL, seconds)
            elif self._due and self._pid == os.getpid():
                self._time_is_up()

    def before_backward(self, roots: Sequence[Tensor], *, keeps_graph: bool) -> None:
        self._trains = True
        self._twice |= keeps_graph
        if Sampler._waiting and not self._in_model and self._pid == os.getpid():
            if self._items or not self._uncalled():  # a GAN's generator comes after a backward pass
                self._hand_over("")

    def at_exit(self) -> None:
        if not self._pid and self.tap.rank:
            self.spec.folder.mark(NO_MODEL.format(self.tap.rank))

    def _uncalled(self) -> list[str]:
        if self._outermost is None:
            self._outermost = WeakSet(outermost_modules())
        return uncalled(list(self._outermost), [*self._called, *self._copies.values()])

    def after_capture(self) -> None:
        if self._items or not self._pid:
            self.spec.refuse(
                "The code replays its model in a CUDA graph, where its inputs cannot be seen. The "
                "calls before the capture may be given any values. Turn its graphs off for this."
            )
        if self._pid == os.getpid():
            self._hand_over(worded("untrained_when_sampled"), is_replayed=True)

    def _copy(self, model: nn.Module) -> nn.Module:
        """The code may go on to convert or move the model."""
        if model not in self._copies:
            self._copies[model] = unwrap_compiled(copy_module(model, model.parameters()))
        return self._copies[model]

    def _keep(self, call: Call) -> None:
        forms = [
            (leaf.shape, leaf.dtype) if isinstance(leaf, Tensor) else _plain(leaf)
            for leaf in leaves((call.args, call.kwargs))
        ]
        copy = self._copy(call.module)
        key = id(copy), call.method, call.module.training, torch.is_grad_enabled(), *forms
        if key not in self._calls:
            if len(self._calls) >= _MOST_CALLS:
                # The latest, which is often the longest, is kept. So is a call of each model.
                models = [(one.model, one.method) for one in self._calls.values()]
                spare = [
                    k for k, one in self._calls.items() if models.count((one.model, one.method)) > 1
                ]
                self._calls.pop(spare[-1] if spare else None, None)
            self._calls[key] = _as_called(copy, call)

    def _wait(self) -> None:
        Sampler._waiting = self
        for name in ("thread", "process"):  # they cannot be imported once Python is ending
            importlib.import_module(f"concurrent.futures.{name}")
        assert ReadRecorder.current
        ReadRecorder.current.at_exit.append(Sampler.code_ended)

    def _time_is_up(self, *_: Any) -> None:
        self._due = True
        if not (self._in_model or is_capturing()):
            self._hand_over(worded("untrained_in_time", _SECONDS))

    def _new_optimizer(self, native: Any, /, *args: Any, **kwargs: Any) -> None:
        self._trains = True
        native(*args, **kwargs)

    def _grad(self, native: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._twice |= bool(kwargs.get("create_graph"))
        return native(*args, **kwargs)

    def _hand_over(
        self, grounds: str, *, is_replayed: bool = False, has_ended: bool = False
    ) -> NoReturn:
        Sampler._waiting = None
        signal.setitimer(signal.ITIMER_REAL, 0)
        self.tap.remove()
        sys.modules["__main__"] = self._main
        for device in ("cpu", "cuda"):
            torch.set_autocast_enabled(device, False)
        rank, world = ranks.rank_and_world()
        if world > 1:
            _go_on_alone(rank, world)
        world = ranks.ranks_started() if world == 1 else world
        first, *later = (self._items and self._items.calls) or self._calls.values()
        never_trained = None if self._trains else grounds
        sample = Sample(
            first.model, first.model, first, later, never_trained, self._twice, world, is_replayed
        )
        sample = replace(sample, rank=rank, uncalled=() if has_ended else self._uncalled())
        with without_modes(), without_default_tf32():
            self._sampling.receive(sample)


class _TestItems:
    """Real test items for `blame` and `port`: the model's calls after any warm-up."""

    def __init__(self, wanted: Wanted, ops: OpWatcher) -> None:
        self._wanted, self._batches = wanted.items, wanted.batches
        self._detector = PredictionDetector(ops)
        self._calls: list[tuple[ModelCall, int]] = []

    @property
    def calls(self) -> list[ModelCall]:
        return self._enough()[0]

    def is_full(self, inputs: Any) -> bool:
        """Call it before each call of a model."""
        self._detector.before_model(inputs)
        known = self._detector.warm_up is not None or len(self._calls) >= _LONGEST_WARM_UP
        return known and self._enough()[1]

    def add(self, call: ModelCall, compute: Callable[[], Any]) -> Any:
        tensors = (x for x in tensors_in(call.batch) if x.ndim)
        self._calls.append((call, next(map(len, tensors), 1)))
        output = compute()
        self._detector.after_model(len(self._calls) - 1, "", outputs_of(output))
        return output

    def _enough(self) -> tuple[list[ModelCall], bool]:
        """The first calls that give some model the items that are wanted, and whether any do."""
        calls: list[ModelCall] = []
        counts: dict[object, int] = {}
        for call, items in self._calls[self._detector.warm_up or 0 :]:
            key = call.model, call.part, call.method
            has_items = counts.get(key, 0) >= self._wanted and len(calls) >= self._batches
            if has_items or len(calls) >= max(self._wanted, _LEAST_CALLS):
                return calls, True
            counts[key] = counts.get(key, 0) + items
            calls.append(call)
        has_plenty = len(counts) == 1 and max(counts.values()) >= 2 * self._wanted
        return calls, has_plenty and len(calls) >= self._batches


def _go_on_alone(rank: int, world: int) -> None:
    """A layer such as SyncBatchNorm must not wait for the other ranks, but may ask about them."""
    leave_process_group()
    distributed: Any = torch.distributed
    intercept(distributed.get_rank, lambda *_: rank, "alone")
    intercept(distributed.get_world_size, lambda *_: world, "alone")


def _as_called(model: nn.Module, call: Call) -> ModelCall:
    casting = [device for device in ("cpu", "cuda") if torch.is_autocast_enabled(device)]
    gradients = torch.is_grad_enabled()
    with torch.inference_mode(False):
        batch = copy_values((call.args, call.kwargs))
    return ModelCall(
        model,
        batch,
        training=call.module.training,
        gradients=gradients,
        autocast=torch.get_autocast_dtype(casting[0]) if casting else None,
        method=call.method,
    )


def _plain(argument: Any) -> object:
    return argument if isinstance(argument, bool | str | None) else type(argument)

"""The one tap on the user's process: it hears what the script does, and tells the observers."""

import inspect
import json
import os
import threading
import time
import traceback
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from runner.analysis.notes import Note
from runner.analysis.tensors.torch_internals import (
    in_backward,
    is_plain,
    is_replica,
    modes_off,
    untraced,
)
from runner.analysis.tensors.walking import tensors_in
from runner.cache.recording import ReadRecorder, unrecorded
from runner.cache.run_folder import REPORT
from runner.instrument import ranks
from runner.instrument.arm_runtime import ArmRuntime
from runner.instrument.changed_weights import weights_before_swaps
from runner.instrument.compiling import Compiling
from runner.instrument.data_parallel import SplitCalls
from runner.instrument.events import Call, Observer
from runner.instrument.methods import computes_outputs, intercept_methods, running_owner
from runner.instrument.models import Models
from runner.instrument.op_watcher import OpWatcher
from runner.instrument.spec import RunSpec
from runner.instrument.swapper import Swapper
from runner.patches import Undo, patch
from runner.rewriting.in_force import active


class _Thread(threading.local):
    """What this thread is in the midst of."""

    in_model = in_method = in_backward = False


@dataclass
class _Capture:
    """A CUDA graph that is being captured."""

    calls_before: int
    new_models: list[tuple[nn.Module, set[Tensor]]] = field(default_factory=list)


class Tap:
    def __init__(self, spec: RunSpec) -> None:
        self.spec = spec
        self.calls = self.steps = 0
        """Calls of models, and backward passes."""
        self.first_call = self.own_seconds = 0.0
        self.in_use: dict[nn.Module, None] = {}
        """The models that were called since a new one last appeared."""
        self.ops, self.swapper = OpWatcher(), Swapper(spec, lambda: self.steps)
        self.swaps = self.swapper.swaps
        self._models, self._thread = Models(), _Thread()
        self._runtime = ArmRuntime(spec, self.note)
        self.look_inside = self._runtime.look_inside
        self._observers: list[Observer] = []
        self._hearing: dict[str, list[Any]] = {}
        """For each event, the methods of the observers that hear it."""
        self._split_calls = SplitCalls(self)
        self._capture: _Capture | None = None
        self._notes: dict[Note, None] = {}
        self.error: str | None = None
        self.rank, self.world = ranks.rank_and_world()
        self._compiling = Compiling(self)
        self.compile_calls = self._compiling.calls
        self._path, self._first_pid = spec.folder.new_file(REPORT), os.getpid()
        self._undo: list[Undo] = []

    def install(self, observers: Sequence[type[Observer]]) -> None:
        self._undo = [
            patch("torch.nn:Module.__call__", self._call),
            patch("torch.autograd:backward", self._backward),
            patch("torch.amp:GradScaler.scale", self._scale),
            patch("sys:excepthook", self._report_error),
            patch("torch.cuda:CUDAGraph.capture_begin", self._begin_capture),
            patch("torch.cuda:CUDAGraph.capture_end", self._end_capture),
            register_optimizer_step_pre_hook(self._step).remove,
            *self._split_calls.install(),
        ]
        if torch.distributed.is_available():
            group = "torch.distributed.distributed_c10d:_update_default_pg"
            self._undo.append(patch(group, self._join_group))
        if self.swaps.all or self.spec.methods_are_calls:
            self._undo.append(patch("torch.nn:Module.__init__", intercept_methods(self._method)))
        patch("torch:compile", self._compiling.compile)
        os.register_at_fork(after_in_child=self._forked)
        assert ReadRecorder.current
        ReadRecorder.current.at_exit.append(self._exit)
        self.swapper.install(self._first_fired)
        self._observers = [kind(self) for kind in observers if kind.is_wanted(self.spec)]
        self._hearing = {
            event: [
                getattr(one, event)
                for one in self._observers
                if getattr(type(one), event) is not ignores
            ]
            for event, ignores in vars(Observer).items()
            if isinstance(ignores, FunctionType)
        }

    def remove(self) -> None:
        """No more events are sent."""
        while self._undo:
            self._undo.pop()()
        self._observers, self._hearing = [], {}
        self.ops.stop()

    def note(self, code: str, *values: str) -> None:
        """A warning for the verdict. `report/run_notes.py` has the codes."""
        self._notes[Note(code, values)] = None

    @property
    def notes(self) -> list[Note]:
        return [*self.swaps.notes, *self._notes]

    def report(self, *, ended: bool = False) -> dict[str, Any]:
        """All that the tap and the observers know of this process."""
        found: dict[str, Any] = {}
        with unrecorded(), modes_off(), untraced():
            for observer in self._observers:
                found |= observer.report(ended=ended)
        return found | {
            "pid": os.getpid(),
            "rank": self.rank,
            "world": self.world,
            "calls": self.calls,
            "steps": self.steps,
            "first_call": self.first_call,
            "ended": ended,
            "error": self.error,
            "fired": self.swaps.fired,
            "compile_calls": self.compile_calls,
            "notes": [vars(note) for note in self.notes],
        }

    def _write(self, report: dict[str, Any]) -> None:
        if not self.spec.sampling:
            with unrecorded(), suppress(FileNotFoundError):  # the run has ended
                self._path.with_suffix(".tmp").write_text(json.dumps(report))
                self._path.with_suffix(".tmp").replace(self._path)

    def _handlers(self, event: str) -> Sequence[Any]:
        return () if self._capture else self._hearing.get(event, ())

    def _tell(self, event: str, *values: Any, **named: Any) -> None:
        began = time.perf_counter()
        with modes_off(), untraced():
            for handler in self._handlers(event):
                handler(*values, **named)
        self.own_seconds += time.perf_counter() - began

    def _call(self, native: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        thread, swapper = self._thread, self.swapper
        if (thread.in_model and swapper.is_ordinary_layer(module)) or self.swaps.paused:
            return native(module, *args, **kwargs)
        if not self._begins_a_call(module):
            return swapper.call_layer(native, module, args, kwargs, in_a_model=self.in_a_model())
        thread.in_model = True
        try:
            if is_replica(module):
                return self._split_calls.call_replica(native, module, args, kwargs)
            if in_backward():  # a checkpointed block that is computed again
                return swapper.call_unobserved(native, module, args, kwargs)
            return self._call_model(native, module, args, kwargs)
        finally:
            thread.in_model = False

    @contextmanager
    def within_a_model(self) -> Iterator[None]:
        """For an observer that repeats a call. Its layers are then no calls of their own."""
        before, self._thread.in_model = self._thread.in_model, True
        try:
            yield
        finally:
            self._thread.in_model = before

    def in_a_model(self) -> bool:
        return self._thread.in_model or (not self._thread.in_method and active() is not None)

    def _begins_a_call(self, module: nn.Module) -> bool:
        is_within = self.in_a_model() or self.swapper.in_stand_in
        return not is_within and self._models.is_model(module)

    def call_split(self, model: nn.Module, split: Callable[[], Any], args: Any, kwargs: Any) -> Any:
        """For a call that `split` has replicas compute."""
        if self.swaps.paused or in_backward() or not self._begins_a_call(model):
            return split()
        return self._observed(
            self._new_call(model, args, kwargs, is_split=True), lambda *_: split()
        )

    def _method(self, original: FunctionType, args: Any, kwargs: Any) -> Any:
        """Takes each call of a method of the user's own module classes."""
        thread, swapper = self._thread, self.swapper
        busy = thread.in_model or thread.in_method or swapper.in_stand_in or self.swaps.paused
        is_on_a_module = args and isinstance(args[0], nn.Module)
        if (
            busy
            or active()
            or not (self._undo and is_on_a_module and self._models.is_model(args[0]))
        ):
            return original(*args, **kwargs)
        has_tensors = bool(tensors_in((args[1:], kwargs)))
        try:
            if (
                (self.spec.sampling or self.spec.lockstep)
                and has_tensors
                and computes_outputs(original)
            ):
                thread.in_model = True
                return self._call_model(original, args[0], args[1:], kwargs, original.__name__)
            if swapper.reaches(original, args[0], has_tensors=has_tensors):
                with self._in_a_method():
                    returned = original(*args, **kwargs)
                return self._resumed(returned) if inspect.isgenerator(returned) else returned
        finally:
            thread.in_model = False
        return original(*args, **kwargs)

    @contextmanager
    def _in_a_method(self) -> Iterator[None]:
        before, self._thread.in_method = self._thread.in_method, True
        try:
            with self.swaps if active() is None else nullcontext():
                yield
        finally:
            self._thread.in_method = before

    def _resumed(self, method: Generator[Any, Any, Any]) -> Generator[Any, Any, Any]:
        """A method that yields has the swaps whenever it runs, and its caller has none."""
        sent = None
        with closing(method):
            while True:
                try:
                    with self._in_a_method():
                        value = method.send(sent)
                except StopIteration as end:
                    return end.value
                sent = yield value

    def _call_model(
        self, native: Any, called: nn.Module, args: Any, kwargs: Any, method: str = ""
    ) -> Any:
        call = self._new_call(called, args, kwargs, method)
        forward = partial(self.swapper.call_model, native, call.module)

        def compute(args: Any = args, kwargs: Any = kwargs) -> Any:
            return self._runtime.run(call.module, forward, args, kwargs)

        return self._observed(call, compute)

    def _new_call(
        self, called: nn.Module, args: Any, kwargs: Any, method: str = "", *, is_split: bool = False
    ) -> Call:
        known = self._models.find(called) if self.calls else None
        model, part, name = known or self._add_model(called)
        module = self.swapper.ready(called, model)
        self.calls += 1
        self.in_use[model] = None
        if ReadRecorder.current:
            ReadRecorder.current.downloading = False
        inputs = _plain((args, kwargs))
        return Call(module, model, part, name, args, kwargs, inputs, method, is_split)

    def _observed(self, call: Call, compute: Callable[..., Any]) -> Any:
        self._tell("before_call", call)
        for around in reversed(self._handlers("around_call")):
            compute = partial(around, call, compute)
        returned = compute()
        self._tell("after_call", call, _plain(returned))
        if self.calls.bit_count() == 1:
            self._write(self.report())
        return returned

    def _add_model(self, called: nn.Module) -> tuple[nn.Module, str, str]:
        if not self.calls:
            self.first_call, (self.rank, self.world) = time.time(), ranks.rank_and_world()
            self._mark_computing()
            ranks.separate_output(self.spec.folder)
            ranks.report_when_terminated()
        written = owner if (owner := running_owner(called)) is not None else called
        kind, parts = type(written), list(written.named_modules())
        weights = weights_before_swaps(written)
        with modes_off():
            if any(weight.device.type == "mps" for weight in weights):
                self.spec.refuse(
                    "The model is on Apple's MPS, which seedtrial does not support: Metal is not "
                    "safe in a forked process. Have the code use the CPU."
                )
        model = self.swapper.adopt(written)
        self._models.add(kind, parts, model)
        with modes_off(), untraced():
            self._runtime.prepare(model, is_called_whole=written is called)
        if self._capture:
            self._capture.new_models.append((model, weights))
        self._tell("new_model", model, weights)
        self.in_use = {}
        found = self._models.find(called)
        assert found
        return found

    @property
    def shows_layers(self) -> bool:
        """Whether the arm's runtime still calls a model's modules one by one."""
        return self._runtime.shows_layers and not self.is_compiling

    @property
    def is_compiling(self) -> bool:
        """The script has called `torch.compile`, and that was left on."""
        return self.spec.compiles and bool(self.compile_calls)

    def _mark_computing(self) -> None:
        if not self.spec.sampling:
            with unrecorded(), suppress(OSError):
                self.spec.folder.model_ran.open("x").close()

    def _first_fired(self, rewrite: str, place: str) -> None:
        """The process may never report again, and this call has not been counted yet."""
        self._mark_computing()
        self._write(self.report() | {"fired": self.swaps.fired | {rewrite: {place: 1}}})

    def _backward(self, native: Any, tensors: Any, *args: Any, **kwargs: Any) -> Any:
        if self._thread.in_backward or in_backward() or self.swaps.paused:
            return native(tensors, *args, **kwargs)
        if self.calls and not self.steps:
            self.swapper.targets.look_up_all(patient=False)
        self.steps += 1
        keeps_graph = bool(kwargs.get("create_graph") or any(args[2:3]))
        self._tell("before_backward", _plain(tensors), keeps_graph=keeps_graph)
        self._thread.in_backward = True
        try:
            return native(tensors, *args, **kwargs)
        finally:
            self._thread.in_backward = False

    def _scale(self, native: Any, scaler: Any, outputs: Any) -> Any:
        if scaler.is_enabled():
            self._tell("before_scaling", _plain(outputs))
        return native(scaler, outputs)

    def _step(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        self._tell("before_step", optimizer)

    def _begin_capture(self, native: Any, /, *args: Any, **kwargs: Any) -> None:
        """An observer must neither wait for the device meanwhile, nor add kernels to the graph."""
        self.ops.stop()
        native(*args, **kwargs)
        self._capture = _Capture(self.calls)

    def _end_capture(self, native: Any, /, *args: Any, **kwargs: Any) -> None:
        capture, self._capture = self._capture, None
        native(*args, **kwargs)
        if capture and capture.calls_before < self.calls:
            self.note("cuda_graph")
            for model, weights in capture.new_models:
                self._tell("new_model", model, weights)
            self._tell("after_capture")

    def _join_group(self, native: Any, group: Any) -> None:
        native(group)
        if group is None:  # gloo's threads need the GIL to drop their last work
            time.sleep(0.1)
            return
        ranks.separate_output(self.spec.folder)
        self.rank, self.world = ranks.rank_and_world()
        self._write(self.report())

    def _report_error(self, native: Any, kind: Any, error: Any, trace: Any) -> None:
        self.error = traceback.format_exception_only(kind, error)[-1].strip()
        native(kind, error, trace)

    def _forked(self) -> None:
        self._path, self.in_use = self.spec.folder.new_file(REPORT), {}
        self.calls = self.steps = 0
        self.first_call = 0.0
        self.ops.stop()
        for swap in self.swaps.all:
            swap.fired.clear()
        self._tell("forked")

    def _exit(self) -> None:
        if os.getpid() != self._first_pid and not (self.calls or any(self.swaps.fired.values())):
            return  # a data loader's worker
        self.ops.stop()
        for observer in self._observers:
            observer.at_exit()
        self.swapper.check_graphs()
        self._write(report := self.report(ended=True))
        self.swapper.finish(trained=bool(report.get("trained")))


def _plain(value: Any) -> list[Tensor]:
    with modes_off():
        return [tensor for tensor in tensors_in(value) if is_plain(tensor)]

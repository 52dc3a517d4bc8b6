"""The one tap on the user's process: it hears what the script does, and tells the observers."""

import inspect
import json
import os
import threading
import time
import traceback
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext, suppress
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
        self._observers: list[Observer] = []
        self._around: list[Observer] = []
        self._notes: dict[Note, None] = {}
        self._error: str | None = None
        self._rank, self._world = ranks.rank_and_world()
        self._path, self._first_pid = spec.folder.new_file(REPORT), os.getpid()
        self._undo: list[Undo] = []

    def install(self, observers: Sequence[type[Observer]]) -> None:
        self._undo = [
            patch("torch.nn:Module.__call__", self._call),
            patch("torch.autograd:backward", self._backward),
            patch("torch.amp:GradScaler.scale", self._scale),
            patch("sys:excepthook", self._report_error),
            register_optimizer_step_pre_hook(self._step).remove,
        ]
        if torch.distributed.is_available():
            group = "torch.distributed.distributed_c10d:_update_default_pg"
            self._undo.append(patch(group, self._join_group))
        if self.swaps.all or (self.spec.sampling and self.spec.sampling.wanted):
            self._undo.append(patch("torch.nn:Module.__init__", intercept_methods(self._method)))
        patch("torch:compile", self._compile_nothing)
        os.register_at_fork(after_in_child=self._forked)
        assert ReadRecorder.current
        ReadRecorder.current.at_exit.append(self._exit)
        self.swapper.install(self._first_fired)
        self._observers = [kind(self) for kind in observers if kind.is_wanted(self.spec)]
        self._around = [
            one for one in self._observers if type(one).around_call is not Observer.around_call
        ]

    def remove(self) -> None:
        """No more events are sent."""
        while self._undo:
            self._undo.pop()()
        self._observers = []
        self.ops.stop()

    def note(self, code: str, *values: str) -> None:
        """A warning for the verdict. `report/run_notes.py` has the codes."""
        self._notes[Note(code, values)] = None

    def report(self, *, ended: bool = False) -> dict[str, Any]:
        """All that the tap and the observers know of this process."""
        found: dict[str, Any] = {}
        with unrecorded(), modes_off(), untraced():
            for observer in self._observers:
                found |= observer.report(ended=ended)
        notes = [*self.swaps.notes, *self._notes]
        return found | {
            "pid": os.getpid(),
            "rank": self._rank,
            "world": self._world,
            "calls": self.calls,
            "steps": self.steps,
            "first_call": self.first_call,
            "ended": ended,
            "error": self._error,
            "fired": self.swaps.fired,
            "notes": [vars(note) for note in notes],
        }

    def _write(self, report: dict[str, Any]) -> None:
        if not self.spec.sampling:
            with unrecorded(), suppress(FileNotFoundError):  # the run has ended
                self._path.with_suffix(".tmp").write_text(json.dumps(report))
                self._path.with_suffix(".tmp").replace(self._path)

    @contextmanager
    def _observing(self) -> Iterator[list[Observer]]:
        began = time.perf_counter()
        with modes_off(), untraced():
            yield self._observers
        self.own_seconds += time.perf_counter() - began

    def _call(self, native: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if self.swaps.paused:
            return native(module, *args, **kwargs)
        thread, swapper = self._thread, self.swapper
        inside = thread.in_model or (not thread.in_method and active() is not None)
        if inside or swapper.in_stand_in or not self._models.is_model(module):
            return swapper.call_layer(native, module, args, kwargs, in_a_model=inside)
        thread.in_model = True
        try:
            # A checkpointed block that is computed again, and a replica, are no new calls.
            if in_backward() or is_replica(module):
                return swapper.call_unobserved(native, module, args, kwargs)
            return self._call_model(native, module, args, kwargs)
        finally:
            thread.in_model = False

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
            if self.spec.sampling and has_tensors and computes_outputs(original):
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
        known = self._models.find(called) if self.calls else None
        model, part, name = known or self._add_model(called)
        module = self.swapper.ready(called, model)
        self.calls += 1
        self.in_use[model] = None
        if ReadRecorder.current:
            ReadRecorder.current.downloading = False
        with self._observing() as observers:
            call = Call(module, model, part, name, args, kwargs, _plain((args, kwargs)), method)
            for observer in observers:
                observer.before_call(call)
        forward = partial(self.swapper.call_model, native, module)
        compute: Callable[[], Any] = partial(self._runtime.run, module, forward, args, kwargs)
        for observer in reversed(self._around):
            compute = partial(observer.around_call, call, compute)
        returned = compute()
        with self._observing() as observers:
            outputs = _plain(returned)
            for observer in observers:
                observer.after_call(call, outputs)
            if self.calls.bit_count() == 1:
                self._write(self.report())
        return returned

    def _add_model(self, called: nn.Module) -> tuple[nn.Module, str, str]:
        if not self.calls:
            self.first_call, (self._rank, self._world) = time.time(), ranks.rank_and_world()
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
        with self._observing() as observers:
            self._runtime.prepare(model, is_called_whole=written is called)
            for observer in observers:
                observer.new_model(model, weights)
        self.in_use = {}
        found = self._models.find(called)
        assert found
        return found

    @property
    def shows_layers(self) -> bool:
        """Whether the arm's runtime still calls a model's modules one by one."""
        return self._runtime.shows_layers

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
        with self._observing() as observers:
            roots, keeps_graph = _plain(tensors), bool(kwargs.get("create_graph") or any(args[2:3]))
            for observer in observers:
                observer.before_backward(roots, keeps_graph=keeps_graph)
        self._thread.in_backward = True
        try:
            return native(tensors, *args, **kwargs)
        finally:
            self._thread.in_backward = False

    def _scale(self, native: Any, scaler: Any, outputs: Any) -> Any:
        if scaler.is_enabled():
            with self._observing() as observers:
                for observer in observers:
                    observer.before_scaling(_plain(outputs))
        return native(scaler, outputs)

    def _step(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        with self._observing() as observers:
            for observer in observers:
                observer.before_step(optimizer)

    def _join_group(self, native: Any, group: Any) -> None:
        native(group)
        if group is None:  # gloo's threads need the GIL to drop their last work
            time.sleep(0.1)
            return
        ranks.separate_output(self.spec.folder)
        self._rank, self._world = ranks.rank_and_world()
        self._write(self.report())

    def _compile_nothing(self, native: Any, /, model: Any = None, **options: Any) -> Any:
        """A module still gets its wrapper, since the keys of its state dict depend on that."""
        if options.get("disable"):
            return native(model, **options)
        if model is None:
            return partial(self._compile_nothing, native, **options)
        self.note("compile_off")
        return torch.compiler.disable(model) if isinstance(model, nn.Module) else model

    def _report_error(self, native: Any, kind: Any, error: Any, trace: Any) -> None:
        self._error = traceback.format_exception_only(kind, error)[-1].strip()
        native(kind, error, trace)

    def _forked(self) -> None:
        self._path, self.in_use = self.spec.folder.new_file(REPORT), {}
        self.calls = self.steps = 0
        self.first_call = 0.0
        self.ops.stop()
        for swap in self.swaps.all:
            swap.fired.clear()
        for observer in self._observers:
            observer.forked()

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
    return list(filter(is_plain, tensors_in(value)))

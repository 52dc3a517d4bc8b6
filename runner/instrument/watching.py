"""Following one process's forward and backward passes, and reporting on them."""

import os
import resource
import sys
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import _get_current_function_mode_stack

from runner.analysis.numerics.state import weights_fingerprint
from runner.cache.fingerprints import fingerprint
from runner.cache.recording import unrecorded
from runner.instrument.observers.divergence import Health
from runner.instrument.observers.losses import LossValues
from runner.instrument.observers.sources import changed_files_loaded, untracked_files_read
from runner.instrument.observers.traces import Digest, ItemHashes, OpTrace
from runner.instrument.ranks import rank_and_world
from runner.instrument.spec import RunSpec
from runner.rewriting.in_force import inside_the_model
from runner.rewriting.swaps import Swaps
from runner.store.results import Usage
from runner.tasks.command.details import REPORT, Observed, ProcessReport

FIRST_STEPS = 3
_MODELS_HASHED = 8


class Watch:
    def __init__(self, spec: RunSpec, swaps: Swaps) -> None:
        self._spec, self._swaps = spec, swaps
        self._path, self.pid = spec.folder.new_file(REPORT), os.getpid()
        self.health, self.losses = Health(), LossValues()
        self.calls = self.steps = 0
        self.first_call = self._seconds = 0.0
        self._rank, self._world = rank_and_world()
        self.warnings: dict[str, None] = {}
        self.error: str | None = None
        self.start = Digest()
        self._ops, self._items = Digest(), ItemHashes()
        self._modes: set[tuple[bool, bool]] = set()
        self._step_trace: OpTrace | None = None
        self._in_use: dict[nn.Module, None] = {}
        """The models that were called since a new one last appeared."""
        self._numbers: weakref.WeakKeyDictionary[nn.Module, int] = weakref.WeakKeyDictionary()
        self._weights: list[list[str]] = []
        """The fingerprints of the first few models, at their first call and when last seen."""
        self._first_models: dict[str, str] = {}
        self._evaluated = False

    @contextmanager
    def bookkeeping(self) -> Iterator[None]:
        began, trace = time.perf_counter(), torch._C._get_tracing_state()
        torch._C._set_tracing_state(None)  # type: ignore[attr-defined]
        try:
            with torch._C.DisableTorchFunction():
                yield
        finally:
            torch._C._set_tracing_state(trace)  # type: ignore[attr-defined]
        self._seconds += time.perf_counter() - began

    def new_model(self, model: nn.Module, before_swaps: set[Tensor]) -> None:
        if not self.first_call:
            self.first_call, (self._rank, self._world) = time.time(), rank_and_world()
            self._first_models = {
                "initial": weights_fingerprint(before_swaps),
                "random": fingerprint(torch.get_rng_state().numpy().tobytes()),
            }
            self.start.add(self._first_models)
        self._hash_weights()
        self.health.new_model(model, list(self._in_use))
        self._in_use = {model: None}
        if len(self._weights) < _MODELS_HASHED:
            self._numbers[model] = len(self._weights)
            self._weights.append([weights_fingerprint(model)] * 2)

    def before_model(self, model: nn.Module, inputs: Sequence[Tensor]) -> None:
        self.calls += 1
        self._in_use[model] = None
        self.losses.before_model()
        data = [tensor for tensor in inputs if not tensor.requires_grad]
        if torch.is_grad_enabled() and self.steps < FIRST_STEPS:
            self.start.add_tensors(data)
        if self.calls.bit_count() == 1 and self._numbers.get(model) == 0:
            self._ops.add_tensors(data)
        if not (torch.is_grad_enabled() and self.steps) and self._numbers.get(model) == 0:
            self._items.add(data)
        self._evaluated |= bool(self.steps) and not torch.is_grad_enabled()

    def tracing(self, model: nn.Module) -> AbstractContextManager[Any]:
        """All of the first steps is traced, and then one forward pass in each mode."""
        if torch._C._get_tracing_state():  # jit.trace compares two passes, down to their frames
            return nullcontext()
        modes = _get_current_function_mode_stack()
        wanted = torch.is_grad_enabled() and self.steps < FIRST_STEPS - 1
        if wanted and not modes and not (self._step_trace and self._step_trace.is_full):
            self._step_trace = self._step_trace or OpTrace(self._ops, 3, self._note_unswapped)
            self._step_trace.__enter__()
        elif self._step_trace and (not wanted or self._step_trace.is_full):
            self._stop_tracing()
        mode = model.training, torch.is_grad_enabled()
        if mode in self._modes:
            return nullcontext()
        self._modes.add(mode)
        return OpTrace(self._ops, 17)

    def _stop_tracing(self) -> None:
        if self._step_trace and _get_current_function_mode_stack() == [self._step_trace]:
            self._step_trace.__exit__(None, None, None)

    def after_model(self, model: nn.Module, outputs: Sequence[Tensor]) -> None:
        self.losses.after_model(outputs)
        self.health.forward(outputs, training=torch.is_grad_enabled() and model.training)
        if self.calls.bit_count() == 1:
            self.write()

    def backward(self, roots: Sequence[Tensor]) -> None:
        self.steps += 1
        self.losses.before_backward(roots)
        self.health.backward(roots)
        if self.steps == FIRST_STEPS:
            self._first_models["early"] = fingerprint(list(map(weights_fingerprint, self._in_use)))

    def optimizer_step(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        for group in optimizer.param_groups:
            self._ops.add(
                [value for value in group.values() if isinstance(value, int | float | tuple)]
            )

    def forked(self) -> None:
        self._path, self.pid = self._spec.folder.new_file(REPORT), os.getpid()
        self.calls = self.steps = 0
        self.first_call, self._in_use, self.health = 0.0, {}, Health()
        self._weights, self._numbers = [], weakref.WeakKeyDictionary()
        for swap in self._swaps.all:
            swap.fired.clear()
        self._stop_tracing()

    @property
    def models(self) -> list[nn.Module]:
        return list(self._in_use)

    def trained(self) -> bool:
        return any(first != last for first, last in self._weights)

    def write(self, *, ended: bool = False, firing: tuple[str, str] | None = None) -> None:
        """`firing` is a rewrite and a place whose first call has not been counted yet."""
        with unrecorded(), torch._C.DisableTorchFunction():
            diverged = None
            if ended:
                with suppress(RuntimeError):  # a device that has failed cannot be asked
                    self._hash_weights()
                    diverged = self.health.diverged(list(self._in_use))
            observed = self._observed(diverged, ended=ended)
            report = ProcessReport(
                pid=self.pid,
                rank=self._rank,
                world=self._world,
                calls=self.calls,
                first_call=self.first_call,
                ended=ended,
                fired=self._swaps.fired | ({firing[0]: {firing[1]: 1}} if firing else {}),
                warnings=[*self._swaps.missed, *self.warnings],
                initial_weights=self._first_models.get("initial"),
                observed=observed,
                usage=self._usage(ended=ended),
                error=self.error,
            )
            with suppress(FileNotFoundError):  # the run has ended
                self._path.with_suffix(".tmp").write_text(report.model_dump_json())
                self._path.with_suffix(".tmp").replace(self._path)

    def joined_group(self) -> None:
        self._rank, self._world = rank_and_world()
        self.write()

    def _observed(self, diverged: str | None, *, ended: bool) -> Observed:
        loaded = changed_files_loaded(self._spec) if ended or self.calls == 1 else []
        self.warnings.update(dict.fromkeys(untracked_files_read(self._spec) if ended else ()))
        return Observed(
            random_state=self._first_models.get("random"),
            start=str(self.start),
            ops=fingerprint([str(self._ops), self.calls, self.steps]),
            early_weights=self._first_models.get("early"),
            final_weights=fingerprint([last for _, last in self._weights]),
            trained=self.trained(),
            steps=self.steps,
            items=self._items.settle() if ended and not self.error else [],
            diverged=diverged,
            rewrite_may_score=self.losses.may_score(evaluated_without_gradients=self._evaluated),
            changed_files_loaded=loaded,
        )

    def _usage(self, *, ended: bool) -> Usage:
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
        dispatching = self._swaps.ops * _seconds_to_dispatch() if ended and self.calls else 0
        return Usage(
            peak_bytes=peak * (1 if sys.platform == "darwin" else 1024),
            peak_gpu_bytes=sum(map(torch.cuda.max_memory_allocated, gpus)),
            overhead_seconds=self._seconds + dispatching,
        )

    def _hash_weights(self) -> None:
        for model in self._in_use:
            if model in self._numbers:
                self._weights[self._numbers[model]][1] = weights_fingerprint(model)

    def _note_unswapped(self, function: Callable[..., Any], values: Sequence[Any]) -> None:
        outside = not (inside_the_model() or self._swaps.paused)
        for swap in self._swaps.by_function.get(function, ()) if outside else ():
            if any(isinstance(value, Tensor) and value.grad_fn for value in values):
                self._swaps.note_missed(
                    f"{swap.rewrite.target} is also called in training outside every module's "
                    "forward, as in a loss or a training step. It is not swapped there."
                )


def _seconds_to_dispatch() -> float:
    """What it costs to pass one op through `Swaps`, measured here."""
    tensor, times = torch.zeros(1), []
    for mode in (nullcontext(), Swaps(())):
        with torch._C._EnableTorchFunction(), mode:
            began = time.perf_counter()
            for _ in range(100):
                tensor.neg()
            times.append(time.perf_counter() - began)
    return max(times[1] - times[0], 0) / 100

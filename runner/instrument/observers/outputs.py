"""What a process does besides, when its run is an evaluation."""

import itertools
import os
import time
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from runner.analysis.numerics.difference import ROOT
from runner.analysis.outputs.recorder import OutputRecorder
from runner.cache.recording import unrecorded
from runner.cache.run_folder import append_line
from runner.instrument.observers.prediction_detection import Uses
from runner.instrument.observers.random_draws import Draws
from runner.instrument.spec import RunSpec
from runner.tasks.command.soundness import TRAINS

_SECONDS_A_LINE = 15


class Evaluating:
    def __init__(self, spec: RunSpec) -> None:
        self._spec, self.draws = spec, Draws(spec)
        self._recorder: OutputRecorder | None = None
        self._uses = Uses(self._note_uses)
        self._next_line = time.monotonic() + _SECONDS_A_LINE
        self._pending: tuple[int, str, dict[str, torch.Tensor]] | None = None
        self._owners: WeakKeyDictionary[nn.Module, int] = WeakKeyDictionary()
        self._numbers = itertools.count()

    def install(self) -> None:
        self.draws.install()
        register_optimizer_step_pre_hook(self._refuse_training)

    def name_of(self, whole: nn.Module, place: str) -> str:
        """The same in both arms, for a model or a part of one that the code calls by itself."""
        if whole not in self._owners:
            self._owners[whole] = next(self._numbers)
            self.draws.new_model(whole)
        part = "" if place == ROOT else f".{place}"
        return f"{self._owners[whole]} {type(whole).__name__}{part}"

    def forward(
        self,
        name: str,
        model: nn.Module,
        compute: Callable[[], Any],
        args: Any,
        kwargs: Any,
        *,
        layers: bool,
    ) -> Any:
        if torch._C._get_tracing_state() or torch.compiler.is_exporting():
            return compute()
        if not (self._recorder and self._recorder.pid == os.getpid()):
            assert self._spec.outputs_to
            with unrecorded():
                self._recorder = OutputRecorder(self._spec.outputs_to, self._spec.class_axis)
        recorder = self._recorder
        with self.draws.in_a_model():
            returned, outputs = recorder.call(name, model, compute, args, kwargs, layers=layers)
        if time.monotonic() > self._next_line:
            self._next_line = time.monotonic() + _SECONDS_A_LINE
            with unrecorded():
                line = f"{self._spec.label}: {recorder.items:,} items so far"
                append_line(self._spec.folder.notes, line)
        self._pending = recorder.calls - 1, name, outputs
        return returned

    def before_model(self, args: Any, kwargs: Any) -> None:
        self._pending = None
        self._uses.before_model((args, kwargs))

    def after_model(self) -> None:
        """Called once nothing else of ours will look at the outputs."""
        if pending := self._pending:
            self._pending = None
            self._uses.after_model(*pending)

    def end(self) -> None:
        self._uses.stop()
        self.draws.check()

    def _refuse_training(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        trained = {weight for group in optimizer.param_groups for weight in group["params"]}
        if any(not trained.isdisjoint(model.parameters()) for model in self._owners):
            self._spec.refuse(TRAINS)

    def _note_uses(self) -> None:
        if self._recorder and self._recorder.pid == os.getpid():
            self._recorder.note_uses(self._uses.found, self._uses.warm_up or 0)

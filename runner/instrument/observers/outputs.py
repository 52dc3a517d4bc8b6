"""Recording what an evaluation's models give for each test item, and how the script uses that."""

import os
import time
from collections.abc import Callable, Sequence
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn

from runner.analysis.outputs.module_recorder import ModuleRecorder
from runner.analysis.outputs.record import mark_incomplete
from runner.analysis.report.run_notes import worded
from runner.analysis.tensors.torch_internals import is_making_a_graph
from runner.cache.recording import unrecorded
from runner.cache.run_folder import append_line
from runner.instrument.deployed.hooks import within_a_model
from runner.instrument.events import Call, Observer
from runner.instrument.models import is_calibrating
from runner.instrument.prediction_detection import PredictionDetector
from runner.instrument.spec import RunSpec, trains_its_model

_SECONDS_A_LINE = 15


class Outputs(Observer):
    @classmethod
    def is_wanted(cls, spec: RunSpec) -> bool:
        return spec.evaluation is not None

    def start(self) -> None:
        self._recorder: ModuleRecorder | None = None
        self._detector = PredictionDetector(self.tap.ops, self._note_uses)
        self._next_line = time.monotonic() + _SECONDS_A_LINE
        self._recorded: tuple[int, str, dict[str, Tensor]] | None = None
        self._models: WeakSet[nn.Module] = WeakSet()

    def new_model(self, model: nn.Module, weights_before_swaps: set[Tensor]) -> None:
        self._models.add(model)

    def before_call(self, call: Call) -> None:
        self._recorded = None
        self._detector.before_model((call.args, call.kwargs))

    def around_call(self, call: Call, compute: Callable[[], Any]) -> Any:
        with within_a_model():
            is_scored = not (is_making_a_graph() or is_calibrating(call.model))
            return self._record(call, compute) if is_scored else compute()

    def _record(self, call: Call, compute: Callable[[], Any]) -> Any:
        evaluation = self.spec.evaluation
        assert evaluation
        if not (self._recorder and self._recorder.pid == os.getpid()):
            with unrecorded():
                self._recorder = ModuleRecorder(evaluation.outputs_to, evaluation.class_axis)
                self._note_uses()
        recorder = self._recorder
        layers = self.tap.shows_layers and not call.is_split
        returned, outputs = recorder.call(
            call.name,
            call.module,
            compute,
            call.args,
            call.kwargs,
            layers=layers,
            inside=self.tap.look_inside,
        )
        if time.monotonic() > self._next_line:
            self._next_line = time.monotonic() + _SECONDS_A_LINE
            with unrecorded():
                line = worded("items_so_far", evaluation.label, f"{recorder.items:,}")
                append_line(self.spec.folder.notes, line)
        self._recorded = recorder.calls - 1, call.name, outputs
        return returned

    def after_call(self, call: Call, outputs: Sequence[Tensor]) -> None:
        if recorded := self._recorded:
            self._recorded = None
            self._detector.after_model(*recorded)

    def after_capture(self) -> None:
        assert self.spec.evaluation
        with unrecorded():
            mark_incomplete(self.spec.evaluation.outputs_to)

    def before_step(self, optimizer: torch.optim.Optimizer) -> None:
        trained = {weight for group in optimizer.param_groups for weight in group["params"]}
        if any(not trained.isdisjoint(model.parameters()) for model in self._models):
            self.spec.refuse(trains_its_model())

    def _note_uses(self) -> None:
        if self._recorder and self._recorder.pid == os.getpid():
            self._recorder.note_uses(self._detector.found, self._detector.warm_up or 0)

"""Recording what a run's models give for each test item. Needs torch."""

import os
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import astuple
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from ..numerics.layers import watching
from ..tensors.torch_internals import modes_off
from .batches import Inputs, SplitCall, is_decoder, outputs_of, split
from .predictions import Predictor, predictors
from .record import SUFFIX, USES, WARM_UP, RecordedCall, RecordWriter

_MODELS_WATCHED = 4


class OutputRecorder:
    """For one process. Each model's layers are watched on its first call."""

    def __init__(self, folder: Path, class_axis: int | str | None = None) -> None:
        self.pid, self.calls, self.items = os.getpid(), 0, 0
        self._writer = RecordWriter(folder / f"{time.time_ns()}-{self.pid}{SUFFIX}")
        self._class_axis, self._lock = class_axis, threading.Lock()
        self._used: Mapping[str, Mapping[str, Predictor]] = {}
        self._last: tuple[str, Inputs] | None = None
        self._watched: set[str] = set()
        self._watched_batch = self._warm_up = 0

    def call(
        self,
        name: str,
        model: nn.Module,
        compute: Callable[[], Any],
        args: Any,
        kwargs: Any,
        *,
        layers: bool = True,
    ) -> tuple[Any, dict[str, Tensor]]:
        """What `compute` returns, and the tensors in that. It calls the model on these inputs."""
        with modes_off():
            inputs = Inputs.of(model, args, kwargs)
        watched = name not in self._watched and len(self._watched) < _MODELS_WATCHED
        with ExitStack() as stack:
            activations = stack.enter_context(watching(model)) if watched and layers else {}
            returned = compute()
        with self._lock, modes_off():
            outputs = outputs_of(returned)
            continues = bool(
                self._last and self._last[0] == name and inputs.continues(self._last[1])
            )
            items = split(
                inputs, outputs, continues=continues, is_decoder=is_decoder(model, inputs)
            )
            self._last = name, inputs
            self.add(name, items, continues=continues)
            if watched:
                if not self._watched:
                    self._watched_batch = hash(tuple(items.keys))
                self._watched.add(name)
                sketches = {n: (s.count, s.values.numpy()) for n, s in activations.items()}
                self._writer.add_layers(name, self._watched_batch, sketches)
        return returned, outputs

    def add(self, name: str, items: SplitCall, *, continues: bool = False) -> None:
        chosen, _ = predictors(items.outputs[0], self._used.get(name, {}), self._class_axis)
        call = RecordedCall(self.calls, name, continues, items.keys, items.tokens)
        self._writer.add(call, items.outputs, chosen)
        self.calls += 1
        self.items += 0 if continues else len(items.keys)

    def note_uses(self, used: Mapping[str, Mapping[str, Predictor]], warm_up: int) -> None:
        with self._lock:
            if warm_up > self._warm_up:  # its inputs may be any dummy
                self._watched.clear()
            self._used, self._warm_up = used, warm_up
            plain = {
                model: {n: astuple(use) for n, use in own.items()} for model, own in used.items()
            }
            self._writer.note(USES, plain)
            self._writer.note(WARM_UP, warm_up)

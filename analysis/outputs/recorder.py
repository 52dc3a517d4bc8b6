"""Recording what a process's models are given and give, for each test item. Needs only NumPy."""

import os
import threading
import time
from collections.abc import Mapping
from pathlib import Path

from ..tensors.distances import Array
from .batches import Inputs, SplitCall, split
from .predictions import Predictor, predictors
from .record import SUFFIX, RecordedCall, RecordWriter


class Recorder:
    def __init__(self, folder: Path, class_axis: int | str | None = None) -> None:
        self.pid, self.calls, self.items = os.getpid(), 0, 0
        self.writer = RecordWriter(folder / f"{time.time_ns()}-{self.pid}{SUFFIX}")
        self._class_axis, self._lock = class_axis, threading.RLock()
        self._used: Mapping[str, Mapping[str, Predictor]] = {}
        self._last: tuple[str, Inputs] | None = None

    def add(
        self, name: str, inputs: Inputs, outputs: Mapping[str, Array], *, anew: bool
    ) -> SplitCall:
        """With `anew`, the calls so far may have been a warm-up."""
        with self._lock:
            last, self._last = self._last, (name, inputs)
            continues = bool(last and last[0] == name and inputs.continues(last[1]))
            items = split(inputs, outputs, continues=continues)
            chosen, _ = predictors(items.outputs[0], self._used.get(name, {}), self._class_axis)
            call = RecordedCall(self.calls, name, continues, items.keys, items.tokens)
            self.writer.add(call, items.outputs, chosen)
            if not continues:
                self.writer.add_inputs(call, items.inputs, anew=anew)
                self.items += len(items.keys)
            self.calls += 1
        return items

"""Recording the calls of torch modules, with their layers' outputs on the first batch."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import asdict, astuple
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from ..numerics.layers import watching
from ..tensors.torch_internals import modes_off
from .inside import Inside
from .predictions import Predictor
from .record import INSIDE, USES, WARM_UP
from .recorder import Recorder
from .torch_calls import as_arrays, inputs_of, outputs_of

_MODELS_WATCHED, _LONGEST_WARM_UP = 4, 12


class ModuleRecorder(Recorder):
    def __init__(self, folder: Path, class_axis: int | str | None = None) -> None:
        super().__init__(folder, class_axis)
        self._watched: set[str] = set()
        self._watched_batch = self._warm_up = 0
        self._are_used = False

    def call(
        self,
        name: str,
        model: nn.Module,
        compute: Callable[[], Any],
        args: Any,
        kwargs: Any,
        *,
        layers: bool = True,
        inside: Callable[[], Inside | None] = lambda: None,
    ) -> tuple[Any, dict[str, Tensor]]:
        """What `compute` returns, and the tensors in that. It calls the model on these inputs.

        Without `layers`, they are asked of `inside`.
        """
        with modes_off():
            inputs = inputs_of(model, args, kwargs)
        watched = name not in self._watched and len(self._watched) < _MODELS_WATCHED
        with ExitStack() as stack:
            activations = stack.enter_context(watching(model)) if watched and layers else {}
            returned = compute()
        found = inside() if watched and not layers else None
        with self._lock, modes_off():
            outputs = outputs_of(returned)
            anew = not self._are_used and self.calls < _LONGEST_WARM_UP
            items = self.add(name, inputs, as_arrays(outputs), anew=anew)
            if watched:
                if not self._watched:
                    self._watched_batch = hash(tuple(items.keys))
                self._watched.add(name)
                sketches = {n: (s.count, s.values.numpy()) for n, s in activations.items()}
                self.writer.add_layers(name, self._watched_batch, sketches)
            if found:
                self.writer.note(f"{INSIDE} {name}", asdict(found))
        return returned, outputs

    def note_uses(self, used: Mapping[str, Mapping[str, Predictor]], warm_up: int) -> None:
        with self._lock:
            if warm_up > self._warm_up:  # its inputs may be any dummy
                self._watched.clear()
            self._used, self._warm_up, self._are_used = used, warm_up, bool(used or warm_up)
            plain = {
                model: {n: astuple(use) for n, use in own.items()} for model, own in used.items()
            }
            self.writer.note(USES, plain)
            self.writer.note(WARM_UP, warm_up)

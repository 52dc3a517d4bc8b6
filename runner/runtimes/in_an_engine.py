"""The runtimes that put an engine in the model's place: from the model, or from a file."""

import inspect
from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any
from weakref import WeakKeyDictionary

from torch import nn

from runner.analysis.errors import InputError, listed
from runner.analysis.notes import Note
from runner.analysis.numerics.state import random_state_kept
from runner.analysis.outputs.inside import Inside
from runner.analysis.tensors.torch_internals import version_of
from runner.analysis.tensors.walking import tensors_by_name
from runner.cache.recording import unrecorded
from runner.runtimes.exporting import Form, TorchCall
from runner.runtimes.inside.items import Items
from runner.runtimes.inside.looking import Look
from runner.runtimes.interface import Engine, Forward, Runtime
from runner.runtimes.stand_in import StandIn

_MOST_EXPORTS = 8


class InAnEngine(Runtime):
    def __init__(self) -> None:
        self._notes: dict[Note, None] = {}

    @property
    def notes(self) -> Sequence[Note]:
        return list(self._notes)

    @abstractmethod
    def _stand_in(self, call: TorchCall) -> StandIn: ...

    def stand_in(self, call: TorchCall) -> StandIn:
        """One that takes this call."""
        found = self._stand_in(call)
        self._notes |= dict.fromkeys(found.engine.notes)
        return found

    def __call__(self, model: nn.Module, forward: Forward, args: Any, kwargs: Any) -> Any:
        stand_in = self.stand_in(call := TorchCall(model, forward, args, kwargs))
        outputs, returned = stand_in(call.inputs), stand_in.returned
        wanted = tensors_by_name(returned.empty, "output")
        if lacking := [name for name, x in wanted.items() if x.ndim and name not in outputs]:
            self._notes[Note("output_lacking", (stand_in.engine.name, listed(lacking, 3)))] = None
        return returned.filled([outputs.get(name) for name in wanted])

    def look_inside(self, model: nn.Module, forward: Forward, args: Any, kwargs: Any) -> Inside:
        call = TorchCall(model, forward, args, kwargs)
        with unrecorded(), random_state_kept():
            return Look(Items([call]), [self.stand_in(call)]).found


class Converted(InAnEngine):
    """It is converted again for other options or weights, or a size that the engine has fixed."""

    def __init__(self, convert: Callable[[TorchCall], Engine]) -> None:
        super().__init__()
        self._convert = convert
        self._made = WeakKeyDictionary[nn.Module, list[tuple[object, StandIn]]]()

    def _stand_in(self, call: TorchCall) -> StandIn:
        model, inputs = call.model, call.inputs
        versions = sum(version_of(w) for w in model.parameters() if not w.is_inference())
        dtypes = [x.dtype for x in inputs.values()]
        kind = Form.of((call.args, call.kwargs)), dtypes, model.training, versions
        made = self._made.setdefault(model, [])
        for own, stand_in in made:
            if own == kind and stand_in.takes(inputs):
                return stand_in
        if len(made) == _MOST_EXPORTS:
            raise InputError(
                f"No one export takes all the model's inputs: {_MOST_EXPORTS} have not covered "
                "their shapes and options. Pad the batches to one shape."
            )
        returned = Form.returned(call.result())
        with unrecorded(), random_state_kept():
            engine = self._convert(call)
        made.append((kind, StandIn(engine, returned, _sources(engine, list(inputs)), True)))
        return made[-1][1]


class OwnFile(InAnEngine):
    """Inputs and outputs are matched by name, or else in order."""

    def __init__(self, engine: Engine) -> None:
        super().__init__()
        self._engine = engine
        self._model: nn.Module | None = None
        self._by_names: dict[tuple[str, ...], StandIn] = {}

    def _stand_in(self, call: TorchCall) -> StandIn:
        self._model = call.model if self._model is None else self._model
        if call.model is not self._model:
            raise InputError(
                f"The code calls both {type(self._model).__name__} and {type(call.model).__name__}"
                ", and one file cannot stand for two models. Call them from the forward of one "
                "module."
            )
        if (names := tuple(call.inputs)) not in self._by_names:
            self._by_names[names] = self._matched(call).laid_out_for(call.inputs)
        found = self._by_names[names]
        for name in found.channels_last:
            self._notes[Note("channels_last", (self._engine.name, name))] = None
        if found.batch_size and not found.takes(call.inputs):
            self._notes[Note("batches_cut", (self._engine.name, str(found.batch_size)))] = None
        return found

    def _matched(self, call: TorchCall) -> StandIn:
        engine, given, returned = self._engine, list(call.inputs), Form.returned(call.result())
        if engine.has_input_names and engine.inputs.keys() <= set(given):
            return StandIn(engine, returned)
        by_keyword = bool(call.kwargs) and len(given) > 1
        if len(engine.inputs) != len(given) or (by_keyword and engine.has_input_names):
            raise InputError(
                f"{engine.name} has the inputs {', '.join(engine.inputs)}, but the model is given "
                f"{', '.join(given)}. Export it with those names."
            )
        declared = [
            name for name in inspect.signature(call.model.forward).parameters if name in given
        ]
        if not by_keyword or declared == given or len(declared) < len(given):
            return StandIn(engine, returned, _sources(engine, given))
        # The file has no names. It was exported in the order of this call, or of the signature.
        items = Items([call])

        def error(stand_in: StandIn) -> float:
            try:
                return items.compare([stand_in(call.inputs)]).size
            except InputError:
                return float("inf")

        return min(
            (StandIn(engine, returned, _sources(engine, o)) for o in (given, declared)), key=error
        )


def _sources(engine: Engine, given: Sequence[str]) -> dict[str, str]:
    if engine.has_input_names and engine.inputs.keys() <= set(given):
        return {}
    return dict(zip(engine.inputs, given, strict=True))

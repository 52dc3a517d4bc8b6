"""ONNX Runtime's own static quantizer, on the export of a model or on the user's float file."""

import fnmatch
import logging
import tempfile
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch

from runner.analysis.errors import InputError, one_line, suggest
from runner.analysis.notes import Note
from runner.analysis.tensors.distances import Array
from runner.cache.recording import unrecorded
from runner.cache.run_folder import shared_scratch
from runner.runtimes.exporting import TorchCall
from runner.runtimes.in_an_engine import InAnEngine
from runner.runtimes.interface import Engine, imported
from runner.runtimes.onnx_contents import PACKAGES
from runner.runtimes.onnx_engine import OnnxEngine
from runner.runtimes.onnx_graph import Node
from runner.runtimes.spec import RuntimeSpec
from runner.runtimes.stand_in import StandIn


class Int8(InAnEngine):
    def __init__(self, in_float: InAnEngine, spec: RuntimeSpec) -> None:
        super().__init__()
        self._in_float, self._spec = in_float, spec
        self._quantized: dict[Engine, Engine] = {}

    @property
    def notes(self) -> Sequence[Note]:
        return [*super().notes, *self._in_float.notes]

    def keep_float(self, names: Sequence[str]) -> None:
        """From now on, these are the places left in float."""
        self._spec = replace(self._spec, keep_float=tuple(names))
        self._quantized = {}

    def _stand_in(self, call: TorchCall) -> StandIn:
        plain = self._in_float.stand_in(call)
        if plain.engine not in self._quantized:
            with unrecorded():
                self._quantized[plain.engine] = self._quantize(plain, call)
        return replace(plain, engine=self._quantized[plain.engine])

    def _quantize(self, plain: StandIn, call: TorchCall) -> Engine:
        engine, onnx = plain.engine, imported("onnx", PACKAGES)
        assert engine.onnx_file
        model = onnx.load(engine.onnx_file, "protobuf")
        if any("QuantizeLinear" in node.op_type for node in model.graph.node):
            raise InputError(
                f"{engine.name} is quantized already. Run it with variant=onnxruntime."
            )
        nodes = [Node.of(node) for node in model.graph.node]
        for node, named in zip(model.graph.node, nodes, strict=True):
            node.name = named.name
        batches, items = self._batches(plain, call)
        remaining, quantization = iter(batches), imported("onnxruntime.quantization", PACKAGES)
        path = Path(tempfile.mkdtemp(dir=shared_scratch()), "int8.onnx")
        logging.disable(logging.WARNING)  # it warns through the root logger
        try:
            quantization.quantize_static(
                model,
                path,
                SimpleNamespace(get_next=lambda: next(remaining, None)),
                per_channel=self._spec.per_channel,
                nodes_to_exclude=_named(self._spec.keep_float, nodes),
            )
        except InputError:
            raise
        except Exception as error:
            raise InputError(
                f"ONNX Runtime cannot quantize {engine.name} ({one_line(error)})."
            ) from None
        finally:
            logging.disable(logging.NOTSET)
        found = OnnxEngine(path, "the int8 model", optimize=self._spec.optimize)
        found.float_file = engine.onnx_file
        command = self._spec.calibration
        note = (
            Note("calibrated_on", (str(items), command))
            if command
            else Note("calibrated_on_the_test", (str(items),))
        )
        found.notes = [*engine.notes, note]
        return found

    def _batches(self, plain: StandIn, call: TorchCall) -> tuple[list[Mapping[str, Array]], int]:
        """As the file takes them; and how many items they hold."""
        assert self._spec.calibration_file and isinstance(plain.engine, OnnxEngine)
        stored = defaultdict[tuple[str, str], dict[str, torch.Tensor]](dict)
        with np.load(self._spec.calibration_file) as file:
            for key in file:
                number, model, name = key.split(" ", 2)
                stored[number, model][name] = torch.from_numpy(file[key])
        kind, found, items = type(call.model).__name__, list[Mapping[str, Array]](), 0
        for (_, model), given in stored.items():
            if model == kind and given.keys() == call.inputs.keys():
                items += next((len(x) for x in given.values() if x.ndim), 1)
                found += [plain.engine.arrays(part) for part, _ in plain.parts(given)]
        if not found:
            raise InputError(
                f"No batch calibrates {kind} with the inputs {', '.join(call.inputs)}. Name a "
                "command that calls it so with variant.calibration."
            )
        return found, items


def _named(places: Sequence[str], nodes: Sequence[Node]) -> list[str]:
    """The nodes that these name: by their own names, or by a module that they are in."""
    found = []
    for place in places:
        own = [node.name for node in nodes if node.name == place] or [
            node.name
            for node in nodes
            if any(
                fnmatch.fnmatchcase(name, pattern)
                for name in (node.name, node.module)
                for pattern in (place, f"{place}.*")
            )
        ]
        if not own:
            known = {
                *(node.module for node in nodes if node.module),
                *(node.name for node in nodes),
            }
            raise InputError(
                f"variant.keep_float={place} names no module or node. {suggest(place, known)}"
            )
        found += own
    return found

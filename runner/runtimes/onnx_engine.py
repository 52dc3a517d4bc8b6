"""ONNX Runtime, on the CPU."""

import tempfile
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from runner.analysis.errors import InputError, one_line
from runner.analysis.notes import Note
from runner.analysis.tensors.distances import Array
from runner.cache.run_folder import shared_scratch
from runner.runtimes.export_failures import converting
from runner.runtimes.exporting import TorchCall, to_onnx
from runner.runtimes.interface import Engine, Tensors, imported
from runner.runtimes.onnx_contents import PACKAGES, SCOPES, has_float16, module_in
from runner.runtimes.onnx_graph import Graph, new_session

_DTYPES = {"float": "float32", "double": "float64"}


class OnnxEngine(Engine):
    """Its CPU kernels keep float16 values in float32, so such a file runs one node at a time."""

    title = "ONNX Runtime"

    def __init__(self, path: Path, name: str, *, optimize: bool, is_narrow: bool = False) -> None:
        self.onnx_file, self.name = path, name
        try:
            self._session = new_session(str(path), optimize=optimize)
        except InputError:
            raise
        except Exception as error:
            raise InputError(f"ONNX Runtime cannot load {name} ({one_line(error)}).") from None
        given = self._session.get_inputs()
        self.inputs = {x.name: [n if isinstance(n, int) else None for n in x.shape] for x in given}
        self.outputs = [one.name for one in self._session.get_outputs()]
        kinds = {x.name: x.type.removeprefix("tensor(").removesuffix(")") for x in given}
        self._dtypes = {name: _DTYPES.get(kind, kind) for name, kind in kinds.items()}
        self._graph = Graph.read(path) if is_narrow else None
        self.eps = torch.finfo(torch.float16).eps * is_narrow
        if self._graph and self._graph.has_inner_nodes:
            inner = f"the loops, branches or functions of {name}"
            self.notes = [Note("other_precision", (self.title, inner, "float16", "float32"))]

    def arrays(self, inputs: Tensors) -> dict[str, Array]:
        return {n: x.to(getattr(torch, self._dtypes[n])).numpy() for n, x in inputs.items()}

    def compute(self, inputs: Tensors) -> Sequence[Any]:
        if self._graph:
            return self._graph.outputs_for(self.arrays(inputs))
        return list(self._session.run(None, self.arrays(inputs)))


def load(path: str, optimize: bool = True, is_narrow: bool = False) -> OnnxEngine:
    return OnnxEngine(Path(path), Path(path).name, optimize=optimize, is_narrow=is_narrow)


def convert(call: TorchCall, *, optimize: bool = True) -> OnnxEngine:
    imported("onnxscript", PACKAGES)
    program, path = call.program(), Path(tempfile.mkdtemp(dir=shared_scratch()), "model.onnx")
    with converting(OnnxEngine.title, program):
        exported = to_onnx(program, list(call.inputs))
        name_by_modules(exported.model)
        exported.save(path)
    return OnnxEngine(path, Engine.name, optimize=optimize, is_narrow=has_float16(path))


def name_by_modules(model: Any) -> None:
    """As `encoder.0/Conv`. The exporter's own names change with the shapes that it is given."""
    counts = Counter[str]()
    for node in model.graph:
        of_sizes = (
            node.outputs[0].dtype is not None and not node.outputs[0].dtype.is_floating_point()
        )
        place = module_in(node.metadata_props.get(SCOPES, "")).removeprefix("model").lstrip(".")
        node.metadata_props.clear()  # they have this machine's paths, and our wrapper's name
        node.metadata_props[SCOPES] = repr([place, ""])
        counts[name := f"{place}/{node.op_type}{'_int' * of_sizes}"] += 1
        node.name = name + (f"_{counts[name]}" if counts[name] > 1 else "")

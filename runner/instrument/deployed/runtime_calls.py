"""Each runtime's own way to be called, as arrays with names; and the precision that it uses."""

import os
import sys
import tempfile
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from runner.analysis.notes import Note
from runner.analysis.tensors.distances import Array
from runner.cache.run_folder import shared_scratch
from runner.runtimes.openvino_contents import other_floats, port_name

TITLES = {"onnxruntime": "ONNX Runtime", "openvino": "OpenVINO", "executorch": "ExecuTorch"}
_ON_THE_CPU = "CPUExecutionProvider"
Arrays = dict[str, Array]


@dataclass(frozen=True)
class RuntimeCall:
    model: object
    """Equal for the calls of one model."""
    path: str | None
    inputs: Arrays
    outputs: Arrays
    again: Callable[[Arrays], Arrays]
    """Runs the model on other inputs."""


def seen(name: str, native: Any, args: Any, kwargs: Any, returned: Any) -> RuntimeCall:
    """Of a call that has returned. `name` is one of `patches.RUNTIME_CALLS`."""
    owner = args[0]
    if name.startswith("onnxruntime"):
        given = dict(zip(("output_names", "input_feed"), args[1:], strict=False)) | kwargs
        names = list(given["output_names"] or [one.name for one in owner.get_outputs()])
        declared = [one.name for one in owner.get_inputs()]
        return RuntimeCall(
            owner._model_path or id(owner),
            owner._model_path and os.fspath(owner._model_path),
            _arrays({name: given["input_feed"].get(name) for name in declared}),
            _arrays(dict(zip(names, returned, strict=True))),
            lambda feeds: _arrays(dict(zip(names, native(owner, names, feeds), strict=True))),
        )
    if name.startswith("openvino"):

        def values(ports: Any) -> Arrays:
            return _arrays({port_name(p, n): owner.get_tensor(p).data for n, p in enumerate(ports)})

        def again(feeds: Arrays) -> Arrays:
            native(owner, list(feeds.values()))
            return values(owner.model_outputs)

        inputs, outputs = values(owner.model_inputs), values(owner.model_outputs)
        return RuntimeCall((*inputs, *outputs), None, inputs, outputs, again)
    *method, tensors = (
        args[1:]
        if args[1:] and not isinstance(args[-1], str | bool)
        else (*args[1:], kwargs.get("inputs"))
    )
    tensors = tensors if isinstance(tensors, list | tuple) else [tensors]

    def execute(feeds: Arrays) -> Arrays:
        given = [sys.modules["torch"].from_numpy(x) for x in feeds.values()]
        return _numbered("output", native(owner, *method, given))

    return RuntimeCall(
        (id(owner), *method),
        None,
        _numbered("input", tensors),
        _numbered("output", returned),
        execute,
    )


def _numbered(kind: str, values: Any) -> Arrays:
    return _arrays({f"{kind} {number}": value for number, value in enumerate(values)})


def _arrays(values: Mapping[str, Any]) -> Arrays:
    """Copies of those that hold numbers."""
    found = Arrays()
    for name, value in values.items():
        with suppress(TypeError, ValueError, RuntimeError):
            value = value.detach() if hasattr(value, "detach") else value
            array = np.array(value.numpy() if hasattr(value, "numpy") else value)
            found |= {name: array} if array.dtype.kind in "biuf" else {}
    return found


def onnx_precision(session: Any, name: str) -> list[Note]:
    """Where the CPU lacks a float16 kernel, the graph that it runs has casts of its own."""
    runtime = sys.modules["onnxruntime"]
    if {*session.get_providers()} - {_ON_THE_CPU, "AzureExecutionProvider"}:
        return []
    with suppress(Exception), tempfile.TemporaryDirectory(dir=shared_scratch()) as folder:
        options = runtime.SessionOptions()
        options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.optimized_model_filepath, options.log_severity_level = f"{folder}/graph.onnx", 4
        options.add_session_config_entry(
            "session.optimized_model_external_initializers_file_name", "weights"
        )
        runtime.InferenceSession(
            session._model_path or session._model_bytes, options, [_ON_THE_CPU]
        )
        if b"InsertedPrecisionFreeCast" in Path(folder, "graph.onnx").read_bytes():
            return [Note("other_precision", (TITLES["onnxruntime"], name, "float16", "float32"))]
    return []


def openvino_precision(core: Any, model: Any, compiled: Any, name: str) -> list[Note]:
    """On some devices it computes in bfloat16 or float16 unless it is told otherwise."""
    with suppress(Exception):
        used = compiled.get_property("INFERENCE_PRECISION_HINT").get_type_name()
        used = {"f32": "float32", "f16": "float16", "bf16": "bfloat16"}[used]
        own = other_floats(
            core.read_model(model) if isinstance(model, str | os.PathLike) else model
        ) or ["float32"]
        return [
            Note("other_precision", (TITLES["openvino"], name, one, used))
            for one in own
            if one != used
        ]
    return []

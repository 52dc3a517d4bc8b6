"""ONNX Runtime, on a file that is exported from the model."""

import importlib
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from runner.analysis.errors import InputError, one_line
from runner.analysis.numerics.state import random_state_kept
from runner.analysis.tensors.torch_internals import version_of
from runner.cache.recording import unrecorded
from runner.cache.run_folder import shared_scratch
from runner.runtimes.exporting import Form, exporting, inputs_by_name, program_of, to_onnx
from runner.runtimes.interface import Forward, Runtime

_MOST_EXPORTS = 8
_DTYPES = {"float": "float32", "double": "float64"}


class Session:
    def __init__(self, path: Path | str, name: str, *, optimize: bool) -> None:
        runtime = imported("onnxruntime")
        runtime.disable_telemetry_events()
        options = runtime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 3
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        if not optimize:
            options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
        self._name = name
        try:
            self._session = runtime.InferenceSession(str(path), options, ["CPUExecutionProvider"])
        except Exception as error:
            raise InputError(f"ONNX Runtime cannot load {name} ({one_line(error)}).") from None
        self.inputs = {one.name: one for one in self._session.get_inputs()}
        self.outputs: list[str] = [one.name for one in self._session.get_outputs()]

    def takes(self, tensors: Mapping[str, Tensor]) -> bool:
        return all(
            size == actual or not isinstance(size, int)
            for name, one in self.inputs.items()
            for size, actual in zip(one.shape, tensors[name].shape, strict=False)
        )

    def run(self, tensors: Mapping[str, Tensor]) -> list[Tensor]:
        feeds = {}
        for name, one in self.inputs.items():
            kind = one.type.removeprefix("tensor(").removesuffix(")")
            feeds[name] = (
                tensors[name].to(getattr(torch, _DTYPES.get(kind, kind))).numpy(force=True)
            )
        try:
            return [torch.as_tensor(array) for array in self._session.run(None, feeds)]
        except Exception as error:
            shapes = ", ".join(str(array.shape) for array in feeds.values())
            reason = " ".join(str(error).split())[:400]
            raise InputError(
                f"ONNX Runtime cannot run {self._name} on {shapes}: {reason}"
            ) from None


class ExportedToOnnx(Runtime):
    """It is exported again for other options or weights, or a size that the file has fixed."""

    def __init__(self, *, optimize: bool) -> None:
        self._optimize = optimize
        self._files: WeakKeyDictionary[nn.Module, list[tuple[object, Session, Form]]] = (
            WeakKeyDictionary()
        )

    def __call__(self, model: nn.Module, forward: Forward, args: Any, kwargs: Any) -> Any:
        inputs = inputs_by_name(model, args, kwargs)
        versions = sum(version_of(w) for w in model.parameters() if not w.is_inference())
        kind = Form.of((args, kwargs)), [x.dtype for x in inputs.values()], model.training, versions
        files = self._files.setdefault(model, [])
        for own, session, returned in files:
            if own == kind and session.takes(inputs):
                return returned.filled(session.run(inputs))
        if len(files) == _MOST_EXPORTS:
            raise InputError(
                f"No one ONNX file takes all the model's inputs: {_MOST_EXPORTS} exports have not "
                "covered their shapes and options. Pad the batches to one shape."
            )
        imported("onnxscript")
        returned = Form.returned_by(forward, args, kwargs)
        with (
            unrecorded(),
            random_state_kept(),
            tempfile.TemporaryDirectory(dir=shared_scratch()) as folder,
        ):
            free = {name: range(x.ndim) for name, x in inputs.items()}
            program, path = program_of(model, forward, args, kwargs, free), Path(folder, "m.onnx")
            with exporting():
                to_onnx(program, list(inputs), f=path)
            session = Session(path, "the exported model", optimize=self._optimize)
        files.append((kind, session, returned))
        return returned.filled(session.run(inputs))


def imported(package: str) -> Any:
    try:
        with unrecorded():
            return importlib.import_module(package)
    except ImportError:
        raise InputError(
            f"ONNX needs {package} in the Python that runs the model: {sys.executable} -m pip "
            "install onnx onnxruntime onnxscript"
        ) from None

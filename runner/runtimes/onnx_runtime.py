"""An ONNX file in the model's place: one that is exported from it, or the user's own."""

import importlib
import inspect
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.utils._pytree import keystr, tree_flatten_with_path

from runner.analysis.errors import InputError
from runner.analysis.numerics.observe import describe
from runner.analysis.numerics.state import random_state_kept
from runner.cache.recording import unrecorded
from runner.cache.run_folder import shared_scratch
from runner.runtimes.interface import Forward, Runtime
from runner.runtimes.onnx_export import Form, export, refuse_objects

_MOST_EXPORTS = 8
_DTYPES = {"float": "float32", "double": "float64"}


class Session:
    def __init__(self, path: Path | str, name: str, *, optimize: bool) -> None:
        runtime = _imported("onnxruntime")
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
            raise InputError(f"ONNX Runtime cannot load {name} ({describe(error)}).") from None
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


@dataclass(frozen=True)
class _Template:
    """What PyTorch returns for one form of call."""

    form: Form
    names: list[str]
    like: list[Tensor]
    """Empty, with each tensor's dtype, device and number of axes."""

    @classmethod
    def by(cls, forward: Forward, args: Any, kwargs: Any) -> "_Template":
        with random_state_kept(), torch.no_grad():
            returned = forward(*args, **kwargs)
        form, tensors = Form.of(returned)
        if not tensors:
            kind = type(returned).__name__
            raise InputError(f"The model returns a {kind}, which cannot be rebuilt from tensors.")
        return cls(form, list(_by_name(returned)), [x.new_empty([0] * x.ndim) for x in tensors])

    def filled(self, tensors: Sequence[Tensor | None]) -> Any:
        pairs = zip(tensors, self.like, strict=True)
        return self.form.filled([None if x is None else x.to(like) for x, like in pairs])


class ExportedToOnnx(Runtime):
    """It is exported again for other options or weights, or a size that the file has fixed."""

    def __init__(self, *, optimize: bool) -> None:
        self._optimize = optimize
        self._files: WeakKeyDictionary[nn.Module, list[tuple[object, Session, _Template]]] = (
            WeakKeyDictionary()
        )

    def __call__(self, model: nn.Module, forward: Forward, args: Any, kwargs: Any) -> Any:
        refuse_objects(args, kwargs)
        arguments, tensors = Form.of((args, dict(sorted(kwargs.items()))))
        versions = sum(w._version for w in model.parameters() if not w.is_inference())
        kind = arguments, [(x.dtype, x.ndim) for x in tensors], model.training, versions
        inputs = {f"input{number}": x for number, x in enumerate(tensors)}
        files = self._files.setdefault(model, [])
        for own, session, returned in files:
            if own == kind and session.takes(inputs):
                return returned.filled(session.run(inputs))
        if len(files) == _MOST_EXPORTS:
            raise InputError(
                f"No one ONNX file takes all the model's inputs: {_MOST_EXPORTS} exports have not "
                "covered their shapes and options. Pad the batches to one shape."
            )
        _imported("onnxscript")
        returned = _Template.by(forward, args, kwargs)
        with (
            unrecorded(),
            random_state_kept(),
            tempfile.TemporaryDirectory(dir=shared_scratch()) as folder,
        ):
            export(model, forward, arguments, tensors, path := Path(folder, "model.onnx"))
            session = Session(path, "the exported model", optimize=self._optimize)
        files.append((kind, session, returned))
        return returned.filled(session.run(inputs))


class OwnOnnxFile(Runtime):
    """Inputs and outputs are matched by name, or else in order."""

    def __init__(self, path: str, *, optimize: bool) -> None:
        self._path, self._optimize = path, optimize
        self._model: tuple[nn.Module, Session, _Template] | None = None

    def __call__(self, model: nn.Module, forward: Forward, args: Any, kwargs: Any) -> Any:
        if self._model is None:
            session = Session(self._path, Path(self._path).name, optimize=self._optimize)
            self._model = model, session, _Template.by(forward, args, kwargs)
        own, session, returned = self._model
        if model is not own:
            raise InputError(
                f"The code calls both {type(own).__name__} and {type(model).__name__}, and one "
                "ONNX file cannot stand for two models. Call them from the forward of one module."
            )
        refuse_objects(args, kwargs)
        given = dict(zip(inspect.signature(model.forward).parameters, args, strict=False))
        tensors = _by_name(given | kwargs if len(given) == len(args) else (args, kwargs))
        inputs = self._matched(list(session.inputs), tensors, bool(kwargs))
        outputs = dict(zip(session.outputs, session.run(inputs), strict=True))
        if not outputs.keys() <= set(returned.names):  # a loss is seldom exported
            names = [n for n, like in zip(returned.names, returned.like, strict=True) if like.ndim]
            names = returned.names if len(outputs) > len(names) else names
            outputs = dict(zip(names, outputs.values(), strict=False))
        return returned.filled([outputs.get(name) for name in returned.names])

    def _matched(
        self, wanted: Sequence[str], tensors: Mapping[str, Tensor], by_keyword: bool
    ) -> Mapping[str, Tensor]:
        if set(wanted) <= tensors.keys():
            return tensors
        if len(wanted) != len(tensors) or (by_keyword and len(wanted) > 1):
            raise InputError(
                f"{Path(self._path).name} has the inputs {', '.join(wanted)}, but the model is "
                f"given {', '.join(tensors)}. Export it with those as its input_names."
            )
        return dict(zip(wanted, tensors.values(), strict=True))


def _by_name(tree: Any) -> dict[str, Tensor]:
    found = {}
    for path, leaf in tree_flatten_with_path(tree)[0]:
        if isinstance(leaf, Tensor):
            last = str(getattr(path[-1], "key", getattr(path[-1], "name", ""))) if path else ""
            found[last if last and last not in found else keystr(path)] = leaf
    return found


def _imported(package: str) -> Any:
    try:
        with unrecorded():
            return importlib.import_module(package)
    except ImportError:
        raise InputError(f"ONNX needs {package}: pip install 'seedtrial[onnx]'") from None

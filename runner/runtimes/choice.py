"""The runtime that a variant names."""

from typing import Protocol

import torch

from runner.runtimes.compiled import Compiled
from runner.runtimes.interface import Runtime
from runner.runtimes.onnx_runtime import ExportedToOnnx
from runner.runtimes.own_files import OwnOnnxFile, OwnProgram
from runner.runtimes.precision import Autocast, Cast


class NamedRuntime(Protocol):
    """A variant's settings, or the plain copy of them that the user's processes get."""

    @property
    def runtime(self) -> str | None: ...
    @property
    def file(self) -> str | None: ...
    @property
    def optimize(self) -> bool: ...


def runtime_for(change: NamedRuntime | None) -> Runtime | None:
    if not (change and change.runtime):
        return None
    if change.runtime == "torch_compile":
        return Compiled()
    if change.runtime == "exported" and change.file:
        return OwnProgram(change.file)
    if change.runtime == "onnxruntime" and change.file:
        return OwnOnnxFile(change.file, optimize=change.optimize)
    if change.runtime == "onnxruntime":
        return ExportedToOnnx(optimize=change.optimize)
    how, _, dtype = change.runtime.rpartition("_")
    return (Autocast if how else Cast)(getattr(torch, dtype))

"""The runtime that a variant names. Its module is imported only when it is made."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from runner.runtimes.interface import Runtime


class NamedRuntime(Protocol):
    @property
    def runtime(self) -> str | None: ...
    @property
    def file(self) -> str | None: ...
    @property
    def optimize(self) -> bool: ...


@dataclass(frozen=True)
class RuntimeSpec:
    """A variant's runtime as plain data, for the user's processes."""

    runtime: str | None
    file: str | None = None
    optimize: bool = True


def runtime_for(named: NamedRuntime | None) -> "Runtime | None":
    if not (named and named.runtime):
        return None
    if named.runtime == "torch_compile":
        from runner.runtimes.compiled import Compiled

        return Compiled()
    if named.file:
        from runner.runtimes.own_files import OwnOnnxFile, OwnProgram

        is_onnx = named.runtime == "onnxruntime"
        return (
            OwnOnnxFile(named.file, optimize=named.optimize) if is_onnx else OwnProgram(named.file)
        )
    if named.runtime == "onnxruntime":
        from runner.runtimes.onnx_runtime import ExportedToOnnx

        return ExportedToOnnx(optimize=named.optimize)
    import torch

    from runner.runtimes.precision import Autocast, Cast

    how, _, dtype = named.runtime.rpartition("_")
    return (Autocast if how else Cast)(getattr(torch, dtype))

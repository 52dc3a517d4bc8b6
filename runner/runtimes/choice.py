"""The runtime that a variant names."""

from functools import partial

import torch

from runner.runtimes import executorch_engine, onnx_engine, openvino_engine, tvm_engine
from runner.runtimes.compiled import Compiled
from runner.runtimes.function_engine import UsersFunction
from runner.runtimes.in_an_engine import Converted, InAnEngine, OwnFile
from runner.runtimes.int8 import Int8
from runner.runtimes.interface import Runtime
from runner.runtimes.precision import Autocast, Cast
from runner.runtimes.spec import IN_TORCH, RuntimeSpec

_ENGINES = {"openvino": openvino_engine, "executorch": executorch_engine, "tvm": tvm_engine}


def runtime_for(spec: RuntimeSpec) -> Runtime:
    if spec.runtime == "torch_compile":
        return Compiled()
    if spec.runtime in IN_TORCH:
        how, _, dtype = spec.runtime.rpartition("_")
        return (Autocast if how else Cast)(getattr(torch, dtype))
    return engine_runtime_for(spec)


def engine_runtime_for(spec: RuntimeSpec) -> InAnEngine:
    if spec.runtime in ("onnxruntime", "int8"):
        plain: InAnEngine = (
            OwnFile(onnx_engine.load(spec.file, spec.optimize, spec.has_float16))
            if spec.file
            else Converted(partial(onnx_engine.convert, optimize=spec.optimize))
        )
        return Int8(plain, spec) if spec.runtime == "int8" else plain
    if spec.runtime == "exported" and spec.file:
        from runner.runtimes.program_files import ProgramEngine

        return OwnFile(ProgramEngine(spec.file))
    if module := _ENGINES.get(spec.runtime):
        return OwnFile(module.load(spec.file)) if spec.file else Converted(module.convert)
    return Converted(partial(UsersFunction, spec.runtime))

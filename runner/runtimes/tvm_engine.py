"""Apache TVM, compiled for the CPU."""

import os
from collections.abc import Sequence
from typing import Any

from runner.analysis.tensors.distances import Array
from runner.runtimes.export_failures import converting, loading
from runner.runtimes.exporting import TorchCall
from runner.runtimes.interface import Engine, Tensors, glimpse, imported


class TvmEngine(Engine):
    title, has_input_names = "TVM", False

    def __init__(self, library: Any, name: str = Engine.name) -> None:
        self._library, self.name = library, name
        self._machine = self._new_machine()
        count = self._machine.module["get_function_arity"]("main")
        self.inputs = {f"input {number}": () for number in range(count)}

    def compute(self, inputs: Tensors) -> Sequence[Any]:
        return _arrays(self._machine["main"](*_tensors(inputs)))

    def values(self, inputs: Tensors) -> Sequence[tuple[int, Array]]:
        machine, found = self._new_machine(), list[tuple[int, Array]]()

        def keep(_: Any, name: str, is_before: bool, returned: Any, *arguments: Any) -> Any:
            if not (is_before or name.startswith("vm.")):  # a kernel's outputs are arguments too
                found.extend(glimpse(x.numpy()) for x in arguments[1:] if hasattr(x, "numpy"))
            return _tvm("relax").VMInstrumentReturnKind.NO_OP

        machine.set_instrument(keep)
        machine["main"](*_tensors(inputs))
        return found

    def _new_machine(self) -> Any:
        return _tvm("relax").VirtualMachine(self._library, _tvm("runtime").cpu())


def load(path: str) -> Engine:
    runtime = _tvm("runtime")
    with loading(TvmEngine.title, path):
        return TvmEngine(runtime.load_module(os.path.abspath(path)), os.path.basename(path))


def convert(call: TorchCall) -> Engine:
    frontend, program = _tvm("relax.frontend.torch"), call.program(fixed_shapes=True)
    with converting(TvmEngine.title, program):
        engine = TvmEngine(_tvm("driver").compile(frontend.from_exported_program(program), "llvm"))
    engine.inputs = {
        name: x.shape for name, x in zip(engine.inputs, call.inputs.values(), strict=True)
    }
    return engine


def _tvm(part: str) -> Any:
    return imported(f"tvm.{part}", "apache-tvm")


def _tensors(inputs: Tensors) -> list[Any]:
    return [_tvm("runtime").tensor(x.numpy()) for x in inputs.values()]


def _arrays(result: Any) -> list[Array]:
    return [result.numpy()] if hasattr(result, "numpy") else [x for r in result for x in _arrays(r)]

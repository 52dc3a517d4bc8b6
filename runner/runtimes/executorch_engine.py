"""ExecuTorch, with the XNNPACK backend for what that takes. It shows no values inside."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from runner.runtimes.export_failures import converting, loading
from runner.runtimes.exporting import TorchCall
from runner.runtimes.interface import Engine, Tensors, imported


class ExecuTorchEngine(Engine):
    title, has_input_names = "ExecuTorch", False

    def __init__(self, content: bytes, name: str = Engine.name) -> None:
        self._program, self.name = _runtime().load_program(content), name
        self._method = self._program.load_method("forward")
        about = self._method.metadata
        sizes = (about.input_tensor_meta(n).sizes() for n in range(about.num_inputs()))
        self.inputs = {f"input {number}": own for number, own in enumerate(sizes)}

    def compute(self, inputs: Tensors) -> Sequence[Any]:
        return list(self._method.execute(list(inputs.values())))


def load(path: str) -> Engine:
    _runtime()
    with loading(ExecuTorchEngine.title, path):
        return ExecuTorchEngine(Path(path).read_bytes(), Path(path).name)


def convert(call: TorchCall) -> Engine:
    exir = imported("executorch.exir", "executorch")
    xnnpack = imported("executorch.backends.xnnpack.partition.xnnpack_partitioner", "executorch")
    program = call.program(fixed_shapes=True)
    with converting(ExecuTorchEngine.title, program):
        lowered = exir.to_edge_transform_and_lower(
            program, partitioner=[xnnpack.XnnpackPartitioner()]
        ).to_executorch()
        used = (
            f"{op.name}.{op.overload}"
            for op in lowered.executorch_program.execution_plan[0].operators
        )
        kernels = _runtime().operator_registry.operator_names
        if missing := [name for name in used if name.rstrip(".") not in kernels]:
            raise NotImplementedError(f"Unsupported ops: {', '.join(missing)}")
        return ExecuTorchEngine(lowered.buffer)


def _runtime() -> Any:
    return imported("executorch.runtime", "executorch").Runtime.get()

"""OpenVINO, on the CPU and in float32."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from runner.analysis.notes import Note
from runner.analysis.tensors.distances import Array
from runner.runtimes.export_failures import converting, loading
from runner.runtimes.exporting import TorchCall
from runner.runtimes.interface import Engine, Tensors, glimpse, imported
from runner.runtimes.openvino_contents import computed_ports, other_floats, port_name

_TELEMETRY = "openvino_telemetry"


class OpenVinoEngine(Engine):
    title = "OpenVINO"

    def __init__(self, model: Any, name: str = Engine.name) -> None:
        self._model, self._compiled, self.name = model, _compiled(model), name
        self.inputs = {
            port_name(port, number): [
                size.get_length() if size.is_static else None
                for size in (port.partial_shape if port.partial_shape.rank.is_static else ())
            ]
            for number, port in enumerate(model.inputs)
        }
        self.outputs = [port_name(port, number) for number, port in enumerate(model.outputs)]
        stored = {
            op.get_output_element_type(0).get_type_name()
            for op in model.get_ops()
            if op.get_output_size()
        }
        self.eps = torch.finfo(torch.float16).eps * ("f16" in stored)
        self.notes = [
            Note("other_precision", (self.title, name, dtype, "float32"))
            for dtype in other_floats(model)
        ]

    def compute(self, inputs: Tensors) -> Sequence[Any]:
        return list(self._compiled([x.numpy() for x in inputs.values()]).to_tuple())

    def values(self, inputs: Tensors) -> Sequence[tuple[int, Array]]:
        model = self._model.clone()
        model.add_outputs([port for port in computed_ports(model) if port.element_type.is_real()])
        return list(map(glimpse, _compiled(model)([x.numpy() for x in inputs.values()]).to_tuple()))


def load(path: str) -> Engine:
    core = _openvino().Core()
    with loading(OpenVinoEngine.title, path):
        return OpenVinoEngine(core.read_model(path), Path(path).name)


def convert(call: TorchCall) -> Engine:
    openvino, program = _openvino(), call.program()
    with converting(OpenVinoEngine.title, program):
        return OpenVinoEngine(openvino.convert_model(program))


def _openvino() -> Any:
    modules: dict[str, Any] = sys.modules
    modules.setdefault(_TELEMETRY, None)  # it cannot be imported, as older ones heed no variable
    try:
        return imported("openvino", "openvino")
    finally:
        if modules[_TELEMETRY] is None:
            del modules[_TELEMETRY]


def _compiled(model: Any) -> Any:
    settings = {
        "INFERENCE_PRECISION_HINT": "f32",  # on some CPUs it would choose bfloat16
        "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0,
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
    }
    return _openvino().Core().compile_model(model, "CPU", settings)

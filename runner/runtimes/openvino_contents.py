"""What an OpenVINO model holds. Imports neither that nor torch."""

from typing import Any

_OTHER_FLOATS = {"f16": "float16", "bf16": "bfloat16", "f64": "float64"}


def computed_ports(model: Any) -> list[Any]:
    """The outputs of the ops that depend on an input. Weights may be stored in any precision."""
    varying, found = {one.get_name() for one in model.get_parameters()}, list[Any]()
    for op in model.get_ordered_ops():
        if any(value.get_node().get_name() in varying for value in op.input_values()):
            varying.add(op.get_name())
            found += op.outputs() if op.get_type_name() != "Result" else []
    return found


def other_floats(model: Any) -> list[str]:
    """The dtypes besides float32 that it computes in."""
    kinds = {port.element_type.get_type_name() for port in computed_ports(model)}
    return [name for kind, name in _OTHER_FLOATS.items() if kind in kinds]


def port_name(port: Any, number: int) -> str:
    names = port.get_names()
    return str(min(names, key=lambda name: (not name.isidentifier(), name), default=number))

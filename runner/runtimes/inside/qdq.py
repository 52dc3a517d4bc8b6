"""Rewriting the integer ops of a quantized graph as float ops between quantizers (QDQ)."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from runner.runtimes.interface import imported
from runner.runtimes.onnx_contents import PACKAGES
from runner.runtimes.onnx_graph import Graph, Node, Values

QUANTIZE, DEQUANTIZE = "QuantizeLinear", "DequantizeLinear"
_LAYOUTS = {
    # The op, the place of each quantized input, and that of the output's scale.
    "QLinearConv": ("Conv", (0, 3), 6),
    "QLinearMatMul": ("MatMul", (0, 3), 6),
    "QGemm": ("Gemm", (0, 3), 7),
    "QLinearAdd": ("Add", (0, 3), 6),
    "QLinearMul": ("Mul", (0, 3), 6),
    **{
        f"QLinear{op}": (op, (0,), 3)
        for op in ("AveragePool", "GlobalAveragePool", "LeakyRelu", "Sigmoid", "Softmax")
    },
}
_BIASES = {"QLinearConv": 8, "QGemm": 6}
_DYNAMIC = {"MatMulInteger": "MatMul", "ConvInteger": "Conv"}


def as_qdq(graph: Graph) -> Graph:
    """An op of any other form stays as it is."""
    constants, nodes, replaced = dict(graph.constants), list[Node](), set[Node]()
    for node in graph.nodes:
        if node.op in _DYNAMIC and (scaling := _scaling(graph, node)):
            cast, product, scales = scaling
            given = [(node.inputs[n], scales[n], node.inputs[n + 2]) for n in (0, 1)]
            nodes += _in_float(node, _DYNAMIC[node.op], given, product.outputs[0], constants)
            replaced |= {cast, product}
        elif node.op in _LAYOUTS or node.op == "QLinearConcat":
            op, places, last = _LAYOUTS.get(
                node.op, ("Concat", tuple(range(2, len(node.inputs), 3)), 0)
            )
            given = [(node.inputs[n], node.inputs[n + 1], node.inputs[n + 2]) for n in places]
            for bias in filter(None, node.inputs[_BIASES.get(node.op, len(node.inputs)) :][:1]):
                constants[f"{bias} scale"] = constants[given[0][1]] * constants[given[1][1]]
                given.append((bias, f"{bias} scale", ""))
            scale, output = node.inputs[last : last + 2], node.outputs[0]
            nodes += _in_float(
                node, op, given, f"{output} in float" if scale else output, constants
            )
            if scale:
                nodes.append(
                    Node(f"{node.name} output", QUANTIZE, (f"{output} in float", *scale), (output,))
                )
        elif node not in replaced:
            nodes.append(node)
    return Graph(graph.model, nodes, constants)


def _scaling(graph: Graph, node: Node) -> tuple[Node, Node, tuple[str, ...]] | None:
    """Dynamic quantization casts an integer product, and multiplies it by both scales."""
    for cast in (one for one in graph.readers[node.outputs[0]] if one.op == "Cast"):
        for product in (one for one in graph.readers[cast.outputs[0]] if one.op == "Mul"):
            scales = graph.producer.get(product.inputs[1])
            if scales and scales.op == "Mul" and len(node.inputs) == 4:
                return cast, product, scales.inputs
    return None


def _in_float(
    node: Node, op: str, given: list[tuple[str, str, str]], output: str, constants: Values
) -> Iterator[Node]:
    """`given` has the name of each input, of its scale and of its zero point."""
    attribute: Any = imported("onnx", PACKAGES).helper.make_attribute
    by_rows = op == "Conv" or ("transB" in node.attributes and node.attributes["transB"].i)
    names = tuple(f"{output} input {place}" for place in range(len(given)))
    for place, (inputs, name) in enumerate(zip(given, names, strict=True)):
        axis = attribute("axis", 0 if by_rows or place == 2 else -1)
        yield Node(
            name,
            DEQUANTIZE,
            inputs,
            (name,),
            {"axis": axis} if np.size(constants.get(inputs[1], 0)) > 1 else {},
        )
    own = {n: one for n, one in node.attributes.items() if n not in ("channels_last", "opset")}
    yield Node(node.name.removesuffix("_quant"), op, names, (output,), own, module=node.module)

"""A quantized graph as a float one, with a list of the roundings that can be switched on in it."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from runner.analysis.errors import percent
from runner.analysis.tensors.channels import error_of, numbered
from runner.analysis.tensors.distances import Array
from runner.runtimes.inside.model_values import ModelValues
from runner.runtimes.inside.qdq import DEQUANTIZE, QUANTIZE, as_qdq
from runner.runtimes.interface import imported
from runner.runtimes.onnx_contents import PACKAGES
from runner.runtimes.onnx_graph import Edit, Graph, Node, Values

_DYNAMIC, _A_MASK = "DynamicQuantizeLinear", -9e3
_FOLLOWERS = frozenset({
    "AveragePool", "Clip", "Expand", "Flatten", "Gather", "Identity", "MaxPool", "Relu", "Reshape",
    "Resize", "Slice", "Squeeze", "Transpose", "Unsqueeze",
})  # fmt: skip
"""ONNX Runtime quantizes such an op only if its input is quantized, and with the same scale."""


@dataclass(frozen=True, eq=False)
class Quantizer:
    value: str
    """The name of what it rounds, in the float graph."""
    quantize: Node | None
    """None for a weight that is stored rounded."""
    dequantize: tuple[Node, ...]


@dataclass(frozen=True, eq=False)
class Group:
    """Quantizers that go away together, once all their `owners` are left in float."""

    quantizers: tuple[Quantizer, ...]
    owners: frozenset[Node]


class QuantizedGraph:
    def __init__(self, graph: Graph, model: ModelValues, originals: Values, feeds: Values) -> None:
        """The float weights are those of `originals`, by name, or else the model's, by value."""
        self._source, self._model = as_qdq(graph), model
        self._floats, self._rounded = Values(), Values()
        self.quantizers = list(self._find())
        for one in (one for one in self.quantizers if not one.quantize):
            self._rounded[one.value] = rounded = self._dequantized(one, {})
            original = originals.get(one.value.removesuffix("_quantized"))
            fits = original is not None and original.shape == rounded.shape
            self._floats[one.value] = original if fits else self._original(one, rounded)
        self._clamps: dict[str, tuple[float, float]] = {}
        self._by_value = {one.value: one for one in self.quantizers}
        if self.quantizers:
            self.without(self.quantizers).outputs_for(feeds, self._find_clamp)
        self.groups, self._varying = self._grouped(), self._source.following(feeds)
        self.float_graph = self.without(self.quantizers)

    def without(self, quantizers: Collection[Quantizer]) -> Graph:
        nodes, constants = (
            {node: [node] for node in self._source.nodes},
            dict(self._source.constants),
        )
        for one in quantizers:
            nodes |= {node: [_passing(node)] for node in one.dequantize}
            if one.quantize:
                nodes[one.quantize] = list(self._unrounded(one.quantize, constants))
            else:
                constants[one.value] = self._floats[one.value]
        return Graph(self._source.model, [n for own in nodes.values() for n in own], constants)

    def rounding(self, groups: Sequence[Group]) -> Edit:
        """For a run of the float graph with these switched on."""
        on = {one.value: one for group in groups for one in group.quantizers}
        return lambda name, value: self.rounded(on[name], value) if name in on else value

    def rounded(self, one: Quantizer, value: Array) -> Any:
        if not one.quantize:
            return self._rounded[one.value]
        given = self._source.constants | {one.quantize.inputs[0]: value}
        return self._dequantized(one, self._source.compute(one.quantize, given))

    def described(self, one: Quantizer, value: Array) -> tuple[float, str]:
        """Its own relative error on that float value, and a sentence on it."""
        rounded = self.rounded(one, value)
        error = error_of(value, rounded)
        if not one.quantize or one.value not in self._varying:
            return error.overall, f"Rounding its weights changes them by {percent(error.overall)}."
        scale, limits = (
            self._source.constants.get(one.dequantize[0].inputs[1]),
            self._limits(one.quantize),
        )
        source = self._source.producer.get(one.quantize.inputs[0])
        name = f"the output of {source.name}" if source else f"the input {one.quantize.inputs[0]!r}"
        step = "" if scale is None or scale.size > 1 else f", {scale.item():.3g},"
        cause = f"Quantizing {name} changes it by {percent(error.overall)}."
        if limits and limits[0] < min(_A_MASK, -100 * limits[1]):
            cause = f"A mask's {limits[0]:.2g} in {name} leaves no step for its other values."
        elif limits and error_of(value, value.clip(*limits)).overall > error.overall / 1.5:
            cause = (
                f"Calibration gave {name} the range {limits[0]:.3g} to {limits[1]:.3g}, but it "
                f"goes from {value.min():.3g} to {value.max():.3g}. Calibrate on items like these."
            )
        for axis in sorted({1, value.ndim - 1}) if error.confined_to else ():
            before, after = (
                np.moveaxis(x, axis, 0).reshape(x.shape[axis], -1).any(1) for x in (value, rounded)
            )
            if (lost := np.flatnonzero(before & ~after)).size:
                noun = (
                    "column" if axis == value.ndim - 1 else "channel" if value.ndim > 3 else "row"
                )
                cause = f"The scale of {name}{step} rounds {numbered(noun, lost)} to zero."
        return error.own_size, cause

    def _find(self) -> Iterator[Quantizer]:
        graph = self._source
        sources: dict[str, Node | None] = {
            n.outputs[0]: n for n in graph.nodes if n.op in (QUANTIZE, _DYNAMIC)
        }
        sources |= {name: None for name, x in graph.constants.items() if x.dtype.kind != "f"}
        for name, quantize in sources.items():
            ends, names = [], [name]
            for own in names:  # integers may be moved about before they are turned back
                for node in graph.readers[own]:
                    moves = node.inputs[0] == own and node.op in (*_FOLLOWERS, "Split")
                    names += node.outputs if moves else ()
                    ends += [] if moves or node.op == "Shape" else [(node, own)]
            if ends and all(node.op == DEQUANTIZE and node.inputs[0] == own for node, own in ends):
                given = (quantize.inputs[1:] if quantize else ()) + ends[0][0].inputs[1:]
                known = {"", *graph.constants, *(quantize.outputs if quantize else ())}
                if known.issuperset(given) and set(graph.outputs).isdisjoint(names):
                    yield Quantizer(name, quantize, tuple(node for node, _ in ends))

    def _dequantized(self, one: Quantizer, made: Values) -> Any:
        node = replace(one.dequantize[0], inputs=(one.value, *one.dequantize[0].inputs[1:]))
        return self._source.compute(node, self._source.constants | made)[node.outputs[0]]

    def _original(self, one: Quantizer, rounded: Array) -> Array:
        """The model's weight that is within one step of it."""
        step = float(self._source.constants[one.dequantize[0].inputs[1]].max())
        users = {
            self._model.module_named(n.module)
            for n in self._source.readers[one.dequantize[0].outputs[0]]
        }
        near = self._model.weights.nearest(rounded)
        for _, weight in sorted(near, key=lambda pair: pair[1].place not in users)[:4] + near[:2]:
            array = weight.array.reshape(rounded.shape).astype(rounded.dtype)
            if abs(array - rounded).max() <= 1.01 * step + 1e-5 * abs(array).max():
                return array
        return rounded

    def _limits(self, node: Node) -> tuple[float, float] | None:
        given = [self._source.constants.get(name) for name in node.inputs[1:]]
        if len(given) < 2 or given[0] is None or given[1] is None or given[1].size > 1:
            return None
        scale, zero = given[0].item(), given[1]
        if zero.dtype.kind not in "iu":
            return None
        integers = np.iinfo(zero.dtype)
        return (
            scale * (integers.min - zero.item()),
            scale * (integers.max - zero.item()),
        )

    def _find_clamp(self, name: str, value: Any) -> Any:
        """Quantizers drop a ReLU or a clamp that their range implies; the model still has it."""
        one = self._by_value.get(name)
        if not (one and one.quantize and (limits := self._limits(one.quantize))):
            return value
        slack = 0.003 * (limits[1] - limits[0])
        for bounds in sorted(set(self._model.clamps.values())):
            if bounds[0] <= limits[0] + slack and limits[1] - slack <= bounds[1]:
                nearest = self._model.values.nearest(clamped := value.clip(*bounds))[:4]
                if any(e < 0.1 and self._model.clamps.get(own) == bounds for e, own in nearest):
                    self._clamps[name] = bounds
                    return clamped
        return value

    def _unrounded(self, node: Node, constants: Values) -> Iterator[Node]:
        last, name = node.inputs[0], node.outputs[0]
        for op, bound in zip(("Max", "Min"), self._clamps.get(name, ()), strict=False):
            if np.isfinite(bound):
                constants[f"{name} {op} bound"] = np.array(bound, constants[node.inputs[1]].dtype)
                yield Node(
                    f"{name} {op}", op, (last, f"{name} {op} bound"), (last := f"{name} {op}",)
                )
        yield Node(node.name, "Identity", (last,), (name,))
        if node.op == _DYNAMIC:  # other nodes may still read its scale
            yield replace(node, name=f"{name} scale", outputs=(f"{name} unused", *node.outputs[1:]))

    def _grouped(self) -> list[Group]:
        registry = imported("onnxruntime.quantization.registry", PACKAGES)
        known, graph = {*registry.QLinearOpsRegistry, *registry.QDQRegistry}, self._source
        behind = {node.outputs[0]: one for one in self.quantizers for node in one.dequantize}
        first, owners = dict[Quantizer, Quantizer](), dict[Quantizer, set[Node]]()
        for one in self.quantizers:
            source = graph.producer.get(one.quantize.inputs[0]) if one.quantize else None
            before = behind.get(source.inputs[0]) if source and source.inputs else None
            follows = source and source.op in _FOLLOWERS and before and before.quantize
            first[one] = first[before] if follows and before else one
            own = owners.setdefault(first[one], set())
            if (
                source
                and not follows
                and source.op in known
                and not behind.keys().isdisjoint(source.inputs)
            ):
                own.add(source)
            readers = [n for node in one.dequantize for n in graph.readers[node.outputs[0]]]
            if not one.quantize:  # a table may be looked up before it is turned back
                own.update([n for n in graph.readers[one.value] if n.op != DEQUANTIZE] or readers)
            own.update(n for n in readers if one.quantize and n.op in known - _FOLLOWERS)
        members: dict[frozenset[Node], list[Quantizer]] = {}
        for one in self.quantizers:
            readers = graph.readers[one.dequantize[0].outputs[0]]
            key = frozenset(owners[first[one]] or readers or one.dequantize)
            members.setdefault(key, []).append(one)
        return [Group(tuple(own), key) for key, own in members.items()]


def _passing(node: Node) -> Node:
    return Node(node.name, "Identity", node.inputs[:1], node.outputs)

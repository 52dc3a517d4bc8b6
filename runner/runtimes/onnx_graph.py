"""An ONNX graph that ONNX Runtime runs one node at a time, so that any value can be replaced."""

import functools
import heapq
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch

from runner.runtimes.interface import imported
from runner.runtimes.onnx_contents import PACKAGES, SCOPES, module_in, nodes_in

Values = dict[str, Any]
"""Arrays, or lists of them, by their names in the graph."""
Edit = Callable[[str, Any], Any]
"""Is given each value as it is computed, and returns the one to go on with."""
MOVES = frozenset({
    "Cast", "Concat", "Dropout", "Expand", "Flatten", "Gather", "Identity", "Reshape", "Slice",
    "Split", "Squeeze", "Transpose", "Unsqueeze",
})  # fmt: skip
"""Ops that compute no new number."""


def new_session(model: str | bytes, *, optimize: bool) -> Any:
    runtime = imported("onnxruntime", PACKAGES)
    runtime.disable_telemetry_events()
    options = runtime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 4
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.enable_cpu_mem_arena = isinstance(model, str)  # each node would keep its own
    if not optimize:
        options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return runtime.InferenceSession(model, options, ["CPUExecutionProvider"])


@dataclass(frozen=True, eq=False)
class Node:
    name: str
    op: str
    inputs: tuple[str, ...]
    """An empty name is an optional input that is left out."""
    outputs: tuple[str, ...]
    attributes: Mapping[str, Any] = field(default_factory=dict)
    """As the file has them."""
    domain: str = ""
    module: str = ""
    """As the exporter's metadata, or else the node's name, has it."""
    captured: tuple[str, ...] = ()
    """The names that its loops and branches read."""

    @classmethod
    def of(cls, node: Any) -> "Node":
        about = {entry.key: entry.value for entry in node.metadata_props}
        inner = [one for attribute in node.attribute for one in nodes_in(attribute.g)]
        read = [name for one in inner for name in one.input]
        read += [one.name for attribute in node.attribute for one in attribute.g.output]
        return cls(
            node.name or f"{node.op_type} of {node.output[0]}",
            node.op_type,
            tuple(node.input),
            tuple(node.output),
            {one.name: one for one in node.attribute},
            node.domain,
            module_in(about.get(SCOPES, "")) or _module_in_name(node.name),
            tuple(dict.fromkeys(read)),
        )

    def written(self, inputs: Sequence[str], outputs: Sequence[str]) -> Any:
        helper = imported("onnx", PACKAGES).helper
        node = helper.make_node(self.op, inputs, outputs, self.name, domain=self.domain)
        node.attribute.extend(self.attributes.values())
        return node

    @functools.cached_property
    def reads(self) -> list[str]:
        return [name for name in (*self.inputs, *self.captured) if name]


class Graph:
    def __init__(self, model: Any, nodes: Sequence[Node], constants: Values) -> None:
        self.model, self.nodes, self.constants = model, _in_order(nodes), constants
        self.outputs: list[str] = [one.name for one in model.graph.output]
        self.producer = {name: node for node in self.nodes for name in node.outputs}
        self.readers = defaultdict[str, list[Node]](list)
        for node in self.nodes:
            for name in dict.fromkeys(node.reads):
                self.readers[name].append(node)
        self._sessions: dict[object, Any] = {}

    @classmethod
    def read(cls, path: Path) -> "Graph":
        onnx = imported("onnx", PACKAGES)
        model = onnx.load(path, "protobuf")
        constants = {one.name: onnx.numpy_helper.to_array(one) for one in model.graph.initializer}
        nodes = []
        for node in model.graph.node:
            if node.op_type == "Constant" and node.attribute[0].name == "value":
                constants[node.output[0]] = onnx.numpy_helper.to_array(node.attribute[0].t)
            else:
                nodes.append(Node.of(node))
        del model.graph.initializer[:]
        return cls(model, nodes, constants)

    @property
    def has_inner_nodes(self) -> bool:
        """In loops, branches or functions, each of which runs as a whole."""
        functions = {(one.domain, one.name) for one in self.model.functions}
        return any(node.captured or (node.domain, node.op) in functions for node in self.nodes)

    def save(self, path: Path) -> None:
        """With only what the outputs need."""
        onnx = imported("onnx", PACKAGES)
        needed = self.leading_to(self.outputs, {*self.producer, *self.constants})
        nodes = [
            node.written(node.inputs, node.outputs)
            for node in self.nodes
            if not needed.isdisjoint(node.outputs)
        ]
        weights = [
            onnx.numpy_helper.from_array(x, name)
            for name, x in self.constants.items()
            if name in needed
        ]
        inputs = [one for one in self.model.graph.input if one.name not in self.constants]
        graph = onnx.helper.make_graph(
            nodes, self.model.graph.name, inputs, self.model.graph.output, weights
        )
        model = self._model_of(graph, self.model.functions)
        model.metadata_props.add(key="seedtrial.format", value="1")
        onnx.save(model, path)

    def _model_of(self, graph: Any, functions: Any) -> Any:
        return imported("onnx", PACKAGES).helper.make_model(
            graph,
            opset_imports=self.model.opset_import,
            ir_version=max(self.model.ir_version, 4),
            functions=functions,
            producer_name="seedtrial",
        )

    def outputs_for(self, feeds: Values, edit: Edit | None = None) -> list[Any]:
        """It keeps no value longer than it is needed."""
        values = self._start(feeds, edit)
        for node in self.nodes:
            self._step(node, values, edit)
            for name in node.reads:
                if self.readers[name][-1] is node and name not in self.outputs:
                    values.pop(name, None)
        return [values[name] for name in self.outputs]

    def values_for(self, feeds: Values, edit: Edit | None = None) -> Values:
        values = self._start(feeds, edit)
        for node in self.nodes:
            self._step(node, values, edit)
        return values

    def again(
        self, values: Values, new: Values, edit: Edit | None = None, most: int | None = None
    ) -> Values:
        """A copy with the `new` values, and what follows from them in up to `most` nodes."""
        values, changed, left = values | new, set(new), most or len(self.nodes)
        for node in self.nodes:
            if left and not changed.isdisjoint(node.reads):
                self._step(node, values, edit)
                changed.update(node.outputs)
                left -= node.op not in MOVES
        return values

    def following(self, names: Iterable[str]) -> set[str]:
        """These values, and all that are computed from them."""
        found = set(names)
        for node in self.nodes:
            found.update(() if found.isdisjoint(node.reads) else node.outputs)
        return found

    def leading_to(self, names: Iterable[str], through: Collection[str]) -> set[str]:
        """These values, and those among `through` that they are computed from."""
        found = set(names)
        for node in reversed(self.nodes):
            if not found.isdisjoint(node.outputs):
                found.update(name for name in node.reads if name in through)
        return found

    def compute(self, node: Node, values: Values) -> Values:
        if node.op == "Identity":
            return {node.outputs[0]: values[node.inputs[0]]}
        given = {name: values[name] for name in node.reads if name in values}
        # Nodes that differ only in their names share a session.
        names = {n: n if node.captured else f"in{place}" for place, n in enumerate(given)}
        narrow = {n: x for n, x in given.items() if _dtype(x).type.__module__ != "numpy"}
        key = (
            node if node.captured or narrow else (node.domain, node.op),
            *(one.SerializeToString() for one in node.attributes.values() if not node.captured),
            *(names.get(name) for name in node.inputs),
            *map(bool, node.outputs),
            *((_dtype(x), getattr(x, "ndim", None)) for x in given.values()),
        )
        if key not in self._sessions:
            self._sessions[key] = self._session(node, given, names, narrow)
        feeds = {names[name]: value for name, value in given.items() if name not in narrow}
        return dict(
            zip(filter(None, node.outputs), self._sessions[key].run(None, feeds), strict=True)
        )

    def _start(self, feeds: Values, edit: Edit | None) -> Values:
        values = self.constants | feeds
        return {name: edit(name, value) for name, value in values.items()} if edit else values

    def _step(self, node: Node, values: Values, edit: Edit | None) -> None:
        for name, value in self.compute(node, values).items():
            values[name] = edit(name, value) if edit else value

    def _session(self, node: Node, given: Values, names: Mapping[str, str], narrow: Values) -> Any:
        """`narrow` values have a dtype that NumPy lacks, such as int4, and cannot be fed."""
        onnx = imported("onnx", PACKAGES)
        helper, declared = onnx.helper, []
        for name, value in given.items():
            kind = helper.np_dtype_to_tensor_dtype(_dtype(value))
            if isinstance(value, list):
                declared.append(helper.make_tensor_sequence_value_info(names[name], kind, None))
            elif name not in narrow:
                declared.append(
                    helper.make_tensor_value_info(names[name], kind, [None] * value.ndim)
                )
        outputs = [name and f"the result {place}" for place, name in enumerate(node.outputs)]
        inputs = [names.get(name, "") for name in node.inputs]
        alone = node.written(inputs, outputs)
        results = [onnx.ValueInfoProto(name=name) for name in outputs if name]
        weights = [onnx.numpy_helper.from_array(x, names[name]) for name, x in narrow.items()]
        graph = helper.make_graph([alone], "node", declared, results, weights)
        model = self._model_of(graph, self.model.functions if node.domain else ())
        return new_session(model.SerializeToString(), optimize=False)


def _dtype(value: Any) -> np.dtype[Any]:
    return np.dtype(
        (value[0] if value else np.float32()).dtype if isinstance(value, list) else value.dtype
    )


def _module_in_name(name: str) -> str:
    """The older exporter names a node as /body/body.0/Conv, which is in the module body.0."""
    parts: list[str] = []
    for part in name.strip("/").split("/")[:-1]:
        parts = (
            [*parts[:-1], part] if parts and part.startswith(f"{parts[-1]}.") else [*parts, part]
        )
    return ".".join(parts)


def _in_order(nodes: Sequence[Node]) -> list[Node]:
    """Each after those that it reads from, and otherwise as given. Quantizers leave any order."""
    numbers = {name: number for number, node in enumerate(nodes) for name in node.outputs}
    waiting = [{numbers[name] for name in node.reads if name in numbers} for node in nodes]
    later = defaultdict[int, list[int]](list)
    for number, sources in enumerate(waiting):
        for source in sources:
            later[source].append(number)
    ready, found = [number for number, sources in enumerate(waiting) if not sources], []
    while ready:
        found.append(nodes[done := heapq.heappop(ready)])
        for number in later[done]:
            waiting[number].remove(done)
            if not waiting[number]:
                heapq.heappush(ready, number)
    return found

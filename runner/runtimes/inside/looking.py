"""The error by layer inside an engine, and in an ONNX file the nodes at fault."""

import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from runner.analysis.errors import InputError, one_line, percent
from runner.analysis.numerics.difference import Layer
from runner.analysis.outputs.changes import ROUNDING
from runner.analysis.outputs.inside import Inside, NodeFault
from runner.analysis.tensors.channels import error_of
from runner.analysis.tensors.distances import finite
from runner.runtimes.inside.items import Items, OutputsError
from runner.runtimes.inside.model_values import ModelValue, ModelValues
from runner.runtimes.inside.node_faults import MOST_FAULTS, NodeWalk, is_float, is_quantized
from runner.runtimes.inside.quantizers import QuantizedGraph
from runner.runtimes.onnx_graph import Graph, Values
from runner.runtimes.stand_in import StandIn

_ITEMS, _COPIES_OF_THE_WEIGHTS = 2, 6
_PRECISIONS = {"bfloat16": 2.0**-7, "float16": 2.0**-10, "float32": 0}


class Look:
    """It compares the outputs on all the items, and then looks inside on those that moved most."""

    def __init__(self, items: Items, stand_ins: Sequence[StandIn]) -> None:
        """There is a stand-in for each call."""
        self.items, self.stand_ins = items, stand_ins
        self.whole = items.compare(
            [s(c.inputs) for s, c in zip(stand_ins, items.calls, strict=True)]
        )
        self.quantized: QuantizedGraph | None = None
        self.stand_in, few = next(self.worst(_ITEMS))
        error, name = self.whole.error, self.whole.output
        self.found = Inside(items.count, finite(error.size), error.beyond(ROUNDING))
        try:
            self._in_onnx(few) if self.stand_in.engine.onnx_file else self._by_values(few)
        except Exception as failure:  # the outputs were compared all the same
            why = str(failure) if isinstance(failure, InputError) else one_line(failure)
            self._add(remark=f"The values inside could not be compared ({why}).")
            self.quantized = None
        if error.confined_to and self.found.is_beyond_rounding:
            off = (
                f"{percent(error.worst)} off, though all of it is only {percent(error.overall)} off"
            )
            self._add(confined=f"In {error.confined_to}, {name} is {off}.")

    def worst(self, count: int) -> Iterator[tuple[StandIn, Items]]:
        """About so many items, call by call. An engine may take only whole batches."""
        by_item = self.whole.by_item
        for number in sorted(range(len(by_item)), key=lambda n: -max(by_item[n])):
            stand_in, errors = self.stand_ins[number], by_item[number]
            try:
                few = self.items.worst(
                    number, errors, stand_in.batch_size or min(count, len(errors))
                )
                if not stand_in.batch_size:
                    stand_in(few.calls[0].inputs)
            except Exception:  # the batch cannot be cut
                few = Items([self.items.calls[number]])
            yield stand_in, few
            if (count := count - few.count) <= 0:
                return

    def feeds(self, stand_in: StandIn, inputs: Any) -> Iterator[tuple[Values, int | None]]:
        """`StandIn.parts`, for an ONNX graph."""
        engine: Any = stand_in.engine
        return ((engine.arrays(own), real) for own, real in stand_in.parts(inputs))

    def _add(self, **fields: Any) -> None:
        self.found = replace(self.found, **fields)

    def _allow_for(self, eps: float) -> float:
        """Returns the relative error of outputs that rounding explains."""
        precision = next(name for name, own in _PRECISIONS.items() if eps >= own)
        limit = max(ROUNDING, 16 * eps)
        self._add(precision=precision, is_beyond_rounding=self.whole.error.beyond(limit))
        return limit

    def _in_onnx(self, few: Items) -> None:
        engine, [call] = self.stand_in.engine, few.calls
        assert engine.onnx_file
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        if 4 * _COPIES_OF_THE_WEIGHTS * sum(w.numel() for w in call.model.parameters()) > memory:
            raise InputError(
                f"that needs memory for {_COPIES_OF_THE_WEIGHTS} copies of the weights"
            )
        graph, model = Graph.read(engine.onnx_file), ModelValues(call, engine.eps, whole=True)
        originals = Graph.read(engine.float_file).constants if engine.float_file else {}
        [(feeds, _)] = self.feeds(self.stand_in, call.inputs)
        quantized = QuantizedGraph(graph, model, originals, feeds)
        self.quantized = quantized if quantized.quantizers else None
        graph = quantized.float_graph
        expected = {
            own: model.outputs[name] for name, own in self.stand_in.named(graph.outputs).items()
        }
        self.walk = walk = NodeWalk(graph, feeds, model, expected)
        limit = self._allow_for(walk.eps)
        faults = walk.faults(limit, outputs_differ=self.found.is_beyond_rounding)
        rounding, errors = quantized.rounding(quantized.groups), dict[str, float]()

        def measured(name: str, value: Any) -> Any:
            value = rounding(name, value)
            if (partner := walk.matches.get(name)) and is_float(value) and name in graph.producer:
                error = error_of(partner.array.reshape(value.shape), value, walk.eps)
                errors.pop(place := partner.place or name, None)
                errors[place] = (
                    error.size if name in expected and error.confined_to else error.overall
                )
            return value

        unfused = few.compare([self.stand_in.named(graph.outputs_for(feeds, measured))])
        self._add(layers=tuple(Layer(name, finite(error)) for name, error in errors.items()))
        remark = _on_the_faults(faults, unfused, limit)
        if not self.found.is_beyond_rounding:
            remark = "On these items that does not reach the outputs." if faults else None
        self._add(faults=tuple(faults), remark=remark)
        if faults and all(is_quantized(one.op) for one in faults):
            self._add(is_quantized=True)
        if self.quantized and faults:  # a fault that quantization drowns is not the cause
            in_float = few.compare([self.stand_in.named(graph.outputs_for(feeds))])
            faults = faults if 3 * in_float.size > unfused.size else []
        if self.quantized and self.found.is_beyond_rounding and not faults:
            self._add(is_quantized=True, faults=tuple(self._roundings(self.quantized)), remark=None)
            if self.found.faults[1:]:
                self._add(remark=f"The node that adds the most error is {self.found.faults[1]}")

    def _roundings(self, quantized: QuantizedGraph) -> Iterator[NodeFault]:
        """The first quantizer whose own error is beyond rounding, and the worst."""
        order = {node.name: number for number, node in enumerate(quantized.float_graph.nodes)}
        found = []
        for group in quantized.groups:
            owner = min(group.owners, key=lambda node: order.get(node.name, 0))
            error, cause = max(
                quantized.described(q, self.walk.values[q.value]) for q in group.quantizers
            )
            found += [(order.get(owner.name, 0), error, owner, cause)] if error > ROUNDING else []
        first, largest = (sorted(found, key=key)[:1] for key in (lambda f: f[0], lambda f: -f[1]))
        for _, error, node, cause in dict.fromkeys(first + largest):
            yield NodeFault(node.name, node.op, self.walk.place(node), finite(error), None, cause)

    def _by_values(self, few: Items) -> None:
        """A module's error is that of its last value that has a counterpart in the engine."""
        engine, [call] = self.stand_in.engine, few.calls
        values = engine.values(self.stand_in.feeds(call.inputs))
        model = ModelValues(call, engine.eps, whole=False)
        limit, nearest = self._allow_for(model.eps), dict[ModelValue, float]()
        for size, sample in ((size, x) for size, x in values if is_float(x) and size):
            for _, partner in model.values.nearest(sample, size)[:1]:
                error = error_of(partner.array, sample).overall
                nearest[partner] = min(error, nearest.get(partner, math.inf))
        ordered = sorted(nearest, key=lambda one: one.number)
        errors = {one.place: nearest[one] for one in ordered if nearest[one] < 0.5}
        layers = tuple(Layer(name, error) for name, error in errors.items())
        remark = f"{engine.title} shows no values inside the model."
        if values:
            remark = _where_it_grows(errors, limit)
        self._add(layers=layers, remark=remark if self.found.is_beyond_rounding else None)


def _where_it_grows(errors: dict[str, float], limit: float) -> str:
    """After the last layer that agrees, since a value before that may just have no counterpart."""
    names = list(errors)
    last = max((n for n, name in enumerate(names) if errors[name] <= limit), default=-1)
    if last + 1 < len(names):
        name = names[last + 1]
        return f"It begins at the layer {name}, which is off by {percent(errors[name])}."
    return f"The last layer that agrees is {names[last]}." if names else "No layer agrees."


def _on_the_faults(faults: Sequence[NodeFault], unfused: OutputsError, limit: float) -> str | None:
    if len(faults) > 1:
        more = " or more" if len(faults) == MOST_FAULTS else ""
        return f"Given the model's value there, {len(faults) - 1}{more} later nodes are off too."
    if faults:
        return None
    if not unfused.error.beyond(limit):
        return (
            "Node by node the file is right, so the error comes from the runtime's fusing of ops, "
            "or from other items in the batch. Try variant.optimize=false."
        )
    return "No one node is beyond rounding, so the model itself magnifies small errors."

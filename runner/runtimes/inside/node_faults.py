"""Finding the nodes of an ONNX graph that are wrong even when they are fed the model's values.

Each value of the graph that equals one of the model's, to rounding, is replaced by that. Many
have no equal, as exporters fuse and split ops. So a value is at fault only if the graph never
agrees with the model again, and does once that value is replaced.
"""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from runner.analysis.errors import listed, percent
from runner.analysis.numerics import progress
from runner.analysis.outputs.inside import NodeFault
from runner.analysis.tensors.channels import Error, error_of
from runner.analysis.tensors.distances import Array, finite
from runner.runtimes.inside.model_values import ModelValue, ModelValues
from runner.runtimes.onnx_graph import MOVES, Graph, Node, Values

MOST_FAULTS, _TIMES_THE_FLOOR = 12, 50
_NEAR, _VALUES_TRIED, _PARTNERS_TRIED, _NODES_AHEAD = 0.7, 16, 4, 12
Matches = dict[str, ModelValue]
"""The model's equal of each value of the graph that has one."""


@dataclass(frozen=True)
class _Repair:
    name: str
    partner: ModelValue
    gain: int
    """How many later nodes it brings back into agreement."""


def is_float(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind == "f"


def is_quantized(op: str) -> bool:
    return bool(re.search(r"Quantize|^Q[A-Z]|Integer|NBits", op))


class NodeWalk:
    def __init__(
        self, graph: Graph, feeds: Values, model: ModelValues, expected: Mapping[str, Array]
    ) -> None:
        """`expected` has the model's outputs, by their names in the graph."""
        self._graph, self._model, self._expected = graph, model, expected
        self._varying = graph.following(feeds)
        self._last = {
            n: next((v for d, v in model.values.nearest(x) if d < 1e-2), None)
            for n, x in expected.items()
        }
        self.eps, self.matches, self._claimed = model.eps, Matches(), set[ModelValue]()
        self.values = graph.values_for(feeds, self._settle)

    def faults(self, least: float, *, outputs_differ: bool) -> list[NodeFault]:
        """The first first. Each is far beyond its own rounding, or has an error over `least`."""
        found: dict[Node, NodeFault] = {}
        self._outputs_differ = outputs_differ
        for _ in range(4 * MOST_FAULTS if outputs_differ else 0):
            if len(found) == MOST_FAULTS or not (lost := self._lost()):
                break
            progress.doing(f"Following the graph from {self._graph.producer[lost[0]].name}")
            if not (repair := self._repair(lost)):
                node = self._suspect(self._nodes_of(lost))
                cause = "From there on, no value of the file is one of the model's."
                cause = self._wrong_weight(node) or cause + self._settings(node)
                return [
                    *found.values(),
                    NodeFault(node.name, node.op, self.place(node), None, None, cause),
                ]
            found |= self._apply(repair, lost, least)
        # A fault may fade on these items, and matter on others.
        for name in self._graph.producer if not found else ():
            if (
                name not in self.matches
                and is_float(value := self.values[name])
                and name in self._varying
            ):
                nearest = self._partners(name, value)[:1]
                is_off = name in self._expected or any(4 * self.eps < e < 0.1 for e, _ in nearest)
                if is_off and len(found) < MOST_FAULTS and (repair := self._repair([name])):
                    found |= self._apply(repair, [name], least)
        for node in (node for node in self._graph.nodes if node not in found):
            if len(found) < MOST_FAULTS and (cause := self._wrong_epsilon(node)):
                found[node] = NodeFault(node.name, node.op, self.place(node), 0, 0, cause)
        return list(found.values())

    def _apply(self, repair: _Repair, lost: list[str], least: float) -> dict[Node, NodeFault]:
        before, own = self.values, self._error(repair.partner, self.values[repair.name])
        node, cause = self._explained(repair, lost, own)
        floor = max(self._floor(repair.name), self._model.rounding[repair.partner.place])
        is_off = (
            self._outputs_differ and own.beyond(least)
        ) or own.overall > _TIMES_THE_FLOOR * floor
        self.matches[repair.name] = repair.partner
        self._claimed.add(repair.partner)
        self.values = self._graph.again(
            before, self._reset(repair.name, repair.partner), self._settle
        )
        effect, place = self._effect(before), self.place(node, repair.partner)
        fault = NodeFault(node.name, node.op, place, finite(own.own_size), finite(effect), cause)
        return {node: fault} if is_off or (self._outputs_differ and effect > least) else {}

    def _floor(self, name: str) -> float:
        """The error that one unit in the last place of its nodes' inputs makes in that value."""
        within = self._graph.leading_to([name], self._varying - self.matches.keys())
        nodes = (self._graph.producer[own] for own in within if own in self._graph.producer)
        given = {
            n
            for node in nodes
            for n in node.reads
            if n not in self._graph.producer or n not in within
        }
        rng, moved = np.random.default_rng(0), Values()
        for own in sorted(n for n in given & self._varying if is_float(self.values[n])):
            x = self.values[own]
            moved[own] = np.nextafter(x, rng.choice(np.array([-np.inf, np.inf], x.dtype), x.shape))
        again = self._graph.again(self.values, moved, most=4 * _NODES_AHEAD)[name]
        return max(error_of(self.values[name], again).overall, self.eps)

    def place(self, node: Node, partner: ModelValue | None = None) -> str:
        """By the exporter's metadata, or by the node's weights, or by its values."""
        by_weights = (w.place for error, w in self._weights(node) if error.overall < _NEAR)
        by_value = partner or self.matches.get(node.outputs[0])
        named = self._model.module_named(node.module)
        return named or next(by_weights, None) or (by_value.place if by_value else node.name)

    def _settle(self, name: str, value: Any, into: Matches | None = None) -> Any:
        matches = self.matches if into is None else into
        matches.pop(name, None)
        if not (is_float(value) and name in self._varying and value.size):
            return value
        self.eps = max(self.eps, float(np.finfo(value.dtype).eps))
        tolerance = max(1e-5, 2 * self.eps)
        equal = [one for error, one in self._partners(name, value) if error <= 4 * tolerance]
        for partner in equal[:3]:
            if not self._error(partner, value).beyond(tolerance):
                matches[name] = partner
                self._claimed.update(equal if into is None else ())
                return _like(partner, value)
        return value

    def _partners(self, name: str, value: Array) -> list[tuple[float, ModelValue]]:
        if name not in self._expected:
            return self._model.values.nearest(value)
        last, array = self._last[name], self._expected[name]
        output = ModelValue(
            last.number if last else 1 << 30,
            last.place if last else "",
            last.what if last else "output",
            array,
            array,
        )
        return [(0.0, output)] if array.size == value.size else []

    def _error(self, partner: ModelValue, value: Array) -> Error:
        return error_of(partner.array.reshape(value.shape), value, self.eps)

    def _reset(self, name: str, partner: ModelValue) -> Values:
        return {name: _like(partner, self.values[name])}

    def _lost(self) -> list[str]:
        """The values that lead to a wrong output, and to no value that agrees; in order."""
        floats = {name for name in self._varying if is_float(self.values.get(name))}
        others = floats - self.matches.keys()
        telling = (n for n, one in self.matches.items() if one.sample.min() < one.sample.max())
        others -= self._graph.leading_to(telling, others)
        lost = self._graph.leading_to(
            self._expected.keys() - self.matches.keys(), self._varying - self.matches.keys()
        )
        is_wrong = any(
            name in floats or error_of(x, self.values[name]).overall
            for name, x in self._expected.items()
            if name not in self.matches
        )
        return [
            name for name in self._graph.producer if name in lost and name in others and is_wrong
        ]

    def _repair(self, lost: list[str]) -> _Repair | None:
        for name in lost[:_VALUES_TRIED]:
            tried = []
            for source, partner, is_near in self._candidates(name):
                ahead = Matches()
                new = self._reset(source, partner)
                most = _NODES_AHEAD if source == name else 1
                self._graph.again(self.values, new, lambda n, x: self._settle(n, x, ahead), most)  # noqa: B023
                gain = sum(
                    n in self._expected
                    or (self._graph.producer[n].op not in MOVES and one.number > partner.number)
                    for n, one in ahead.items()
                    if n not in self.matches
                ) + (source in self._expected)
                tried.append(_Repair(source, partner, gain))
                if gain and is_near:
                    return tried[-1]
            if (best := max(tried, key=lambda one: one.gain, default=None)) and best.gain:
                return best
        return None

    def _candidates(self, name: str) -> Iterator[tuple[str, ModelValue, bool]]:
        """Values of the graph and of the model that may be meant to be equal, the likeliest first.

        If the file leaves an op out, a node's input has an equal, and it is the wrong one.
        """
        for source in self._graph.producer[name].reads:
            if source in self.matches and source not in self._expected:
                later = (
                    v for v in self._unclaimed(source) if v.number > self.matches[source].number
                )
                yield from (
                    (source, one, True) for one in sorted(later, key=lambda v: v.number)[:2]
                )
        free = self._unclaimed(name)
        near = [one for one in free[:2] if self._error(one, self.values[name]).overall < _NEAR]
        yield from ((name, one, True) for one in near)
        sources = self._graph.leading_to([name], self._varying - self.matches.keys())
        reads = (
            self.matches.get(n)
            for own in sources
            if own in self._graph.producer
            for n in self._graph.producer[own].reads
        )
        after = max((one.number for one in reads if one), default=0)
        later_ones = sorted(
            (v for v in free if v.number >= after and v not in near), key=lambda v: v.number
        )
        yield from ((name, one, False) for one in later_ones[:_PARTNERS_TRIED])
        # A small epsilon makes a sum equal to its other term, which has a match already.
        for _, one in self._partners(name, self.values[name])[:1]:
            yield from [(name, one, False)] * (one in self._claimed)

    def _unclaimed(self, name: str) -> list[ModelValue]:
        return [
            one for _, one in self._partners(name, self.values[name]) if one not in self._claimed
        ]

    def _effect(self, before: Values) -> float:
        pairs = ((self.values[name], before[name]) for name in self._expected)
        return max(error_of(new, old, self.eps).size for new, old in pairs)

    def _nodes_of(self, names: list[str]) -> list[Node]:
        return list(dict.fromkeys(self._graph.producer[name] for name in names))

    def _suspect(self, nodes: list[Node], default: Node | None = None) -> Node:
        """Among the nodes that lie between two values that can be checked."""
        tests = (self._overflows, self._wrong_weight, self._has_another_shape)
        suspects = (node for test in tests for node in nodes[:_VALUES_TRIED] if test(node))
        return next(suspects, default or next((n for n in nodes if n.op not in MOVES), nodes[0]))

    def _explained(self, repair: _Repair, lost: list[str], own: Error) -> tuple[Node, str]:
        what, place = repair.partner.what, repair.partner.place
        if repair.name in self.matches:
            node = self._graph.producer.get(repair.name, self._graph.producer[lost[0]])
            node = Node(node.name, node.op, (), node.outputs)  # its module is not the one at fault
            return node, f"The file leaves out the {what} that the model computes there."
        between = self._graph.leading_to([repair.name], lost)
        nodes = self._nodes_of([name for name in lost if name in between])
        node = self._suspect(nodes, nodes[-1])
        if self._overflows(node):
            dtype = self.values[node.outputs[0]].dtype
            return (
                node,
                f"It overflows {dtype} or is not a number, where the model's value is finite.",
            )
        if is_quantized(node.op):
            return node, f"Its quantization changes its result by {percent(own.own_size)}."
        last = self._last.get(repair.name)
        if last and any(self.matches.get(name) is last for name in nodes[0].reads):
            return nodes[0], "It comes after the model's last op, whose result the file has right."
        where = f" in {own.confined_to}" if own.confined_to else ""
        size = (
            f"is off by {percent(own.own_size)}" if math.isfinite(own.own_size) else "is not finite"
        )
        cause = f"Given the same input, it {size}{where} against PyTorch's {what}"
        cause += f" in {place}." if place and place != self.place(node, repair.partner) else "."
        if why := self._wrong_weight(node) or self._wrong_epsilon(node, repair.partner):
            return node, f"{cause} {why}"
        others = listed([one.name for one in nodes if one is not node], 3)
        unsure = f" The fault may also be in {others}, which cannot be checked apart from it."
        return node, cause + self._settings(node) + (unsure if others else "")

    def _overflows(self, node: Node) -> bool:
        given, made = (
            [self.values[name] for name in names if is_float(self.values.get(name))]
            for names in (node.reads, node.outputs)
        )
        return all(np.isfinite(x).all() for x in given) and not all(
            (x < np.inf).all() for x in made
        )

    def _has_another_shape(self, node: Node) -> bool:
        value = self.values.get(node.outputs[0])
        return node.op not in MOVES and is_float(value) and not self._model.values.nearest(value)  # type: ignore[arg-type]

    def _weights(self, node: Node) -> Iterator[tuple[Error, ModelValue]]:
        """Each of its weights, with the model's nearest: in its own module, if that has any."""
        for value in (
            self.values[name]
            for name in node.reads
            if name not in self._varying and name in self.values
        ):
            if is_float(value) and value.size > 1:
                nearest = [one for _, one in self._model.weights.nearest(value)]
                own = [w for w in nearest if w.place == self._model.module_named(node.module)]
                pairs = [(self._error(one, value), one) for one in (own or nearest)[:2]]
                yield from sorted(pairs, key=lambda pair: pair[0].overall)[:1]

    def _wrong_weight(self, node: Node) -> str:
        for error, weight in self._weights(node):
            is_its_own = error.overall < _NEAR or weight.place == self._model.module_named(
                node.module
            )
            if is_its_own and error.beyond(max(1e-5, 2 * self.eps)):
                return f"One of its weights differs by {percent(error.overall)} from {weight.what}."
        return ""

    def _wrong_epsilon(self, node: Node, partner: ModelValue | None = None) -> str:
        """It matters on items with little variance, even if not on these."""
        if not (own := node.attributes.get("epsilon")):
            return ""
        known = self._model.epsilons.get(self.place(node, partner))
        if not known or any(math.isclose(own.f, eps, rel_tol=1e-3) for eps in known):
            return ""
        return f"It has epsilon={own.f:.3g}, and the PyTorch model has {min(known):.3g}."

    def _settings(self, node: Node) -> str:
        given: dict[str, Any] = {
            name: f"{one.f:.3g}"
            if one.type == one.FLOAT
            else one.s.decode() or [*one.ints, *(round(x, 6) for x in one.floats)] or one.i
            for name, one in node.attributes.items()
            if one.type in (one.FLOAT, one.FLOATS, one.INT, one.INTS, one.STRING)
        }
        parts = [f"{name}={value}" for name, value in given.items()]
        fixed = (self.values.get(name) for name in node.reads if name not in self._varying)
        parts += [f"the constant {x.item():.3g}" for x in fixed if is_float(x) and x.size == 1]  # type: ignore[union-attr]
        return f" It has {', '.join(parts)}." if parts else ""


@np.errstate(over="ignore")
def _like(partner: ModelValue, value: Array) -> Array:
    return partner.array.reshape(value.shape).astype(value.dtype, copy=False)

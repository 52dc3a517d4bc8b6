"""Ranking a quantized graph's nodes by the outputs' error, and choosing a few to keep in float."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from runner.analysis.numerics import progress
from runner.runtimes.inside.items import OutputsError
from runner.runtimes.inside.looking import Look
from runner.runtimes.inside.quantizers import Group, QuantizedGraph
from runner.runtimes.onnx_graph import Node

_ITEMS_TO_RANK = 4


@dataclass(frozen=True)
class Step:
    nodes: tuple[Node, ...]
    """One, or several of which none helps without the others."""
    left: OutputsError


class FloatSearch:
    """It uses the quantizer's own scales, and no label."""

    def __init__(self, look: Look, quantized: QuantizedGraph) -> None:
        self._look, self._quantized, graph = look, quantized, quantized.float_graph
        self._order = {node.name: number for number, node in enumerate(graph.nodes)}
        self.alone = dict.fromkeys(quantized.groups, 0.0)
        """The outputs' error with only that group rounded."""
        self.causes: dict[Group, str] = {}
        parts = list(look.worst(_ITEMS_TO_RANK))
        for stand_in, few in parts:
            [(feeds, _)] = look.feeds(stand_in, few.calls[0].inputs)
            values = graph.values_for(feeds)
            for group in progress.over(quantized.groups, "Each quantizer alone"):
                rounded = {q.value: quantized.rounded(q, values[q.value]) for q in group.quantizers}
                new = graph.again(values, rounded, quantized.rounding([group]))
                error = few.compare([stand_in.named([new[name] for name in graph.outputs])]).size
                self.alone[group] = math.hypot(
                    self.alone[group], min(error, 1e3) / len(parts) ** 0.5
                )
                if group not in self.causes:
                    self.causes[group] = max(
                        quantized.described(q, values[q.value]) for q in group.quantizers
                    )[1]
        self.nodes = sorted(
            {node for group in self.alone for node in group.owners}, key=self._place
        )

    def worst_group(self, node: Node) -> Group:
        return max(
            (group for group in self.alone if node in group.owners), key=self.alone.__getitem__
        )

    def effect(self, node: Node) -> float:
        """Of all that is rounded for its sake. Small errors add as their squares do."""
        return math.hypot(*(error for group, error in self.alone.items() if node in group.owners))

    def rounded_with(self, kept: Sequence[Node]) -> list[Group]:
        return [group for group in self.alone if not group.owners.issubset(kept)]

    def steps(self) -> Iterator[Step]:
        """Each takes the most error away per node, and is measured on all the items."""
        kept: list[Node] = []
        while left := self.rounded_with(kept):

            def gain(new: frozenset[Node]) -> float:
                gone = (g for g in left if g.owners.issubset((*kept, *new)))  # noqa: B023
                return sum(self.alone[group] ** 2 for group in gone) / len(new)

            best = sorted(
                max((group.owners.difference(kept) for group in left), key=gain), key=self._place
            )
            kept += best
            progress.doing(f"With {len(kept)} of {len(self.nodes)} nodes in float")
            yield Step(tuple(best), self.error_with(kept))

    def without_the_needless(
        self, steps: Sequence[Step], is_enough: Callable[[OutputsError], bool]
    ) -> list[Step]:
        """A node that helped early on may not be needed beside the later ones."""
        kept = list(steps)
        for step in progress.over(
            steps[-2::-1] if len(steps) <= 8 else (), "Quantizing nodes again"
        ):
            others = [one for one in kept if one is not step]
            if is_enough(self.error_with([node for one in others for node in one.nodes])):
                kept = others
        if len(kept) == len(steps):
            return kept
        return [
            Step(step.nodes, self.error_with([node for one in kept[:count] for node in one.nodes]))
            for count, step in enumerate(kept, 1)
        ]

    def error_with(self, kept: Sequence[Node]) -> OutputsError:
        look, graph, outputs = self._look, self._quantized.float_graph, []
        rounding = self._quantized.rounding(self.rounded_with(kept))
        for call in look.items.calls:
            parts = [
                [x[:real] if real else x for x in graph.outputs_for(feeds, rounding)]
                for feeds, real in look.feeds(look.stand_in, call.inputs)
            ]
            joined = [
                np.concatenate(own) if own[1:] else own[0] for own in zip(*parts, strict=True)
            ]
            outputs.append(look.stand_in.named(joined))
        return look.items.compare(outputs)

    def _place(self, node: Node) -> int:
        return self._order.get(node.name, 0)

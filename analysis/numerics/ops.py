"""The ATen ops that a model lowers to."""

import logging
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from ..errors import InputError
from .difference import ROOT
from .observe import describe
from .op_calls import SCALE, OpCall

Ops = dict[str, Counter[str]]
"""For each op, how often it comes from each module."""


@dataclass(frozen=True)
class Lowering:
    calls: list[OpCall]

    @property
    def core(self) -> Ops:
        found: Ops = defaultdict(Counter)
        for call in (call for call in self.calls if call.stage == "core"):
            found[call.op][call.place] += 1
        return dict(sorted(found.items()))


def lower(
    model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], prefix: str = ""
) -> Lowering:
    """`prefix` is left off the modules' names."""
    logging.getLogger("torch.export").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            program = torch.export.export(model, args, kwargs, strict=False)
            return Lowering(calls_in(program, prefix))
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"torch.export cannot trace the model ({describe(error)}).") from None


def changes(baseline: Ops, variant: Ops) -> dict[str, dict[str, dict[str, int]]]:
    def more(one: Ops, other: Ops) -> dict[str, dict[str, int]]:
        grown = (op for op in one if one[op].total() > other.get(op, Counter()).total())
        return {op: dict(one[op] - other.get(op, Counter())) for op in grown}

    return {"added": more(variant, baseline), "removed": more(baseline, variant)}


def calls_in(program: torch.export.ExportedProgram, prefix: str) -> list[OpCall]:
    """As written, where a `linear` is not yet an `addmm`; and as core ops."""
    written = {node.name: str(node.target) for node in program.graph.nodes}
    stages: Any = (("written", program), ("core", program.run_decompositions()))
    calls = []
    for stage, own in stages:
        varying = _varying(own)
        for node in _op_nodes(own):
            paths = [path for path, _ in (node.meta.get("nn_module_stack") or {}).values()]
            path = paths[-1].partition("@")[0].removeprefix(prefix).lstrip(".") if paths else ""
            origins = node.meta.get("from_node") if stage == "core" else None
            source = written.get(origins[0].name if origins else "", str(node.target))
            constant = node.graph is own.graph and node not in varying
            about = str(node.target), path or ROOT, stage, source, _arguments(node)
            calls.append(OpCall(*about, is_constant=constant, rank=_rank(node)))
    return calls


def _op_nodes(program: torch.export.ExportedProgram) -> Iterator[torch.fx.Node]:
    for module in program.graph_module.modules():
        for node in module.graph.nodes if isinstance(module, torch.fx.GraphModule) else ():
            if isinstance(node.target, torch._ops.OpOverload) and "_assert" not in str(node.target):
                yield node


def _varying(program: torch.export.ExportedProgram) -> set[torch.fx.Node]:
    """The nodes that lie between an input and an output, or that write to a tensor."""
    inputs = set(program.graph_signature.user_inputs)
    downstream, upstream = set[torch.fx.Node](), set[torch.fx.Node]()
    for node in program.graph.nodes:
        if node.name in inputs or not downstream.isdisjoint(node.all_input_nodes):
            downstream.add(node)
    for node in reversed(program.graph.nodes):
        writes = isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable
        if node.op == "output" or writes or not upstream.isdisjoint(node.users):
            upstream.add(node)
    return downstream & upstream


def _rank(node: torch.fx.Node) -> int:
    """Of the first input, or of the output where the op adds the axis that it names."""
    adds_axis = any(name in str(node.target) for name in ("unsqueeze", "stack"))
    counted = [node] if adds_axis else node.all_input_nodes
    return getattr(counted[0].meta.get("val"), "ndim", 0) if counted else 0


def _arguments(node: Any) -> dict[str, Any]:
    """Those that are no tensors, with their defaults."""
    declared = node.target._schema.arguments
    given = {one.name: one.default_value for one in declared if one.has_default_value()}
    given |= dict(zip((one.name for one in declared), node.args, strict=False)) | node.kwargs
    found = {
        name: list(value) if isinstance(value, list | tuple) else value
        for name, value in given.items()
        if all(
            isinstance(v, int | float | str)
            for v in (value if isinstance(value, list | tuple) else [value])
        )
    }
    if found.get("stride") == []:
        found["stride"] = found.get("kernel_size")
    if "upsample" in str(node.target):
        old, new = (
            [n if isinstance(n, int) else n.node.hint for n in one.meta["val"].shape[2:]]
            for one in (node.args[0], node)
        )
        found[SCALE] = [b / a for a, b in zip(old, new, strict=True) if a and b]
    return found

"""Listing the ATen ops that an exported model lowers to."""

from collections.abc import Iterator
from typing import Any

import torch

from runner.analysis.numerics.difference import ROOT
from runner.analysis.numerics.target import SCALE, OpCall
from runner.analysis.tensors.torch_internals import schema_of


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
            if schema_of(node.target) and "_assert" not in str(node.target):
                yield node


def _varying(program: torch.export.ExportedProgram) -> set[torch.fx.Node]:
    """The nodes that lie between an input and an output, or that write to a tensor."""
    inputs = set(program.graph_signature.user_inputs)
    downstream, upstream = set[torch.fx.Node](), set[torch.fx.Node]()
    for node in program.graph.nodes:
        if node.name in inputs or not downstream.isdisjoint(node.all_input_nodes):
            downstream.add(node)
    for node in reversed(program.graph.nodes):
        writes = (schema := schema_of(node.target)) and schema.is_mutable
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
    declared = schema_of(node.target).arguments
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

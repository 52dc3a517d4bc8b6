"""The ATen ops that a model lowers to."""

import logging
import warnings
from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from ..errors import InputError
from .difference import ROOT
from .observe import describe

Ops = dict[str, Counter[str]]
"""For each op, how often it comes from each module."""


@dataclass(frozen=True)
class Lowering:
    core: Ops
    written: Ops
    """Before decomposition, where a `linear` is not yet an `addmm`."""


def lower(
    model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], prefix: str = ""
) -> Lowering:
    """`prefix` is left off the modules' names."""
    logging.getLogger("torch.export").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            program = torch.export.export(model, args, kwargs, strict=False)
            return Lowering(_ops(program.run_decompositions(), prefix), _ops(program, prefix))
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"torch.export cannot trace the model ({describe(error)}).") from None


def changes(baseline: Ops, variant: Ops) -> dict[str, dict[str, dict[str, int]]]:
    def more(one: Ops, other: Ops) -> dict[str, dict[str, int]]:
        grown = (op for op in one if one[op].total() > other.get(op, Counter()).total())
        return {op: dict(one[op] - other.get(op, Counter())) for op in grown}

    return {"added": more(variant, baseline), "removed": more(baseline, variant)}


def _ops(program: torch.export.ExportedProgram, prefix: str) -> Ops:
    found: Ops = defaultdict(Counter)
    graphs = (
        m.graph for m in program.graph_module.modules() if isinstance(m, torch.fx.GraphModule)
    )
    for node in (node for graph in graphs for node in graph.nodes):
        if isinstance(node.target, torch._ops.OpOverload) and "_assert" not in str(node.target):
            paths = [path for path, _ in (node.meta.get("nn_module_stack") or {}).values()]
            path = paths[-1].partition("@")[0].removeprefix(prefix).lstrip(".") if paths else ""
            found[str(node.target)][path or ROOT] += 1
    return dict(sorted(found.items()))

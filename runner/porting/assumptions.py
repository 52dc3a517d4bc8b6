"""The sizes at which an export's assumptions fail, as `if length % 8` makes them do at 8."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.utils._sympy.printers import PythonPrinter

from runner.porting.shapes import ExampleCall

Pair = tuple[str, int]
"""An input's name and one of its axes."""


def unmet_at(
    example: ExampleCall, program: ExportedProgram, pairs: tuple[Pair, ...], sizes: range
) -> list[list[int]]:
    """For each assumption, the `sizes` of these axes that break it, if any do.

    Most are harmless, as one on memory layout is. Only a run of the file can tell.
    """
    free: Mapping[Pair, Any] = {
        (name, axis): size.node
        for name, shape in example.sizes_in(program).items()
        for axis, size in enumerate(shape)
        if isinstance(size, torch.SymInt)
    }
    known = {str(node.expr): node.hint for node in free.values()}
    own, shapes = {str(free[pair].expr) for pair in pairs}, free[pairs[0]].shape_env
    found = []
    for guard in dict.fromkeys(shapes.replace(guard.expr) for guard in shapes.guards):
        names = set(map(str, guard.free_symbols))
        if names & own and names <= known.keys():
            holds = compile(PythonPrinter().doprint(guard), "an assumption", "eval")
            found.append([n for n in sizes if not _met(holds, known | dict.fromkeys(own, n))])
    return [broken for broken in found if broken]


def _met(holds: Any, sizes: Mapping[str, int]) -> bool:
    try:
        return bool(eval(holds, {"math": math, "torch": torch}, sizes))
    except ZeroDivisionError:
        return False

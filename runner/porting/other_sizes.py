"""Running a written file at sizes that it was not exported on. An exporter may assume the one."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch.export import ExportedProgram

from runner.analysis.errors import InputError
from runner.analysis.numerics.distances import relative_error
from runner.inspection.rewritten import Rewritten
from runner.porting.shapes import ExampleCall
from runner.rewriting.rewrite import Rewrite
from runner.runtimes.exporting import Form, by_name, inputs_by_name
from runner.runtimes.own_files import OwnOnnxFile, OwnProgram

_ITEMS = 2


@dataclass(frozen=True)
class Axes:
    """Of inputs, by name. They have one size, and vary together."""

    pairs: tuple[tuple[str, int], ...]

    def __str__(self) -> str:
        return " and ".join(f"axis {axis} of {name}" for name, axis in self.pairs)


def at_other_sizes(
    example: ExampleCall, program: ExportedProgram, rewrites: Sequence[Rewrite], path: Path
) -> dict[Axes, float | None]:
    """The file's largest relative error against the rewritten model. None if that raises."""
    model, shapes = Rewritten(example.call.model, rewrites), example.shapes_in(program)
    inputs, form = inputs_by_name(model.model, *example.call.batch), Form.of(example.call.batch)[0]
    groups = defaultdict(list)
    for name, axes in example.free.items():
        for axis in (axis for axis in axes if shapes[name][axis] is None):
            groups[axis, inputs[name].shape[axis]].append((name, axis))
    file = (
        OwnOnnxFile(str(path), optimize=False) if path.suffix == ".onnx" else OwnProgram(str(path))
    )
    batched = {name for (axis, _), pairs in groups.items() if not axis for name, _ in pairs}
    found: dict[Axes, float | None] = {}
    for (axis, size), pairs in groups.items():
        errors: list[float] = []
        for other in (size + 1, 2 * size) if axis else (1, 3):
            given = {n: x[:_ITEMS] if axis and n in batched else x for n, x in inputs.items()}
            for name, _ in pairs:
                places = torch.arange(other, device=given[name].device) % size
                given[name] = given[name].index_select(axis, places)
            args, kwargs = form.filled([x.clone() for x in given.values()])
            try:
                with torch.no_grad():
                    expected = list(by_name(model(*args, **kwargs), "output").values())
            except Exception:
                continue
            try:
                outputs = list(file.run(given, by_keyword=bool(kwargs)).values())
            except InputError:  # it refuses that size, which misleads nobody
                continue
            errors += map(_error, expected, outputs)
        found[Axes(tuple(pairs))] = max(errors, default=None)
    return found


def _error(expected: torch.Tensor, output: torch.Tensor) -> float:
    if expected.shape != output.shape:
        return math.inf
    return relative_error(expected.cpu().double(), output.cpu().double()) if expected.numel() else 0

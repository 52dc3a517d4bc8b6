"""Checking a written file at sizes other than its example's, which an exporter may assume."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram

from runner.analysis.errors import InputError
from runner.analysis.tensors.distances import relative_error
from runner.analysis.tensors.torch_internals import as_python
from runner.analysis.tensors.walking import tensors_in, with_tensors
from runner.inspection.rewritten import Rewritten
from runner.porting.example_call import ExampleCall
from runner.rewriting.rewrite import Rewrite
from runner.runtimes import onnx_engine
from runner.runtimes.exporting import TorchCall, inputs_by_name
from runner.runtimes.in_an_engine import OwnFile
from runner.runtimes.onnx_contents import has_float16
from runner.runtimes.program_files import ProgramEngine

_ITEMS, _SAME_OUTPUTS, _LARGEST_SIZE = 2, 0.01, 1024
InputAxis = tuple[str, int]
"""An input's name and one of its axes."""


@dataclass(frozen=True)
class Axes:
    """Axes of the inputs that have one size, and vary together."""

    pairs: tuple[InputAxis, ...]

    def __str__(self) -> str:
        return " and ".join(f"axis {axis} of {name}" for name, axis in self.pairs)


@dataclass(frozen=True)
class SizeCheck:
    """How the file did at other sizes along some axes."""

    agrees: bool | None
    """At two ordinary sizes. None if the model or the file ran at neither."""
    wrong_at: list[int]
    """The particular sizes at which the model takes another path, and the file does not."""
    refused_at: list[int]


class WrittenFile:
    """A written file, to be checked against the rewritten model that it was made from."""

    def __init__(self, example: ExampleCall, rewrites: Sequence[Rewrite], path: Path) -> None:
        self._example, self._model = example, Rewritten(example.call.model, rewrites)
        self._inputs = inputs_by_name(self._model.model, *example.call.batch)
        engine = (
            onnx_engine.load(str(path), optimize=False, is_narrow=has_float16(path))
            if path.suffix == ".onnx"
            else ProgramEngine(str(path))
        )
        self._file = OwnFile(engine).stand_in(
            TorchCall(self._model.model, self._model, *example.call.batch)
        )

    def is_another_model(self) -> bool:
        """It differs on the very batch that it was exported on, and not by chance."""
        expected = self._expected(self._inputs)
        return _same(expected, self._expected(self._inputs)) and not _same(
            expected, self._outputs(self._inputs)
        )

    def at_other_sizes(self, program: ExportedProgram) -> dict[Axes, SizeCheck]:
        shapes, groups = self._example.shapes_in(program), defaultdict(list)
        for name, axes in self._example.free.items():
            for axis in (axis for axis in axes if shapes[name][axis] is None):
                groups[axis, self._inputs[name].shape[axis]].append((name, axis))
        batched = {name for (axis, _), pairs in groups.items() if not axis for name, _ in pairs}
        few = {name: x[:_ITEMS] if name in batched else x for name, x in self._inputs.items()}
        return {
            Axes(tuple(pairs)): self._along(tuple(pairs), few if axis else self._inputs, program)
            for (axis, _), pairs in groups.items()
        }

    def _along(
        self, pairs: tuple[InputAxis, ...], inputs: dict[str, Tensor], program: ExportedProgram
    ) -> SizeCheck:
        name, axis = pairs[0]
        size, outcomes = inputs[name].shape[axis], dict[int, str]()

        def outcome(other: int) -> str:
            if other not in outcomes:
                places = torch.arange(other, device=inputs[name].device) % size
                resized = {own: inputs[own].index_select(axis, places) for own, _ in pairs}
                outcomes[other] = self._outcome(inputs | resized)
            return outcomes[other]

        ordinary = {outcome(other) for other in ((size + 1, 2 * size) if axis else (1, 3))}
        if "wrong" in ordinary:
            return SizeCheck(False, [], [])
        least, most = self._example.limits_in(program).get(pairs[0], (1, None))
        sizes = range(max(least, 2), min(most or 1 << 62, max(_LARGEST_SIZE, 4 * size)) + 1)
        suspects = _sizes_that_break_guards(self._example, program, pairs, sizes)
        suspects += [[1]] if least == 1 else []  # an export assumes 2 or more without saying so
        found: dict[str, set[int]] = defaultdict(set)
        for broken in suspects:
            nearest = min(broken, key=lambda other: abs(other - size))
            for result in {outcome(other) for other in (*broken[:2], nearest)}:
                found[result].update(n for n in broken if outcomes.get(n, result) == result)
        return SizeCheck(
            "same" in ordinary or None, sorted(found["wrong"]), sorted(found["refused"])
        )

    def _outcome(self, inputs: dict[str, Tensor]) -> str:
        try:
            expected = self._expected(inputs)
        except Exception:
            return "the model raises"
        try:
            return "same" if _same(expected, self._outputs(inputs)) else "wrong"
        except InputError:
            return "refused"

    def _expected(self, inputs: dict[str, Tensor]) -> list[Tensor]:
        args, kwargs = with_tensors(self._example.call.batch, (x.clone() for x in inputs.values()))
        with torch.no_grad():
            return tensors_in(self._model(*args, **kwargs))

    def _outputs(self, inputs: dict[str, Tensor]) -> list[Tensor]:
        given = {name: x.clone() for name, x in inputs.items()}
        return list(self._file(given).values())


def _same(expected: Sequence[Tensor], outputs: Sequence[Tensor]) -> bool:
    return all(error <= _SAME_OUTPUTS for error in map(relative_error, expected, outputs))


def _sizes_that_break_guards(
    example: ExampleCall, program: ExportedProgram, pairs: tuple[InputAxis, ...], sizes: range
) -> list[list[int]]:
    """For each assumption, the `sizes` of these axes that break it, if any do.

    Most are harmless, as one on memory layout is. Only a run of the file can tell.
    """
    free: Mapping[InputAxis, Any] = {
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
            holds = compile(as_python(guard), "an assumption", "eval")
            found.append([n for n in sizes if not _met(holds, known | dict.fromkeys(own, n))])
    return [broken for broken in found if broken]


def _met(holds: Any, sizes: Mapping[str, int]) -> bool:
    try:
        return bool(eval(holds, {"math": math, "torch": torch}, sizes))
    except ZeroDivisionError:
        return False

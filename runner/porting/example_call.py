"""The call that a model is exported on, and which of its sizes may vary."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import torch
from torch.export import ExportedProgram

from runner.analysis.errors import InputError
from runner.analysis.tensors.walking import map_tensors, with_tensors
from runner.inspection.rewritten import Rewritten
from runner.instrument.model_calls import Batch, ModelCall
from runner.rewriting.rewrite import Rewrite
from runner.runtimes.exporting import Form, TorchCall, inputs_by_name

_UNLIMITED = 1 << 30


@dataclass(frozen=True)
class ExampleCall:
    call: ModelCall
    free: dict[str, set[int]]
    """The batch's axis, the length of tokens, and any axis that varied."""
    varied: frozenset[tuple[str, int]]
    items: int
    """In a batch of the code's."""

    def with_fixed(self, axes: Iterable[tuple[str, int]]) -> "ExampleCall":
        fixed = set(axes)
        free = {name: {a for a in own if (name, a) not in fixed} for name, own in self.free.items()}
        return replace(self, free=free)

    def rewritten(self, rewrites: Sequence[Rewrite]) -> TorchCall:
        own = Rewritten(self.call.model, rewrites)
        return TorchCall(own.model, own.forward, *self.call.batch)

    def all_fixed(self, batch_size: int | None) -> "ExampleCall":
        for name, axis in sorted(pair for pair in self.varied if pair[1]):
            raise InputError(
                f"Axis {axis} of {name} varies from batch to batch, so it cannot be fixed. Have "
                "the code pad or resize its inputs to one shape."
            )
        inputs = inputs_by_name(self.call.model, *self.call.batch)
        batch = with_tensors(
            self.call.batch,
            (
                x[torch.arange(batch_size or self.items) % len(x)] if 0 in self.free[n] else x
                for n, x in inputs.items()
            ),
        )
        return ExampleCall(
            replace(self.call, batch=batch), {n: set() for n in inputs}, frozenset(), self.items
        )

    def shapes_in(self, program: ExportedProgram) -> dict[str, list[int | str | None]]:
        """None is a size that may vary."""
        return {
            name: [int(size) if str(size).isdecimal() else None for size in shape]
            for name, shape in self.sizes_in(program).items()
        }

    def limits_in(self, program: ExportedProgram) -> dict[tuple[str, int], tuple[int, int | None]]:
        """The least and the most of each size that may vary only so far."""
        limits: dict[tuple[str, int], tuple[int, int | None]] = {}
        for name, shape in self.sizes_in(program).items():
            for axis, size in enumerate(shape):
                if isinstance(size, torch.SymInt) and (
                    own := program.range_constraints.get(size.node.expr)
                ):
                    most = int(own.upper) if own.upper < _UNLIMITED else None
                    if most or own.lower > 2:  # an export takes any size for at least 2
                        limits[name, axis] = int(own.lower) if own.lower > 2 else 1, most
        return limits

    def sizes_in(self, program: ExportedProgram) -> dict[str, Sequence[int | torch.SymInt]]:
        given = (n for n in program.graph.nodes if n.name in program.graph_signature.user_inputs)
        return {name: node.meta["val"].shape for name, node in zip(self.free, given, strict=True)}


def example_of(calls: Sequence[ModelCall]) -> ExampleCall:
    first = calls[0]
    if first.training:
        raise InputError(
            "The model is in train mode, and port exports a trained one. Give it your evaluation "
            "script, with model.eval() in it."
        )
    if any(
        (one.model, one.part) != (first.model, "") or one.method not in ("", "forward")
        for one in calls
    ):
        raise InputError(
            "The code calls several models, or parts of one, and port writes one file. Call them "
            "from the forward of one module."
        )
    each = [inputs_by_name(one.model, *one.batch) for one in calls]
    if any(Form.of(one.batch) != Form.of(first.batch) for one in calls):
        raise InputError(
            "The code calls the model with several sets of arguments, and a file takes one."
        )
    number = max(
        range(len(calls)), key=lambda n: sum(size > 1 for x in each[n].values() for size in x.shape)
    )
    call, inputs = calls[number], each[number]
    count = next((len(x) for x in inputs.values() if x.ndim), 0)
    free, varied = {}, set()
    for name, x in inputs.items():
        free[name] = {a for a in range(x.ndim) if len({own[name].shape[a] for own in each}) > 1}
        varied |= {(name, axis) for axis in free[name]}
        free[name] |= {0} if x.shape[:1] == (count,) else set()
        free[name] |= {1} if x.ndim == 2 and not x.is_floating_point() else set()
    if count == 1:  # an export fixes any size of 1
        twice = map_tensors(lambda x: torch.cat([x, x]) if x.shape[:1] == (1,) else x, call.batch)
        call = replace(call, batch=twice) if _runs(call, twice) else call
    return ExampleCall(replace(call, gradients=False), free, frozenset(varied), count)


def _runs(call: ModelCall, batch: Batch) -> bool:
    try:
        with torch.no_grad():
            call.model(*batch[0], **batch[1])
    except Exception:
        return False
    return True

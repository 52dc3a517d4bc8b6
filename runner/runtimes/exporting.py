"""One form of a model's call, as a program that takes and returns only tensors."""

import functools
import inspect
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram

from runner.analysis.errors import InputError
from runner.analysis.numerics.state import random_state_kept
from runner.analysis.numerics.target import OpCall
from runner.analysis.tensors.walking import (
    leaves,
    leaves_with_paths,
    map_leaves,
    tensors_by_name,
    tensors_in,
    with_tensors,
)
from runner.runtimes.export_failures import exporting
from runner.runtimes.interface import Forward
from runner.runtimes.lowering import calls_in

_VIEWS = re.compile(r"aten\.(transpose|permute|reshape|view|contiguous|to|dropout)\.")
_PLAIN = bool | int | float | str | torch.dtype | torch.device | None


@dataclass(frozen=True)
class Form:
    """Arguments or outputs, without their values. Other objects, such as a cache, are left out."""

    parts: tuple[Any, ...]
    """Equal for calls that one export can serve."""
    empty: Any = field(compare=False)
    """The same structure, with empty tensors of the same dtypes, devices and numbers of axes."""

    @classmethod
    def of(cls, value: Any) -> "Form":
        def emptied(leaf: Any) -> Any:
            if isinstance(leaf, Tensor):
                return leaf.new_empty([0] * leaf.ndim)
            return leaf if isinstance(leaf, _PLAIN) else None

        empty = map_leaves(emptied, value)
        parts = (
            (at, x.ndim, Tensor) if isinstance(x, Tensor) else (at, x)
            for at, x in leaves_with_paths(empty)
        )
        return cls(tuple(parts), empty)

    @classmethod
    def returned(cls, returned: Any) -> "Form":
        if not tensors_in(returned):
            kind = type(returned).__name__
            raise InputError(f"The model returns a {kind}, which cannot be rebuilt from tensors.")
        return cls.of(returned)

    def filled(self, tensors: Sequence[Tensor | None]) -> Any:
        """With these tensors, in its own dtypes and on its own devices."""
        pairs = zip(tensors, tensors_in(self.empty), strict=True)
        return with_tensors(self.empty, [None if x is None else x.to(like) for x, like in pairs])


def inputs_by_name(model: nn.Module, args: Any, kwargs: Any) -> dict[str, Tensor]:
    for leaf in leaves((args, kwargs)):
        if not isinstance(leaf, Tensor | _PLAIN):
            kind = type(leaf).__name__
            advice = " Pass use_cache=False to generate()." if "Cache" in kind else ""
            raise InputError(
                f"The model is given a {kind}, and an export takes only tensors.{advice}"
            )
    parameters = inspect.signature(model.forward).parameters.values()
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    given = dict(zip(names, args, strict=False)) if len(names) >= len(args) else args
    return tensors_by_name((given, kwargs), "input")


@dataclass(frozen=True)
class TorchCall:
    model: nn.Module
    forward: Forward
    args: Any
    kwargs: Any

    @functools.cached_property
    def inputs(self) -> dict[str, Tensor]:
        return inputs_by_name(self.model, self.args, self.kwargs)

    def on(self, inputs: Iterable[Tensor]) -> "TorchCall":
        return TorchCall(self.model, self.forward, *with_tensors((self.args, self.kwargs), inputs))

    def result(self) -> Any:
        """PyTorch's. The inputs and the random state stay as they are."""
        with random_state_kept(), torch.inference_mode(False), torch.no_grad():
            copied = self.on(x.detach().clone() for x in self.inputs.values())
            return self.forward(*copied.args, **copied.kwargs)

    def program(self, *, fixed_shapes: bool = False) -> ExportedProgram:
        """Its inputs are contiguous, as an engine's are."""
        free = {name: () if fixed_shapes else range(x.ndim) for name, x in self.inputs.items()}
        plain = self.on(x.contiguous() for x in self.inputs.values())
        return program_of(self.model, self.forward, plain.args, plain.kwargs, free)


class TensorsOnly(nn.Module):
    """Calls `forward`, or else the model, with arguments of that form."""

    def __init__(
        self, model: nn.Module, forward: Forward | None, form: Form, names: Sequence[str]
    ) -> None:
        super().__init__()
        self.model, self.training, self._call, self._names = model, model.training, form, names
        self._forward = forward and (lambda *args, **kwargs: forward(*args, **kwargs))

    def forward(self, *tensors: Tensor, **named: Tensor) -> Any:
        given = [*tensors, *(named[name] for name in self._names[len(tensors) :])]
        args, kwargs = with_tensors(self._call.empty, given)
        returned = (self._forward or self.model)(*args, **kwargs)
        if isinstance(returned, Tensor):
            return returned
        outputs = tensors_by_name(returned, "output")
        return outputs if isinstance(returned, Mapping) else tuple(outputs.values())

    def name_inputs(self) -> None:
        """An export names its inputs by the signature."""
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        signature = inspect.Signature([inspect.Parameter(name, kind) for name in self._names])

        def forward(*tensors: Tensor, **named: Tensor) -> Any:
            return TensorsOnly.forward(self, *tensors, **named)

        vars(forward)["__signature__"] = signature
        vars(self)["forward"] = forward


def program_of(
    model: nn.Module, forward: Forward, args: Any, kwargs: Any, free: Mapping[str, Collection[int]]
) -> ExportedProgram:
    """`free` has the axes of each input whose size may vary, unless the model fixes it.

    The program takes by keyword what the model got by keyword. Its modules' names begin `model`.
    """
    inputs, form = inputs_by_name(model, args, kwargs), Form.of((args, kwargs))
    keywords = list(inputs)[len(tensors_in(args)) :]
    with exporting(model=model), torch.inference_mode(False), torch.no_grad():
        examples = {name: x.detach().clone() for name, x in inputs.items()}
        shapes = {
            name: {axis: Dim.AUTO for axis in free.get(name, ()) if x.shape[axis] > 1}
            for name, x in examples.items()
        }
        named = {name: examples.pop(name) for name in keywords}
        module = TensorsOnly(model, forward, form, list(inputs))
        module.name_inputs()
        return export(module, tuple(examples.values()), named, shapes)


def lower(model: nn.Module, args: Any, kwargs: Any, prefix: str = "") -> list[OpCall]:
    """`prefix` is left off the modules' names."""
    with exporting("torch.export cannot trace the model", getattr(model, prefix, model)):
        return calls_in(export(model, args, kwargs), prefix)


def export(module: nn.Module, args: Any, kwargs: Any = None, shapes: Any = None) -> ExportedProgram:
    """Call it, and `to_onnx`, under `exporting`."""
    program = torch.export.export(module, args, kwargs, dynamic_shapes=shapes, strict=False)
    # Attention has other strides once it is decomposed, on which a view of its result would fail.
    views = [node for node in program.graph.nodes if "scaled_dot_product" in str(node.target)]
    for node in views:
        views += [user for user in node.users if _VIEWS.match(str(user.target))]
        if node.target == torch.ops.aten.view.default:
            node.target = torch.ops.aten.reshape.default
    program.graph_module.recompile()
    return program


def to_onnx(program: ExportedProgram, inputs: Sequence[str], **options: Any) -> Any:
    return torch.onnx.export(program, (), input_names=inputs, dynamo=True, verbose=False, **options)

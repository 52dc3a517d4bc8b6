"""One form of a model's call, as a program that takes and returns only tensors."""

import inspect
import logging
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram

from runner.analysis.errors import InputError, one_line
from runner.analysis.numerics.state import random_state_kept
from runner.analysis.tensors.torch_internals import require_torch
from runner.analysis.tensors.walking import (
    leaves,
    leaves_with_paths,
    map_leaves,
    tensors_by_name,
    tensors_in,
    with_tensors,
)
from runner.runtimes.interface import Forward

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
    def returned_by(cls, forward: Forward, args: Any, kwargs: Any) -> "Form":
        with random_state_kept(), torch.no_grad():
            returned = forward(*args, **kwargs)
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


class _TensorsOnly(nn.Module):
    def __init__(
        self, model: nn.Module, forward: Forward, form: Form, names: Sequence[str]
    ) -> None:
        super().__init__()
        self.model, self.training = model, model.training
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        signature = inspect.Signature([inspect.Parameter(name, kind) for name in names])

        def on_tensors(*tensors: Tensor, **named: Tensor) -> Any:
            args, kwargs = with_tensors(form.empty, signature.bind(*tensors, **named).args)
            returned = forward(*args, **kwargs)
            if isinstance(returned, Tensor):
                return returned
            outputs = tensors_by_name(returned, "output")
            return outputs if isinstance(returned, Mapping) else tuple(outputs.values())

        vars(on_tensors)["__signature__"] = signature  # an export names its inputs by this
        self.forward = on_tensors


def program_of(
    model: nn.Module, forward: Forward, args: Any, kwargs: Any, free: Mapping[str, Collection[int]]
) -> ExportedProgram:
    """`free` has the axes of each input whose size may vary, unless the model fixes it.

    The program takes by keyword what the model got by keyword. Its modules' names begin `model`.
    """
    inputs, form = inputs_by_name(model, args, kwargs), Form.of((args, kwargs))
    keywords = list(inputs)[len(tensors_in(args)) :]
    with exporting(), torch.inference_mode(False), torch.no_grad():
        examples = {name: x.detach().clone() for name, x in inputs.items()}
        shapes = {
            name: {axis: Dim.AUTO for axis in free.get(name, ()) if x.shape[axis] > 1}
            for name, x in examples.items()
        }
        named = {name: examples.pop(name) for name in keywords}
        module = _TensorsOnly(model, forward, form, list(inputs))
        return export(module, tuple(examples.values()), named, shapes)


def export(module: nn.Module, args: Any, kwargs: Any = None, shapes: Any = None) -> ExportedProgram:
    """Call it, and `to_onnx`, under `exporting`."""
    return torch.export.export(module, args, kwargs, dynamic_shapes=shapes, strict=False)


def to_onnx(program: ExportedProgram, inputs: Sequence[str], **options: Any) -> Any:
    return torch.onnx.export(program, (), input_names=inputs, dynamo=True, verbose=False, **options)


@contextmanager
def exporting(refusal: str = "The model cannot be exported") -> Iterator[None]:
    """Quiets the exporters, and turns their failure into an `InputError` with its first cause."""
    require_torch("2.6", "Exporting a model")
    for name in ("torch.onnx", "torch.export", "onnxscript", "onnx_ir"):
        logging.getLogger(name).setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    except InputError:
        raise
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        why = one_line(cause)
        if "data-dependent" in str(cause):
            why = f"its control flow or a shape depends on a tensor's values; {why}"
        raise InputError(f"{refusal} ({why}).") from None

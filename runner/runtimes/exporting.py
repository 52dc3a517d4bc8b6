"""One form of a model's call, as a program that takes and returns only tensors."""

import inspect
import logging
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram
from torch.utils._pytree import (
    TreeSpec,
    tree_flatten,
    tree_flatten_with_path,
    tree_leaves,
    tree_unflatten,
)

from runner.analysis.errors import InputError
from runner.analysis.numerics.observe import describe
from runner.analysis.numerics.state import random_state_kept
from runner.runtimes.interface import Forward

_PLAIN = bool | int | float | str | torch.dtype | torch.device | None


@dataclass(frozen=True)
class Form:
    """Arguments or outputs, without their tensors. Other objects, such as a cache, are left out."""

    spec: TreeSpec
    leaves: tuple[Any, ...]

    @classmethod
    def of(cls, tree: Any) -> tuple["Form", list[Tensor]]:
        leaves, spec = tree_flatten(tree)
        kept = (
            Tensor if isinstance(x, Tensor) else x if isinstance(x, _PLAIN) else None
            for x in leaves
        )
        return cls(spec, tuple(kept)), [x for x in leaves if isinstance(x, Tensor)]

    def filled(self, tensors: Sequence[Tensor | None]) -> Any:
        remaining = iter(tensors)
        return tree_unflatten(
            [next(remaining) if x is Tensor else x for x in self.leaves], self.spec
        )


@dataclass(frozen=True)
class Template:
    """What PyTorch returns for one form of call."""

    form: Form
    names: list[str]
    like: list[Tensor]
    """Empty, with each tensor's dtype, device and number of axes."""

    @classmethod
    def by(cls, forward: Forward, args: Any, kwargs: Any) -> "Template":
        with random_state_kept(), torch.no_grad():
            returned = forward(*args, **kwargs)
        form, tensors = Form.of(returned)
        if not tensors:
            kind = type(returned).__name__
            raise InputError(f"The model returns a {kind}, which cannot be rebuilt from tensors.")
        return cls(
            form, list(by_name(returned, "output")), [x.new_empty([0] * x.ndim) for x in tensors]
        )

    def filled(self, tensors: Sequence[Tensor | None]) -> Any:
        pairs = zip(tensors, self.like, strict=True)
        return self.form.filled([None if x is None else x.to(like) for x, like in pairs])


def by_name(tree: Any, unnamed: str) -> dict[str, Tensor]:
    """Each tensor in order, under its key, or else under `unnamed` and a number."""
    found: dict[str, Tensor] = {}
    for path, leaf in tree_flatten_with_path(tree)[0]:
        if isinstance(leaf, Tensor):
            key = str(getattr(path[-1], "key", getattr(path[-1], "name", ""))) if path else ""
            numbered = f"{unnamed}_{len(found)}" if found else unnamed
            found[key if key.isidentifier() and key not in found else numbered] = leaf
    return found


def inputs_by_name(model: nn.Module, args: Any, kwargs: Any) -> dict[str, Tensor]:
    for leaf in tree_leaves((args, kwargs)):
        if not isinstance(leaf, Tensor | _PLAIN):
            kind = type(leaf).__name__
            advice = " Pass use_cache=False to generate()." if "Cache" in kind else ""
            raise InputError(
                f"The model is given a {kind}, and an export takes only tensors.{advice}"
            )
    parameters = inspect.signature(model.forward).parameters.values()
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    given = dict(zip(names, args, strict=False)) if len(names) >= len(args) else args
    return by_name((given, kwargs), "input")


class _TensorsOnly(nn.Module):
    def __init__(
        self, model: nn.Module, forward: Forward, form: Form, names: Sequence[str]
    ) -> None:
        super().__init__()
        self.model, self.training = model, model.training
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        signature = inspect.Signature([inspect.Parameter(name, kind) for name in names])

        def on_tensors(*tensors: Tensor, **named: Tensor) -> Any:
            args, kwargs = form.filled(signature.bind(*tensors, **named).args)
            returned = forward(*args, **kwargs)
            if isinstance(returned, Tensor):
                return returned
            outputs = by_name(returned, "output")
            return outputs if isinstance(returned, Mapping) else tuple(outputs.values())

        vars(on_tensors)["__signature__"] = signature  # an export names its inputs by this
        self.forward = on_tensors


def program_of(
    model: nn.Module, forward: Forward, args: Any, kwargs: Any, free: Mapping[str, Collection[int]]
) -> ExportedProgram:
    """`free` has the axes of each input whose size may vary, unless the model fixes it.

    The program takes by keyword what the model got by keyword. Its modules' names begin `model`.
    """
    inputs, form = inputs_by_name(model, args, kwargs), Form.of((args, kwargs))[0]
    keywords = list(inputs)[len(Form.of(args)[1]) :]
    with exporting(), torch.inference_mode(False), torch.no_grad():
        examples = {name: x.detach().clone() for name, x in inputs.items()}
        shapes = {
            name: {axis: Dim.AUTO for axis in free.get(name, ()) if x.shape[axis] > 1}
            for name, x in examples.items()
        }
        named = {name: examples.pop(name) for name in keywords}
        module = _TensorsOnly(model, forward, form, list(inputs))
        return torch.export.export(
            module, tuple(examples.values()), named, dynamic_shapes=shapes, strict=False
        )


@contextmanager
def exporting() -> Iterator[None]:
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
        why = describe(cause)
        if "data-dependent" in str(cause):
            why = f"its control flow or a shape depends on a tensor's values; {why}"
        raise InputError(f"The model cannot be exported ({why}).") from None

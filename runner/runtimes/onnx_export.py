"""Writing one form of a model's call as an ONNX file."""

import logging
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import TreeSpec, tree_flatten, tree_unflatten

from runner.analysis.errors import InputError
from runner.analysis.numerics.observe import describe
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


def refuse_objects(args: Any, kwargs: Any) -> None:
    for leaf in tree_flatten((args, kwargs))[0]:
        if not isinstance(leaf, Tensor | _PLAIN):
            kind = type(leaf).__name__
            advice = " Pass use_cache=False to generate()." if "Cache" in kind else ""
            raise InputError(f"The model is given a {kind}, and ONNX takes only tensors.{advice}")


class _Flat(nn.Module):
    def __init__(self, model: nn.Module, forward: Forward, arguments: Form) -> None:
        super().__init__()
        self.model, self.training = model, model.training
        self._forward, self._arguments = forward, arguments

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        args, kwargs = self._arguments.filled(tensors)
        return tuple(Form.of(self._forward(*args, **kwargs))[1])


def export(
    model: nn.Module, forward: Forward, arguments: Form, tensors: Sequence[Tensor], path: Path
) -> None:
    """Every size that the model does not fix may vary. Input n is named inputN."""
    for name in ("torch.onnx", "torch.export", "onnxscript", "onnx_ir"):
        logging.getLogger(name).setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(), torch.inference_mode(False), torch.no_grad():
            warnings.simplefilter("ignore")
            examples = tuple(x.detach().clone() for x in tensors)
            free = tuple(
                {a: torch.export.Dim.AUTO for a in range(x.ndim) if x.shape[a] > 1}
                for x in examples
            )
            flat = _Flat(model, forward, arguments)
            program = torch.export.export(flat, examples, dynamic_shapes=(free,), strict=False)
            names = [f"input{number}" for number in range(len(examples))]
            torch.onnx.export(program, (), path, input_names=names, dynamo=True, verbose=False)
    except InputError:
        raise
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        why = describe(cause)
        if "data-dependent" in str(cause):
            why = f"its control flow or a shape depends on a tensor's values; {why}"
        raise InputError(f"The model cannot be exported to ONNX ({why}).") from None

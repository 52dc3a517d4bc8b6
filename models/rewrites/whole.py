"""A module that a target runs as one op, and that therefore stays one node on export."""

import copy
import hashlib
import io
import pickle
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call

DOMAIN = "seedtrial_whole"
_is_exporting = getattr(torch.compiler, "is_exporting", torch.compiler.is_compiling)  # from 2.7
_SCALARS = {bool: "bool", int: "int", float: "float"}


@dataclass(frozen=True)
class WholeOp:
    name: str
    schema: str
    """Its inputs, then its weights, then the numbers among its attributes."""
    inputs: int
    weights: tuple[str, ...]
    module: Callable[[], nn.Module]

    def compute(self, *arguments: Any) -> Tensor:
        weights = dict(zip(self.weights, arguments[self.inputs :], strict=False))
        output: Tensor = functional_call(self.module(), weights, arguments[: self.inputs])
        return output.clone(memory_format=torch.contiguous_format)  # it may not alias an input

    def define(self) -> None:
        if self.name not in defined:
            op = torch.library.custom_op(
                f"{DOMAIN}::{self.name}", self.compute, mutates_args=(), schema=self.schema
            )
            op.register_fake(self.compute)
            defined[self.name] = self


defined: dict[str, WholeOp] = {}
_by_form: dict[object, WholeOp] = {}
Examples = dict[str, list[tuple[tuple[int, ...], torch.dtype]]]
_onnx: ContextVar[Examples | None] = ContextVar("onnx", default=None)


class KeptWhole(nn.Module):
    """It has the old module's weights under their names. No other rewrite acts inside it."""

    def __init__(self, old: nn.Module) -> None:
        super().__init__()
        vars(self).update(old=old, _parameters=old._parameters, _buffers=old._buffers)
        vars(self).update(
            _modules=old._modules, _non_persistent_buffers_set=old._non_persistent_buffers_set
        )
        self._settings = _SettingsDigest.of(old)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        old: nn.Module = vars(self)["old"]
        old.training = self.training
        if not _is_exporting():
            with torch._C.DisableTorchFunction():
                return old(*args, **kwargs)
        inputs = [x for x in (*args, *kwargs.values()) if x is not None]
        if kwargs or not all(isinstance(x, Tensor) for x in args):
            raise TypeError(
                f"to stay whole, {type(old).__name__} must take only tensors, by position"
            )
        weights = dict(self.named_parameters()) | dict(self.named_buffers())
        numbers = {
            name: value
            for name, value in vars(old).items()
            if type(value) in _SCALARS and name != "training" and not name.startswith("_")
        }
        op = _op_for(old, self._settings, len(inputs), tuple(weights), numbers)
        tensors = [*inputs, *weights.values()]
        output = getattr(getattr(torch.ops, DOMAIN), op.name)(*tensors, *numbers.values())
        if (examples := _onnx.get()) is None:
            return output
        examples.setdefault(op.name, [(_hinted(x.shape), x.dtype) for x in tensors])
        name = f"{DOMAIN}::{op.name}"
        return torch.onnx.ops.symbolic(
            name, tensors, dtype=output.dtype, shape=output.shape, version=1
        )


@contextmanager
def as_onnx_nodes() -> Iterator[Examples]:
    """Meanwhile an export makes ONNX nodes of them. Gives the tensors' forms at each op's call."""
    examples: Examples = {}
    token = _onnx.set(examples)
    try:
        yield examples
    finally:
        _onnx.reset(token)


def _hinted(shape: Sequence[Any]) -> tuple[int, ...]:
    """The example's sizes, without fixing them in the export."""
    return tuple(size.node.hint if isinstance(size, torch.SymInt) else size for size in shape)


class _SettingsDigest(pickle.Pickler):
    """All of a module but its weights. Two modules share an op only if this is the same."""

    @classmethod
    def of(cls, module: nn.Module) -> bytes:
        cls(written := io.BytesIO()).dump(_without_weights(module))
        return hashlib.sha256(written.getvalue()).digest()

    def persistent_id(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return f"{value.dtype} {value.shape} {value.tolist()}"
        return id(value) if isinstance(value, FunctionType | type) else None


def _op_for(
    old: nn.Module, settings: bytes, inputs: int, weights: tuple[str, ...], numbers: dict[str, Any]
) -> WholeOp:
    form = settings, inputs, weights, repr(numbers), old.training
    if form not in _by_form:
        stem = re.sub(r"\W", "_", type(old).__name__).lower()
        name = next(n for n in (stem, *(f"{stem}_{k}" for k in range(2, 9999))) if n not in defined)
        names = [f"input{n}" for n in range(inputs)] + [f"weight{n}" for n in range(len(weights))]
        arguments = [f"Tensor {name}" for name in names]
        arguments += [f"{_SCALARS[type(value)]} {key}_" for key, value in numbers.items()]
        template = _without_weights(old)
        schema = f"({', '.join(arguments)}) -> Tensor"
        _by_form[form] = WholeOp(name, schema, inputs, weights, lambda: template)
        _by_form[form].define()
    return _by_form[form]


def _without_weights(module: nn.Module) -> nn.Module:
    bare = copy.copy(module)
    for kind in ("_parameters", "_buffers"):
        vars(bare)[kind] = dict.fromkeys(vars(module)[kind])
    for kind in ("_forward_hooks", "_forward_pre_hooks"):
        vars(bare)[kind] = {}
    parts = module._modules.items()
    vars(bare)["_modules"] = {n: None if m is None else _without_weights(m) for n, m in parts}
    return bare

"""Calling a replacement with the arguments that were meant for the original."""

import functools
import inspect
from collections.abc import Iterator
from types import FunctionType
from typing import Any

import torch

from runner.analysis.errors import InputError
from runner.analysis.tensors.torch_internals import with_the_real_signature
from runner.rewriting.rewrite import Rewrite
from runner.rewriting.spellings import Function

CallArguments = tuple[tuple[Any, ...], dict[str, Any]]


def call_replacement(
    rewrite: Rewrite,
    replacement: Function,
    original: Function,
    filled: CallArguments | None,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """With the caller's own arguments, or else with the nearest form that the replacement takes.

    `filled` is the call as torch dispatches it: by keyword, and with every default.
    """
    signature = _signature(replacement)
    for form_args, form_kwargs in _forms(signature, original, (args, kwargs), filled):
        try:
            output = replacement(*form_args, **form_kwargs)
        except TypeError:
            if signature and _binds(signature, form_args, form_kwargs):
                raise
        except KeyError as error:  # it looks in **kwargs for a default that the caller left out
            if not (filled and error.args and error.args[0] in filled[1].keys() - form_kwargs):
                raise
        else:
            # A plain Python function may work by its effects alone.
            if output is None and (filled or not isinstance(original, FunctionType)):
                raise InputError(f"{rewrite.replacement} returned None; return the op's result.")
            return output
    given = [type(arg).__name__ for arg in args] + [f"{name}=..." for name in kwargs]
    takes = f"({', '.join(signature.parameters)})" if signature else ""
    raise InputError(
        f"{rewrite.replacement}{takes} has the wrong signature: the model calls "
        f"{rewrite.target}({', '.join(given)}). Accept those arguments."
    )


def in_place(compute: Function, tensor: torch.Tensor, /, *args: Any, **kwargs: Any) -> Any:
    """`compute` as an in-place op. It gets a copy, which it may keep for its backward."""
    output = compute(tensor.clone(), *args, **kwargs)
    return output if output is NotImplemented else tensor.copy_(output)


def _forms(
    signature: inspect.Signature | None,
    original: Function,
    passed: CallArguments,
    filled: CallArguments | None,
) -> Iterator[CallArguments]:
    yield passed
    args, kwargs = filled or passed
    defaults, taken = _defaults(original), signature.parameters if signature else {}
    if filled and signature:
        yield filled
    needed = {
        name: value
        for name, value in kwargs.items()
        if name in taken
        or not (
            name.startswith("_")
            or name == "inplace"  # the swap itself writes the result back
            or _is_default(value, defaults.get(name, NotImplemented))
        )
    }
    yield args, needed


@functools.lru_cache(64)
def _cached_signature(function: Function) -> inspect.Signature:
    return inspect.signature(function)


def _signature(function: Function) -> inspect.Signature | None:
    try:
        return _cached_signature(getattr(function, "forward", function))
    except (TypeError, ValueError):  # a built-in has none
        return None


def _binds(signature: inspect.Signature, args: Any, kwargs: dict[str, Any]) -> bool:
    try:
        signature.bind(*args, **kwargs)
    except TypeError:
        return False
    return True


def _defaults(function: Function) -> dict[str, Any]:
    if not isinstance(function, FunctionType):
        return {"approximate": "none"}  # nn.GELU spells it out, and a built-in has no signature
    chosen = with_the_real_signature(function)
    return {name: p.default for name, p in _cached_signature(chosen).parameters.items()}


def _is_default(value: Any, default: Any) -> bool:
    return type(value) is type(default) and value == default

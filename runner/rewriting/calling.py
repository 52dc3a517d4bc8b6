"""Calling a replacement with the arguments that were meant for the original."""

import functools
import inspect
from types import FunctionType
from typing import Any

from runner.analysis.errors import InputError
from runner.rewriting.rewrite import Rewrite
from runner.rewriting.spellings import Function


def call_replacement(
    rewrite: Rewrite, replacement: Function, original: Function, /, *args: Any, **kwargs: Any
) -> Any:
    """Defaults that torch filled in are left out if the replacement does not take them."""
    signature = _signature(replacement)
    if signature and kwargs and not _binds(signature, args, kwargs):
        defaults = _defaults(original)
        kwargs = {
            name: value
            for name, value in kwargs.items()
            if name in signature.parameters
            or not (name.startswith("_") or _is_default(value, defaults.get(name, NotImplemented)))
        }
    try:
        output = replacement(*args, **kwargs)
    except TypeError:
        if signature is None or _binds(signature, args, kwargs):
            raise
        given = [type(arg).__name__ for arg in args] + [f"{name}=..." for name in kwargs]
        raise InputError(
            f"{rewrite.replacement}({', '.join(signature.parameters)}) has the wrong signature: "
            f"the model calls {rewrite.target}({', '.join(given)}). Accept those arguments."
        ) from None
    if output is None:
        raise InputError(f"{rewrite.replacement} returned None; return the op's result.")
    return output


@functools.lru_cache(64)
def _cached_signature(function: Function) -> inspect.Signature:
    return inspect.signature(function)


def _signature(function: Function) -> inspect.Signature | None:
    try:
        return _cached_signature(function)
    except (TypeError, ValueError):  # a built-in has none
        return None


def _binds(signature: inspect.Signature, args: Any, kwargs: dict[str, Any]) -> bool:
    try:
        signature.bind(*args, **kwargs)
    except TypeError:
        return False
    return True


def _defaults(function: Function) -> dict[str, Any]:
    if isinstance(function, FunctionType):
        return {name: p.default for name, p in _cached_signature(function).parameters.items()}
    return {"approximate": "none"}  # nn.GELU spells it out, and a built-in has no signature


def _is_default(value: Any, default: Any) -> bool:
    return type(value) is type(default) and value == default

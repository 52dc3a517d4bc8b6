"""Taking the calls of a Python function, whatever names it has been imported under."""

import functools
import inspect
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch

Handler = Callable[[FunctionType, tuple[Any, ...], dict[str, Any]], Any]
"""Takes the function as it was, and the arguments exactly as the caller passed them."""

_originals: dict[FunctionType, FunctionType] = {}
_taken: set[tuple[FunctionType, str]] = set()


def intercept(function: FunctionType, handler: Handler, purpose: str) -> None:
    """Replace the function's code for good, once for each purpose."""
    if (function, purpose) in _taken:
        return
    _taken.add((function, purpose))
    code, before = function.__code__, copy_function(function, function.__globals__)
    _originals.setdefault(function, before)
    # A function accepts only code that has as many free variables as its own.
    free = ", ".join(code.co_freevars)
    source = (
        f"def outer({free}):\n"
        "    def inner(*_args, **_kwargs):\n"
        "        _handler = 'handler'\n"
        "        return _handler(_args, _kwargs)\n"
        f"        [{free}]\n"
        "    return inner"
    )
    namespace: dict[str, Any] = {}
    exec(source, namespace)
    inner = namespace["outer"](*code.co_freevars).__code__
    call = functools.partial(handler, before)
    # So that `inspect`, and TorchScript through it, still find the source and the signature.
    vars(function).setdefault("__signature__", inspect.signature(function))
    vars(function).setdefault("__wrapped__", before)
    function.__code__ = inner.replace(
        co_consts=tuple(call if value == "handler" else value for value in inner.co_consts),
        co_name=code.co_name,
        co_filename=code.co_filename,
        co_firstlineno=code.co_firstlineno,
    )


def give_apply_python_code() -> None:
    """From torch 2.14 on, an autograd function's `apply` is native, and has no code to replace."""
    native = vars(torch.autograd.Function)["apply"]

    def apply(cls: type, *args: Any, **kwargs: Any) -> Any:
        return native(cls, *args, **kwargs)

    if not isinstance(native, classmethod):
        torch.autograd.Function.apply = classmethod(apply)  # type: ignore[assignment]


def as_written(function: FunctionType) -> FunctionType:
    return _originals.get(function, function)


def copy_function(function: FunctionType, namespace: dict[str, Any]) -> FunctionType:
    copy = FunctionType(
        function.__code__, namespace, function.__name__, function.__defaults__, function.__closure__
    )
    copy.__kwdefaults__, copy.__qualname__ = function.__kwdefaults__, function.__qualname__
    return copy


_DISPATCH_CHECKS = ("has_torch_function", "has_torch_function_unary", "has_torch_function_variadic")


@functools.cache
def undispatched(function: FunctionType) -> FunctionType | None:
    """A copy of one of torch's Python functions that runs its body without dispatching again.

    A mode is off inside a function that it lets through, so it would miss the linear maps in
    `multi_head_attention_forward`. The copy can be called with the mode on.
    """
    function = as_written(function)
    if not set(_DISPATCH_CHECKS) & set(function.__code__.co_names):
        return None
    never = dict.fromkeys(_DISPATCH_CHECKS, lambda *_: False)
    return copy_function(function, function.__globals__ | never)

"""Reaching the calls that a `TorchFunctionMode` would not see."""

import functools
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
import torch.utils.checkpoint

from runner.rewriting.interception import as_written, copy_function
from runner.rewriting.spellings import Function

_DISPATCH_CHECKS = ("has_torch_function", "has_torch_function_unary", "has_torch_function_variadic")


@functools.cache
def body(function: FunctionType) -> Function | None:
    """A copy of one of torch's Python functions that runs its body without dispatching again.

    A mode is off inside a function that it lets through, so it would miss the linear maps in
    `multi_head_attention_forward`. The copy can be called with the mode on.
    """
    function = as_written(function)
    if not set(_DISPATCH_CHECKS) & set(function.__code__.co_names):
        return None
    never = dict.fromkeys(_DISPATCH_CHECKS, lambda *_: False)
    return copy_function(function, function.__globals__ | never)


def wrap_checkpointed(wrap: Callable[[Function], Function]) -> None:
    """Pass every checkpointed function through `wrap` from now on.

    Checkpointing computes a block again during backward, outside any mode, which would silently
    give the baseline's gradient. The hooks lie below `checkpoint` itself, so that they hold however
    that was imported.
    """
    module: Any = torch.utils.checkpoint
    reentrant, other = (
        module.CheckpointFunction.apply,
        module._checkpoint_without_reentrant_generator,
    )
    module.CheckpointFunction.apply = lambda function, *args: reentrant(wrap(function), *args)
    module._checkpoint_without_reentrant_generator = lambda function, /, *args, **kwargs: other(
        wrap(function), *args, **kwargs
    )


def watch_torchscript(notice: Callable[[str], None]) -> None:
    """Call `notice` with the name of each TorchScript function or module that runs."""

    def watch(kind: Any) -> None:
        call = kind.__call__

        def noticed(script: Any, /, *args: Any, **kwargs: Any) -> Any:
            notice(script.name)
            return call(script, *args, **kwargs)

        kind.__call__ = noticed

    watch(torch._C.ScriptFunction)
    watch(torch._C.ScriptMethod)

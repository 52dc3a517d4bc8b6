"""What torch runs outside any function mode: checkpointed blocks, and TorchScript."""

import functools
from typing import Any

from runner.analysis.tensors.torch_internals import check_version
from runner.patches import patch
from runner.rewriting.in_force import active, running
from runner.rewriting.spellings import Function


def _checkpoint(native: Any, function: Function, /, *args: Any, **kwargs: Any) -> Any:
    """A checkpointed block is computed again outside any mode, which would lose the swaps."""
    swaps = active()
    if swaps is None:
        return native(function, *args, **kwargs)
    scope = swaps.scope()

    def checkpointed(*args: Any, **kwargs: Any) -> Any:
        if active():
            return function(*args, **kwargs)
        outer, running.recomputing = running.recomputing, scope
        try:
            with swaps:
                return function(*args, **kwargs)
        finally:
            running.recomputing = outer

    return native(checkpointed, *args, **kwargs)


def _call_torchscript(native: Any, script: Any, /, *args: Any, **kwargs: Any) -> Any:
    if (swaps := active()) and not all(swap.is_module for swap in swaps.all):
        swaps.note_missed("torchscript_call", script.name, swaps.scope()[0])
    return native(script, *args, **kwargs)


@functools.cache
def patch_torch() -> None:
    """These stay, since a model may keep its swaps, and they do nothing where none is in force."""
    check_version()
    patch("torch.utils.checkpoint:CheckpointFunction.apply", _checkpoint)
    patch("torch.utils.checkpoint:_checkpoint_without_reentrant_generator", _checkpoint)
    patch("torch.utils.checkpoint:_checkpoint_without_reentrant_generator_impl", _checkpoint)
    patch("torch._C:ScriptFunction.__call__", _call_torchscript)
    patch("torch._C:ScriptMethod.__call__", _call_torchscript)

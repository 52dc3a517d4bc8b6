"""A model under `torch.compile`, with its default compiler."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn

from runner.analysis.errors import InputError, one_line
from runner.cache.recording import unrecorded
from runner.cache.run_folder import shared_scratch
from runner.runtimes.interface import Forward, Runtime

_FORMS_COMPILED = 64


class Compiled(Runtime):
    def __init__(self) -> None:
        from torch._inductor import config

        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(shared_scratch() / "inductor")
        config.compile_threads = 1  # its helpers would be taken for processes of the run
        config.fallback_random = True  # so that both arms drop out the same units
        torch._dynamo.config.recompile_limit = _FORMS_COMPILED
        torch._dynamo.config.fail_on_recompile_limit_hit = True  # or it goes on uncompiled
        self._compiled: WeakKeyDictionary[nn.Module, Any] = WeakKeyDictionary()
        self._compile = getattr(torch.compile, "__wrapped__", torch.compile)

    def __call__(self, model: nn.Module, forward: Forward, args: Any, kwargs: Any) -> Any:
        try:
            with unrecorded(), _plain_modules():
                if model not in self._compiled:
                    self._compiled[model] = self._compile(_call)
                output = self._compiled[model](model, *args, **kwargs)
        except (
            torch._dynamo.exc.TorchDynamoException,
            torch._dynamo.exc.FailOnRecompileLimitHit,
        ) as error:
            raise InputError(
                f"torch.compile cannot compile the model ({one_line(error)})."
            ) from None
        if not torch._dynamo.utils.counters["stats"]["unique_graphs"]:
            raise InputError(
                "torch.compile made no graph of the model, so this would change nothing. Is "
                "TORCHDYNAMO_DISABLE or TORCH_COMPILE_DISABLE set?"
            )
        return output


def _call(model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return model(*args, **kwargs)


@contextmanager
def _plain_modules() -> Iterator[None]:
    """Without our own hook on every module's call, which would be compiled too."""
    hooked = nn.Module.__call__
    setattr(nn.Module, "__call__", nn.Module._wrapped_call_impl)  # noqa: B010
    try:
        yield
    finally:
        setattr(nn.Module, "__call__", hooked)  # noqa: B010

"""Copies of a module to run, in any mode and dtype, so that the user's own stays as it is."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from .call import in_dtype
from .state import copy_module

Side = Callable[..., Any]
_COSTLY_MODULES, _COSTLY_WEIGHTS = 40, 1 << 20


def module_of(side: Side) -> nn.Module | None:
    owner = getattr(side, "__self__", side)
    return owner if isinstance(owner, nn.Module) else None


class Copies:
    """The copy of a large module is used again, once what a call changed has been put back."""

    def __init__(self, side: Side, *, is_a_copy: bool = False) -> None:
        """One that `is_a_copy` already is used as it is, and only once."""
        self._side, self._module, self._is_a_copy = side, module_of(side), is_a_copy
        self._kept: dict[torch.dtype | None, nn.Module] = {}
        self._costly = self._module is not None and (
            len(list(self._module.modules())) > _COSTLY_MODULES
            or sum(weight.numel() for weight in self._module.parameters()) > _COSTLY_WEIGHTS
        )

    @contextmanager
    def borrowed(
        self, mode: str | None, dtype: torch.dtype | None
    ) -> Iterator[tuple[Side, nn.Module]]:
        """What to call, and the module that holds its weights."""
        if self._module is None:
            yield self._side, nn.Module()
            return
        if (module := self._kept.pop(dtype, None)) is None:
            module = in_dtype(self._module if self._is_a_copy else copy_module(self._module), dtype)
        parts = list(module.modules()) if self._costly else []
        attributes, versions = [_attributes(part) for part in parts], _versions(parts)
        if mode:
            module.train(mode == "train")
        is_whole = self._side is self._module
        yield module if is_whole else getattr(module, self._side.__name__), module
        if self._costly and _versions(parts) == versions:
            for part, before in zip(parts, attributes, strict=True):
                vars(part).clear()
                vars(part).update(before)
            self._kept[dtype] = module


def _attributes(module: nn.Module) -> dict[str, Any]:
    found = {k: v.copy() if type(v) in (list, dict) else v for k, v in vars(module).items()}
    found["_buffers"] = {k: v if v is None else v.clone() for k, v in module._buffers.items()}
    return found


def _versions(modules: list[nn.Module]) -> list[int]:
    return [w._version for m in modules for w in m._parameters.values() if w is not None]

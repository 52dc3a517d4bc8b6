"""Which module holds which, and which is a copy of which, as the script builds its models."""

import itertools
import os
from collections.abc import Iterator
from typing import Any
from weakref import WeakValueDictionary

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from runner.analysis.tensors.torch_internals import children
from runner.patches import patch

_ORIGINAL = "_seedtrial_copy_of"


class Holders:
    """It keeps no module alive. Modules are known by `id`, since a half-built one may not hash."""

    def __init__(self) -> None:
        self._parents: dict[int, WeakValueDictionary[int, nn.Module]] = {}
        self._originals: WeakValueDictionary[tuple[int, int], nn.Module] = WeakValueDictionary()
        self._copies: WeakValueDictionary[int, nn.Module] = WeakValueDictionary()
        self._copied_from: dict[int, tuple[int, int] | None] = {}
        self._numbers = itertools.count()

    def install(self, *, follows_copies: bool) -> None:
        register_module_module_registration_hook(self._add)
        patch("torch.nn:Module.__setstate__", self._restore)
        if follows_copies:
            patch("torch.nn:Module.__getstate__", self._save)

    def add_all(self, model: nn.Module) -> None:
        """A swap puts its replacements in unannounced."""
        for module in model.modules():
            for name, child in children(module).items():
                self._add(module, name, child)

    def above(self, module: nn.Module) -> Iterator[nn.Module]:
        """Its parent, that one's parent, and so on. Of several, the first that it was given."""
        seen = {id(module)}
        while True:
            parents = self._parents.get(id(module), WeakValueDictionary()).values()
            holding = (p for p in parents if any(c is module for c in children(p).values()))
            if (parent := next(holding, None)) is None or id(parent) in seen:
                return
            seen.add(id(parent))
            yield (module := parent)

    def outermost(self, module: nn.Module) -> nn.Module:
        return [module, *self.above(module)][-1]

    def is_copy(self, module: nn.Module) -> bool:
        """It was made by `deepcopy` or by unpickling."""
        return id(module) in self._copies

    def original(self, module: nn.Module) -> nn.Module | None:
        token = self._copied_from.get(id(module)) if self.is_copy(module) else None
        return self._originals.get(token) if token else None

    def _add(self, parent: nn.Module, _: str, child: nn.Module | None) -> None:
        self._parents.setdefault(id(child), WeakValueDictionary())[id(parent)] = parent

    def _save(self, native: Any, module: nn.Module) -> Any:
        token = os.getpid(), next(self._numbers)
        self._originals[token] = module
        return native(module) | {_ORIGINAL: token}

    def _restore(self, native: Any, module: nn.Module, state: Any) -> None:
        native(module, state)
        self._copies[id(module)] = module
        self._copied_from[id(module)] = vars(module).pop(_ORIGINAL, None)
        for name, child in children(module).items():
            self._add(module, name, child)

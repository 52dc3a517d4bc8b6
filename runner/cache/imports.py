"""Acting on a module as soon as it has been imported, without importing it."""

import importlib.machinery
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

_waiting: dict[str, list[Callable[[], None]]] = {}


def when_imported(name: str, action: Callable[[], None]) -> None:
    module = sys.modules.get(name)
    if module and not getattr(getattr(module, "__spec__", None), "_initializing", False):
        return action()
    if not _waiting:
        # Every import ends here, whichever finder and loader it used.
        bootstrap: Any = importlib._bootstrap
        load = bootstrap._load_unlocked

        def load_and_act(spec: importlib.machinery.ModuleSpec) -> ModuleType:
            loaded: ModuleType = load(spec)
            actions = _waiting.get(spec.name, [])
            while actions:
                actions.pop(0)()
            return loaded

        # Warnings skip the import system's frames, and know them by their file's name.
        load_and_act.__code__ = load_and_act.__code__.replace(co_filename=load.__code__.co_filename)
        bootstrap._load_unlocked = load_and_act
    _waiting.setdefault(name, []).append(action)
    return None

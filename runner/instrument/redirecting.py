"""Making a process import from a checkout, where an editable install points at the repository."""

import importlib.util
import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec

from runner.cache.origins import is_local


def moved(path: str, repository: str, checkout: str) -> str:
    """`path` in the checkout, if it is one of the repository's own."""
    real = os.path.realpath(path) if os.path.isabs(path) else path
    if os.path.join(real, "").startswith(os.path.join(repository, "")) and is_local(f"{real}/"):
        return checkout + real[len(repository) :]
    return path


def redirect_imports(repository: str, checkout: str) -> None:
    sys.path[:] = [moved(path, repository, checkout) for path in sys.path]
    sys.meta_path.insert(0, _Redirect(repository, checkout))


class _Redirect:
    def __init__(self, *places: str) -> None:
        self._places = places

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: object = None
    ) -> ModuleSpec | None:
        others = (f for f in sys.meta_path if f is not self and hasattr(f, "find_spec"))
        spec = next(filter(None, (finder.find_spec(name, path) for finder in others)), None)
        if spec is None or "-packages" in (spec.origin or ""):
            return spec
        if not (spec.has_location and spec.origin):
            folders = list(spec.submodule_search_locations or ())
            if (now := [moved(folder, *self._places) for folder in folders]) != folders:
                spec.submodule_search_locations = now
            return spec
        origin = moved(spec.origin, *self._places)
        if origin == spec.origin or spec.origin.startswith(self._places[1]):
            return spec
        if not os.path.exists(origin):
            raise ModuleNotFoundError(f"No module named {name!r} in that revision", name=name)
        return importlib.util.spec_from_file_location(name, origin)

"""Importing what a dotted name in the config stands for."""

import importlib
import sys
from typing import Any

from runner.analysis.errors import InputError, suggest


def resolve(name: str, setting: str, *, of_any_kind: bool = False) -> Any:
    """The callable at `name`. `setting` says where the name was given, for the error."""
    first, *rest = name.replace(":", ".").split(".")
    if not all(part.isidentifier() for part in (first, *rest)):
        raise InputError(f"{setting} {name} is not a dotted name such as my_ops.fast_gelu.")
    found, path = _import(first, name, setting), first
    if found is None:
        raise InputError(
            f"{setting} {name} cannot be imported: there is no module {first} in the current "
            "folder or among the installed packages. Check its spelling, and give the full name."
        )
    for part in rest:
        path = f"{path}.{part}"
        if hasattr(found, part):
            found = getattr(found, part)
        elif hasattr(found, "__path__") and (module := _import(path, name, setting)):
            found = module
        else:
            public = [known for known in dir(found) if not known.startswith("_")]
            raise InputError(f"{setting} {name}: {path} does not exist. {suggest(part, public)}")
    if not (callable(found) or of_any_kind):
        raise InputError(f"{setting} {name} is a {type(found).__name__}, not a function or class.")
    return found


def is_loaded(name: str) -> bool:
    """Whether `name` can be resolved without importing anything."""
    first, *rest = name.replace(":", ".").split(".")
    found, path = sys.modules.get(first), first
    for part in rest:
        path = f"{path}.{part}"
        found = (
            sys.modules.get(path)
            or getattr(found, "__dict__", {}).get(part)
            or _inherited(found, part)
        )
    return found is not None


def _inherited(owner: Any, name: str) -> Any:
    return getattr(owner, name, None) if isinstance(owner, type) else None


def _import(module: str, name: str, setting: str) -> Any:
    try:
        return importlib.import_module(module)
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and error.name == module:
            return None
        raise InputError(
            f"{setting} {name}: importing {module} raised {type(error).__name__}: {error}"
        ) from None

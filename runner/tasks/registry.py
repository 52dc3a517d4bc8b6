"""Finding the kinds of task. Any module or package here adds some by naming them in `KINDS`."""

import functools
import importlib
import pkgutil

import runner.tasks
from runner.tasks.interface import Task


@functools.cache
def task_kinds() -> dict[str, type[Task]]:
    """By the name that `task=` takes."""
    kinds: dict[str, type[Task]] = {}
    for module in pkgutil.iter_modules(runner.tasks.__path__, "runner.tasks."):
        kinds |= getattr(importlib.import_module(module.name), "KINDS", {})
    return kinds

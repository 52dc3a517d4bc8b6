"""Seeding Python's, NumPy's and torch's global generators, without importing the last two."""

import functools
import hashlib
import random
import sys
from collections.abc import Callable
from typing import Any

from runner.cache.imports import when_imported
from runner.instrument.ranks import rank_by_environment

_SEED_FUNCTIONS = {
    "random": ["random.seed"],
    "numpy.random": ["numpy.random.seed"],
    "torch": [
        "torch.manual_seed",
        "torch.random.manual_seed",
        "torch.cuda.manual_seed",
        "torch.cuda.manual_seed_all",
    ],
}
given: dict[str, int] = {}
"""The seed that each library's generator got from us."""


def seed_when_imported(seed: int, *, override: bool) -> None:
    """With `override`, a seed that the user's code sets is mixed with this one."""

    def seed_library(library: str) -> None:
        module, _, name = _SEED_FUNCTIONS[library][0].rpartition(".")
        given[library] = _own_seed(seed)
        getattr(sys.modules[module], name)(given[library])
        for path in _SEED_FUNCTIONS[library] if override else ():
            module, _, name = path.rpartition(".")
            setattr(sys.modules[module], name, _mixing(getattr(sys.modules[module], name), seed))

    for library in _SEED_FUNCTIONS:
        when_imported(library, functools.partial(seed_library, library))
    if "multiprocessing" not in sys.modules:  # a spawned worker learns its name only later
        when_imported("multiprocessing.spawn", lambda: _reseed_python_in_worker(seed))


def _own_seed(seed: int) -> int:
    """Left alone, ranks and workers would each draw other numbers, and so they do here."""
    process = sys.modules.get("multiprocessing.process")
    name = process.current_process().name if process else "MainProcess"
    who = rank_by_environment() or (name != "MainProcess" and name)
    return _mix(seed, who) if who else seed


def _reseed_python_in_worker(seed: int) -> None:
    spawn: Any = sys.modules["multiprocessing.spawn"]
    prepare = spawn.prepare

    def prepare_seeded(data: dict[str, Any]) -> None:
        random.seed(_mix(seed, data.get("name")))
        prepare(data)

    spawn.prepare = prepare_seeded


def _mixing(set_seed: Callable[..., Any], seed: int) -> Callable[..., Any]:
    def mixed(*args: Any, **kwargs: Any) -> Any:
        theirs = next(iter([*args, *kwargs.values()]), None)
        if hasattr(theirs, "__index__") and getattr(theirs, "ndim", 0) == 0:
            theirs = int(theirs)  # type: ignore[arg-type]
        return set_seed(None if theirs is None else _mix(seed, theirs))

    return mixed


def _mix(seed: int, other: object) -> int:
    return int.from_bytes(hashlib.sha256(f"{seed} {other}".encode()).digest()[:4], "little")

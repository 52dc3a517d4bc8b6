"""Seeding Python's, NumPy's and torch's global generators, without importing the last two."""

import functools
import hashlib
import random
import sys
from typing import Any

from runner.instrument.ranks import rank_by_environment
from runner.patches import patch, when_imported

SEED_FUNCTIONS = {
    "random": "random:seed",
    "numpy.random": "numpy.random:seed",
    "torch": "torch:manual_seed",
}
given: dict[str, int] = {}
"""The seed that each library's generator got from us."""


def seed_when_imported(seed: int, *, override: bool) -> None:
    """With `override`, a seed that the user's code sets is mixed with this one."""

    def seed_library(library: str) -> None:
        given[library] = _own_seed(seed)
        getattr(sys.modules[library], SEED_FUNCTIONS[library].partition(":")[2])(given[library])
        on_gpus = ("torch.cuda:manual_seed", "torch.cuda:manual_seed_all")
        for name in (SEED_FUNCTIONS[library], *(on_gpus if library == "torch" else ())):
            if override:
                patch(name, functools.partial(_set_mixed_seed, seed))

    for library in SEED_FUNCTIONS:
        when_imported(library, functools.partial(seed_library, library))
    if "multiprocessing" not in sys.modules:  # a spawned worker learns its name only later
        patch("multiprocessing.spawn:prepare", functools.partial(_prepare_worker, seed))


def _own_seed(seed: int) -> int:
    """Left alone, ranks and workers would each draw other numbers, and so they do here."""
    process = sys.modules.get("multiprocessing.process")
    name = process.current_process().name if process else "MainProcess"
    who = rank_by_environment() or (name != "MainProcess" and name)
    return _mix(seed, who) if who else seed


def _prepare_worker(seed: int, native: Any, data: dict[str, Any]) -> None:
    random.seed(_mix(seed, data.get("name")))
    native(data)


def _set_mixed_seed(seed: int, native: Any, /, *args: Any, **kwargs: Any) -> Any:
    theirs: Any = next(iter([*args, *kwargs.values()]), None)
    if hasattr(theirs, "__index__") and getattr(theirs, "ndim", 0) == 0:
        theirs = int(theirs)
    return native(None if theirs is None else _mix(seed, theirs))


def _mix(seed: int, other: object) -> int:
    return int.from_bytes(hashlib.sha256(f"{seed} {other}".encode()).digest()[:4], "little")

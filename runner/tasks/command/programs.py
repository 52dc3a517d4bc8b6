"""Starting the user's script or function, seeded, in a run process."""

import os
import runpy
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from runner.analysis.errors import InputError
from runner.analysis.numerics.state import seed_everything
from runner.cache.code import PACKAGE
from runner.rewriting.names import resolve
from runner.tasks.interface import RunFailedError


def run_script(path: str, arguments: Sequence[str], seed: int, run_dir: Path) -> None:
    if any("{run_dir}" in argument for argument in arguments):
        run_dir.mkdir(parents=True, exist_ok=True)
    filled = (a.replace("{seed}", str(seed)).replace("{run_dir}", str(run_dir)) for a in arguments)
    sys.argv = [path, *filled]
    sys.path[:1] = dict.fromkeys([os.path.dirname(os.path.realpath(path)), os.getcwd()])
    _release_our_name()
    seed_everything(seed)
    try:
        runpy.run_path(os.path.abspath(path), run_name="__main__")
    except SystemExit as end:
        if end.code not in (None, 0):
            how = f"status {end.code}" if isinstance(end.code, int) else f"the message {end.code}"
            raise RunFailedError(
                f"{path} exited with {how}. Check task.args, and that it runs by itself."
            ) from None


def call_function(name: str, seed: int) -> dict[str, float] | float:
    sys.argv = [name]
    _release_our_name()
    seed_everything(seed)  # importing it may draw random numbers too
    train = resolve(name, "task.train")
    seed_everything(seed)
    try:
        returned = train(seed)
    except TypeError as error:
        if error.__traceback__ and not error.__traceback__.tb_next:
            raise InputError(f"task.train={name} must take the seed alone: {error}") from None
        raise
    except SystemExit as end:
        if end.code in (None, 0):
            raise InputError(f"task.train={name} exited. It must return the score.") from None
        raise
    if isinstance(returned, Mapping):
        numbers = {str(key): _number(value) for key, value in returned.items()}
        return {key: value for key, value in numbers.items() if value is not None}
    if (number := _number(returned)) is None:
        raise InputError(
            f"task.train={name} returned {type(returned).__name__}. Return the score as a number, "
            "or a dict of numbers."
        )
    return number


def _number(value: Any) -> float | None:
    try:
        return None if isinstance(value, str | bytes | bool) else float(value)
    except (TypeError, ValueError, RuntimeError):
        return None


def _release_our_name() -> None:
    """Let the user's code import a module of its own that is also called runner."""
    own = [Path(sys.path[0], name) for name in ("runner.py", "runner/__init__.py")]
    if any(path.exists() and path.resolve().parent != PACKAGE.resolve() for path in own):
        for name in [name for name in sys.modules if name.partition(".")[0] == "runner"]:
            del sys.modules[name]

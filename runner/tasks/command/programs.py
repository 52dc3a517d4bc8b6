"""Starting the user's command or function from a run process. Importing this needs no torch."""

import inspect
import os
import runpy
import shutil
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from runner.analysis.errors import InputError, RunFailedError
from runner.cache.recording import ReadRecorder, unrecorded
from runner.instrument.joining import release_our_name
from runner.rewriting.names import resolve


def find_program(name: str) -> str:
    """As a shell would, and failing that beside our own Python."""
    with unrecorded():
        os.environ["PATH"] = _search_path()
        if found := shutil.which(name):
            return found
        runner = "python" if name.endswith(".py") else "bash"
        advice = f"Write: -- {runner} {name}" if os.path.isfile(name) else "Check its spelling."
    raise InputError(f"The command {name} is not found, or is not executable. {advice}")


def starts_our_python(name: str) -> bool:
    """Whether a program is our Python, or a script that names it, as our own torchrun does."""
    if not (program := shutil.which(name, path=_search_path())):
        return False
    with suppress(OSError), open(program, "rb") as file:
        first_line = os.fsdecode(file.readline(4096)).strip()
        return _is_our_python(first_line[2:] if first_line.startswith("#!") else program)
    return False


def _search_path() -> str:
    return os.pathsep.join(dict.fromkeys([*os.get_exec_path(), os.path.dirname(sys.executable)]))


def _is_our_python(program: str) -> bool:
    """Environments share one program, and differ in the folder that links to it."""
    folders = (os.path.dirname(os.path.abspath(one)) for one in (program, sys.executable))
    return os.path.samefile(program, sys.executable) and os.path.samefile(*folders)


def run_command(words: Sequence[str]) -> None:
    """In this very process if the command is our own Python, which saves importing torch."""
    program = find_program(words[0])
    with unrecorded():
        rest = list(words[2:] if words[1:2] == ["-u"] else words[1:])
        ours = _is_our_python(program)
        here = ours and bool(rest) and (rest[0] == "-m" or os.path.isfile(rest[0]))
        unseen = [word for word in words if word.endswith((".sh", ".bash"))]  # a shell reads them
        unseen += [program] if os.sep in words[0] and not ours else []
    assert ReadRecorder.current
    for path in unseen:
        ReadRecorder.current.opened(path, writing=False)
    if here:
        _run_python(rest, [])
    else:
        status = subprocess.call(words, executable=program)
        if status < 0:  # die alike, so that the job can tell a kill from a crash
            with suppress(OSError):
                signal.signal(-status, signal.SIG_DFL)
            os.kill(os.getpid(), -status)
        _check_status(os.path.basename(words[0]), status)


def run_script(path: str, arguments: Sequence[str]) -> None:
    _run_python([path, *arguments], [os.getcwd()])


def _run_python(arguments: list[str], also_import: Sequence[str]) -> None:
    is_module = arguments[0] == "-m"
    sys.argv = arguments[1:] if is_module else arguments
    name = sys.argv[0]
    folder = os.getcwd() if is_module else os.path.dirname(os.path.realpath(name))
    sys.path[:1] = dict.fromkeys([folder, *also_import])
    release_our_name(folder)
    try:
        if is_module:
            runpy.run_module(name, run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(os.path.abspath(name), run_name="__main__")
    except SystemExit as end:
        _check_status(name, end.code)


def _check_status(name: str, status: object) -> None:
    if status not in (None, 0):
        how = f"status {status}" if isinstance(status, int) else f"the message {status}"
        raise RunFailedError(
            f"{name} exited with {how}. Check its arguments, and that it runs by itself."
        ) from None


def call_function(
    name: str, seed: int, *, evaluates: bool
) -> tuple[dict[str, float] | float, list[dict[str, Any]]]:
    """The numbers that it returns, and in an evaluation any rows of test items."""
    from runner.analysis.numerics.state import seed_everything

    sys.argv, sys.path[0] = [name], os.getcwd()
    release_our_name()
    train = resolve(name, "task.train")
    seed_everything(seed)  # importing it may have drawn random numbers, or set a seed
    try:
        returned = train() if evaluates and not inspect.signature(train).parameters else train(seed)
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
        found = {key: value for key, value in numbers.items() if value is not None}
        return found, _rows(returned) if evaluates else []
    if (number := _number(returned)) is None:
        if evaluates and ((rows := _rows({"score": returned})) or returned is None):
            return {}, rows
        raise InputError(
            f"task.train={name} returned {type(returned).__name__}. Return the score as a number, "
            "or a dict of numbers."
        )
    return number, []


def _rows(returned: Mapping[Any, Any]) -> list[dict[str, Any]]:
    """From sequences with an entry for each item: a number, an id, or a dict of those."""
    columns = {str(key): _plain(value) for key, value in returned.items()}
    columns = {key: value for key, value in columns.items() if isinstance(value, list)}
    count = max(map(len, columns.values()), default=0)
    rows: list[dict[str, Any]] = [{} for _ in range(count)]
    for key, column in columns.items():
        for row, entry in zip(rows, column, strict=False) if len(column) == count else ():
            if isinstance(entry, list) and len(columns) == 1:
                raise InputError(
                    f"The function returned several values for each item in {key}. Return one "
                    "score an item, or a dict such as {'loss': 2.3, 'tokens': 17}."
                )
            row.update(entry if isinstance(entry, dict) else {key: entry})
    return rows


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):
        value = (value.squeeze() if getattr(value, "ndim", 0) else value).tolist()
    if isinstance(value, Mapping):
        return {str(key): _plain(part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return value if isinstance(value, int | float | None) else str(value)


def _number(value: Any) -> float | None:
    try:
        return None if isinstance(value, str | bytes | bool) else float(value)
    except (TypeError, ValueError, RuntimeError):
        return None

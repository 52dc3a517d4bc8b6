"""How a run fails, and ending a whole run early from any of its processes."""

import os
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum, auto
from typing import NoReturn

from runner import secrets
from runner.analysis.errors import InputError, NotApplicableError, RunFailedError
from runner.cache.code import PACKAGE
from runner.cache.recording import ReadRecorder
from runner.cache.run_folder import RunFolder, pickled

_MAX_CHARACTERS = 6000
_OUR_MODULES = {name: m for name, m in sys.modules.items() if name.partition(".")[0] == "runner"}


class Cause(Enum):
    CRASH = auto()
    BAD_INPUT = auto()
    NOT_APPLICABLE = auto()
    OUTDATED = auto()
    """The cache key no longer describes what would be run."""
    KILLED = auto()
    """A signal was sent to the run alone, as when memory runs out."""
    STOPPED = auto()
    """The whole job was told to end, as by a pre-emption. That says nothing about the run."""


@dataclass(frozen=True)
class Failure:
    cause: Cause
    message: str

    @classmethod
    def refusal(cls, error: InputError) -> "Failure":
        cause = Cause.NOT_APPLICABLE if isinstance(error, NotApplicableError) else Cause.BAD_INPUT
        return cls(cause, secrets.redact(str(error)))

    @property
    def refused(self) -> bool:
        return self.cause in (Cause.BAD_INPUT, Cause.NOT_APPLICABLE)

    @property
    def from_outside(self) -> bool:
        return self.cause in (Cause.KILLED, Cause.STOPPED)


def end_with(folder: RunFolder, function: Callable[[], object]) -> NoReturn:
    """The user's handlers must not go on to train or save. The first process to answer counts."""
    ReadRecorder.current = None
    restore_our_modules()
    own = folder.new_file(".answer")
    with suppress(FileExistsError, FileNotFoundError):
        own.write_bytes(pickled(attempt(function)))
        os.link(own, folder.answer)
    os._exit(0)


def remember_our_modules() -> None:
    _OUR_MODULES.update((n, m) for n, m in sys.modules.items() if n.partition(".")[0] == "runner")


def restore_our_modules() -> None:
    """The user may have a module called runner, and pickle finds our classes by name."""
    sys.modules.update(_OUR_MODULES)


def attempt(function: Callable[[], object]) -> object:
    try:
        return function()
    except BaseException as error:
        return as_failure(error)


def as_failure(error: BaseException) -> Failure:
    if isinstance(error, InputError):
        return Failure.refusal(error)
    shown = traceback.TracebackException.from_exception(error)
    shown.stack[:-1] = [frame for frame in shown.stack[:-1] if not _is_ours(frame.filename)]
    text = "".join(shown.format()).rstrip()
    if isinstance(error, RunFailedError):
        text = str(error)
    elif type(error).__name__.endswith("MemoryError") or "can't allocate" in str(error):
        text += (
            "\nOut of memory. Lower workers, or in our loop stack, train.batch_size or train.crop; "
            "finished runs are kept."
        )
    elif "view size is not compatible" in text:
        text += "\nIf view() fails on a channels-last tensor, set train.channels_last=false."
    return Failure(Cause.CRASH, secrets.redact(text)[-_MAX_CHARACTERS:])


def _is_ours(file: str) -> bool:
    between = ("execution/", "instrument/", "patches.py", "rewriting/", "tasks/command/")
    return "runpy" in file or file.startswith(tuple(f"{PACKAGE}/{part}" for part in between))

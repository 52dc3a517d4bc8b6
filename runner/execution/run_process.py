"""Inside a run process: the only place where a task's code, and so torch, is run."""

import ctypes
import faulthandler
import os
import platform
import signal
import sys
import traceback
from collections.abc import Callable
from contextlib import nullcontext, suppress
from multiprocessing.connection import Connection
from types import ModuleType
from typing import Any, NoReturn

import torch

from runner import secrets
from runner.analysis.errors import InputError
from runner.cache.fingerprints import FileHashes
from runner.cache.recording import ReadRecorder
from runner.execution.messages import Cause, Failure, Reply, Setup
from runner.tasks.inputs import input_files
from runner.tasks.interface import RunFailedError

_MAX_CHARACTERS = 6000
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_connection: Connection
_our_modules: dict[str, ModuleType] = {}


def main(connection: Connection) -> None:
    global _connection
    _connection, pid = connection, os.getpid()
    os.setsid()
    os.set_inheritable(connection.fileno(), False)
    with suppress(EOFError, ConnectionError):  # the job is gone
        connection.send(pid)
        setup: Setup = connection.recv()
        _set_up(setup)
        while True:
            reply = _call(connection.recv(), setup)
            if os.getpid() == pid:  # and not a fork of the user's own
                connection.send(reply)
            if setup.whole_program:
                return
            if setup.output:
                break
    os._exit(0)  # a thread that the user's network has left running must not hold it up


def end_with(function: Callable[[], object]) -> NoReturn:
    """Answer from the midst of the user's code, whose handlers must not go on to train or save."""
    ReadRecorder.current = None
    sys.modules.update(_our_modules)
    _connection.send(Reply(_attempt(function)))
    os._exit(0)


def as_failure(error: BaseException) -> Failure:
    if isinstance(error, InputError):
        return Failure.refusal(error)
    trace = error.__traceback__
    while trace and trace.tb_next and _is_ours(trace.tb_frame.f_globals.get("__name__", "")):
        trace = trace.tb_next
    text = "".join(traceback.format_exception(type(error), error, trace)).rstrip()
    if isinstance(error, RunFailedError):
        text = str(error)
    elif isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate" in str(error):
        text += (
            "\nOut of memory. Lower workers, or in our loop stack, train.batch_size or train.crop; "
            "finished runs are kept."
        )
    elif "view size is not compatible" in text:
        text += "\nIf view() fails on a channels-last tensor, set train.channels_last=false."
    return Failure(Cause.CRASH, secrets.redact(text)[-_MAX_CHARACTERS:])


def _call(function: Callable[[], object], setup: Setup) -> Reply[Any]:
    _our_modules.update((n, m) for n, m in sys.modules.items() if n.partition(".")[0] == "runner")
    context, recorder = setup.context, None

    def recorded() -> object:
        nonlocal recorder
        if setup.output:
            covered = set(input_files(setup.inputs, context.results))
            recorder = ReadRecorder(context.results, covered, FileHashes(context.scratch))
        with recorder.recording() if recorder else nullcontext():
            return function()

    value = _attempt(recorded)
    reads = recorder.reads(context.variables) if recorder else None
    sys.modules.update(_our_modules)  # the user may have a module called runner, and pickle ours
    return Reply(value, reads)


def _attempt(function: Callable[[], object]) -> object:
    try:
        return function()
    except BaseException as error:
        return as_failure(error)


def _is_ours(module: str) -> bool:
    return module == "runpy" or module.startswith(("runner.execution.", "runner.tasks."))


def _set_up(setup: Setup) -> None:
    secrets.hidden.update(setup.context.hidden)
    sys.path[0] = os.getcwd()
    os.environ.pop("CUDA_VISIBLE_DEVICES", None)
    if setup.gpus is not None:
        os.environ["CUDA_VISIBLE_DEVICES"] = setup.gpus
    if setup.output:
        log = os.open(setup.output, os.O_WRONLY | os.O_APPEND)
        os.unlink(setup.output)  # the job holds it open; secrets in it must not outlive the two
        os.dup2(log, 1)
        os.dup2(log, 2)
    faulthandler.enable()
    faulthandler.register(signal.SIGURG)  # sent at the time limit; schedulers use the others
    torch.set_num_threads(setup.threads)
    torch.backends.cudnn.deterministic = True
    if torch.backends.mps.is_built():  # Metal is not safe after a fork, and the key says cpu
        for module in (torch.backends.mps, torch.mps):
            setattr(module, "is_available", lambda: False)  # noqa: B010
    keep_freed_memory()


def keep_freed_memory() -> None:
    """glibc gives large blocks back to the system, and each step would fault them in again."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_TRIM_THRESHOLD, 256 << 20)
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)

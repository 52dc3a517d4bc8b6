"""Inside a run process: the only place where a task's code, and so torch, is run."""

import ctypes
import faulthandler
import os
import platform
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection

import torch

from runner import secrets
from runner.cache.recording import ReadRecorder
from runner.cache.run_folder import VARIABLE
from runner.execution.messages import Reply, Setup
from runner.instrument.run_failures import attempt, remember_our_modules, restore_our_modules
from runner.patches import patch

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def main(connection: Connection) -> None:
    pid = os.getpid()
    os.setsid()
    os.set_inheritable(connection.fileno(), False)
    with suppress(EOFError, ConnectionError, FileNotFoundError):  # the job or its folder is gone
        connection.send(pid)
        setup: Setup = connection.recv()
        _set_up(setup)
        while True:
            value = _call(connection.recv(), setup)
            if os.getpid() == pid:  # and not a fork of the user's own
                connection.send(Reply(value))
            if setup.whole_program:
                return
            if setup.folder:
                break
    os._exit(0)  # a thread that the user's network has left running must not hold it up


def _call(function: Callable[[], object], setup: Setup) -> object:
    remember_our_modules()
    if setup.folder:
        ReadRecorder(setup.folder).start()
    value = attempt(function)
    restore_our_modules()
    return value


def _set_up(setup: Setup) -> None:
    secrets.hidden.update(setup.context.hidden)
    sys.path[0] = os.getcwd()
    os.environ.pop("CUDA_VISIBLE_DEVICES", None)
    if setup.gpus is not None:
        os.environ["CUDA_VISIBLE_DEVICES"] = setup.gpus
    if setup.folder:
        os.environ[VARIABLE] = str(setup.folder.path)
        log = os.open(setup.folder.output, os.O_WRONLY | os.O_APPEND)
        setup.folder.output.unlink()  # the job holds it open; its secrets must not outlive the two
        os.dup2(log, 1)
        os.dup2(log, 2)
    faulthandler.enable()
    faulthandler.register(signal.SIGURG)  # sent at the time limit; schedulers use the others
    torch.set_num_threads(setup.threads)
    torch.backends.cudnn.deterministic = True
    if torch.backends.mps.is_built():  # Metal is not safe after a fork, and the key says cpu
        for name in ("torch.backends.mps:is_available", "torch.mps:is_available"):
            patch(name, lambda _: False)
    keep_freed_memory()


def keep_freed_memory() -> None:
    """glibc gives large blocks back to the system, and each step would fault them in again."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_TRIM_THRESHOLD, 256 << 20)
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)

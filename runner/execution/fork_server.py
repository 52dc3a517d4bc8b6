"""A process that imports torch once and never uses it, so that each run process is a cheap fork.

Each fork has a parent of its own, which reports its exit status and ends it if the job is gone.
"""

import gc
import importlib
import os
import signal
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from typing import NoReturn

_SECONDS_FOR_A_SIGNAL = 0.5


def serve(socket: int) -> None:
    control = Connection(socket)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    signal.signal(signal.SIGINT, signal.default_int_handler)
    _preload(["runner.execution.run_process"])
    from runner.execution import run_process

    while True:
        try:
            modules = control.recv()
            work, status = (Connection(recv_handle(control)) for _ in range(2))
        except (EOFError, OSError):
            os._exit(0)
        _preload(modules)
        if not os.fork():
            control.close()
            os.setsid()
            if pid := os.fork():
                work.close()
                _supervise(pid, status)
            status.close()
            run_process.main(work)
            return  # the ordinary way out, so that the user's exit handlers run
        work.close()
        status.close()
        with suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass


def _preload(modules: Sequence[str]) -> None:
    if all(name in sys.modules for name in modules):
        return
    # Should an import ask for CUDA, this keeps it from starting: a fork could not use it then.
    flag = "PYTORCH_NVML_BASED_CUDA_CHECK"
    ours = flag not in os.environ
    os.environ.setdefault(flag, "1")
    gc.disable()
    for name in modules:
        importlib.import_module(name)
    gc.freeze()
    gc.enable()
    if ours:
        del os.environ[flag]


def _supervise(pid: int, status: Connection) -> NoReturn:
    def kill_with_its_children() -> None:
        with suppress(OSError):
            os.killpg(pid, signal.SIGKILL)

    def wait_for_the_job_to_end() -> None:
        status.poll(None)
        kill_with_its_children()

    threading.Thread(target=wait_for_the_job_to_end, daemon=True).start()
    code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    kill_with_its_children()
    if code and not status.poll():
        # A scheduler signals every process of a job. If so, this one too ends before it reports.
        time.sleep(_SECONDS_FOR_A_SIGNAL)
    with suppress(OSError):
        status.send(code)
    os._exit(0)

"""Fork servers that are themselves forked from one warm process, for trials in the test's process.

Importing torch is a third of a tiny trial, and the suite has hundreds. Commands that are spawned,
and tests that change how Python starts, get the ordinary fork server.
"""

import functools
import importlib
import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from multiprocessing.reduction import recv_handle, send_handle

import psutil

_READ_AT_START = ("PYTHON", "OMP_", "MKL_", "OPENBLAS_", "TORCH", "PYTORCH", "ATEN_", "ONEDNN_")
_lock = threading.Lock()


def warm_fork_server(ordinary, environment):
    at_start = {k: v for k, v in environment.items() if k.startswith(_READ_AT_START)}
    if at_start.get("PYTHONPATH") != _PYTHONPATH:
        return ordinary(environment)
    server = ordinary.__new__(ordinary)
    server._lock, (server._control, theirs) = threading.Lock(), Pipe()
    with _lock, theirs:
        process, connection = _warm_process(frozenset(at_start.items()))
        connection.send((dict(environment), os.getcwd()))
        for descriptor in (theirs.fileno(), 2):
            send_handle(connection, descriptor, process.pid)
        server.process = _Forked(connection.recv())
    return server


class _Forked(psutil.Process):
    def poll(self):
        return None if self.is_running() else -signal.SIGKILL

    def kill(self):
        with suppress(psutil.NoSuchProcess):
            super().kill()

    def wait(self, timeout=None):
        with suppress(psutil.TimeoutExpired):
            super().wait(timeout)
        return -signal.SIGKILL


@functools.cache
def _warm_process(variables):
    connection, theirs = Pipe()
    with theirs:
        process = subprocess.Popen(
            [sys.executable, __file__, str(theirs.fileno())],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            env=dict(variables),
            cwd="/",
            pass_fds=[theirs.fileno()],
            start_new_session=True,
        )
    return process, connection


def _fork_on_request(connection):
    """Returns, in each fork, the descriptor that it is to serve."""
    importlib.import_module("torch._dynamo")
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while True:
        try:
            environment, folder = connection.recv()
        except EOFError:
            os._exit(0)
        control, errors = recv_handle(connection), recv_handle(connection)
        if pid := os.fork():
            os.close(control), os.close(errors), connection.send(pid)
            continue
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        connection.close(), os.setsid(), os.chdir(folder), os.dup2(errors, 1), os.dup2(errors, 2)
        os.environ.update(environment)
        return control


_PYTHONPATH = os.environ.get("PYTHONPATH")
if __name__ == "__main__":
    sys.path[0] = os.path.dirname(sys.path[0])
    _control = _fork_on_request(Connection(int(sys.argv[1])))
    importlib.import_module("runner.execution.fork_server").serve(_control)

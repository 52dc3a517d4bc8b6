"""Fork servers and plain scripts that are forked from a process which has already imported torch.

The imports cost more than a tiny trial, and the suite has hundreds. A command that is spawned
starts the ordinary way, so tests of start-up and of signals spawn theirs.
"""

import functools
import gc
import importlib
import os
import runpy
import signal
import subprocess
import sys
import tempfile
import threading
import weakref
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from multiprocessing.reduction import recv_handle, send_handle

import psutil

_READ_AT_START = ("PYTHON", "OMP_", "MKL_", "OPENBLAS_", "TORCH", "PYTORCH", "ATEN_", "ONEDNN_")
_PYTHONPATH = os.environ.get("PYTHONPATH")
_lock = threading.Lock()


def warm_fork_server(ordinary, environment):
    """Stands in for `ordinary(environment)`, where `ordinary` is the class ForkServer."""
    server = ordinary.__new__(ordinary)
    server._lock, (server._control, theirs) = threading.Lock(), Pipe()
    with theirs:
        server.process = _Forked(_fork("server", environment, [], theirs, 2, 2))
    return server


def warm_python(arguments, environment):
    """Run `python SCRIPT ARGUMENTS`, with nothing of ours imported. Returns its standard output."""
    ours, theirs = Pipe()
    with ours, tempfile.TemporaryFile("w+") as out:
        with theirs:
            _fork("script", environment, list(map(str, arguments)), theirs, out.fileno(), 2)
        status = ours.recv()
        out.seek(0)
        printed = out.read()
    if status:
        raise subprocess.CalledProcessError(status, arguments, printed)
    return printed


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


def _fork(role, environment, arguments, control, out, err):
    """Returns the id of the new process."""
    at_start = {k: v for k, v in environment.items() if k.startswith(_READ_AT_START)}
    at_start["PYTHONPATH"] = _PYTHONPATH or ""  # the fork adds what a test has put before it
    with _lock:
        process, connection = _warm_process(role, frozenset(at_start.items()))
        connection.send((dict(environment), os.getcwd(), arguments))
        for descriptor in (control.fileno(), out, err):
            send_handle(connection, descriptor, process.pid)
        return connection.recv()


@functools.cache
def _warm_process(role, variables):
    connection, theirs = Pipe()
    with theirs:
        process = subprocess.Popen(
            [sys.executable, __file__, role, str(theirs.fileno())],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            env=dict(variables),
            cwd="/",
            pass_fds=[theirs.fileno()],
            start_new_session=True,
        )
    return process, connection


# The rest runs in the warm process and its forks.


def _warm_up(role):
    gc.disable()
    importlib.import_module("torch._dynamo")  # every optimizer imports it
    if role == "server":
        from runner.cache.origins import loaded_packages
        from runner.tasks.registry import task_kinds

        importlib.import_module("runner.execution.run_process")
        for kind in task_kinds().values():
            for name in kind.imports:
                importlib.import_module(name)
        loaded_packages()
    for finalizer in list(weakref.finalize._registry):
        finalizer.atexit = False  # unregistering torch's ops at each exit takes 0.1 s
    gc.freeze()
    gc.enable()


def _fork_on_request(connection):
    """Returns, in each fork, its descriptor to the test and its arguments."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while True:
        try:
            environment, folder, arguments = connection.recv()
        except EOFError:
            os._exit(0)
        control, out, err = (recv_handle(connection) for _ in range(3))
        if pid := os.fork():
            os.close(control), os.close(out), os.close(err), connection.send(pid)
            continue
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        connection.close(), os.setsid(), os.chdir(folder), os.dup2(out, 1), os.dup2(err, 2)
        os.close(out), os.close(err)
        os.environ.clear()
        os.environ.update(environment)
        return control, arguments


def _follow_pythonpath():
    """As Python does when it starts."""
    named = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    added = [folder for folder in map(os.path.abspath, named) if folder not in sys.path[1:]]
    sys.path[1:1] = dict.fromkeys(added)
    if any(os.path.exists(f"{folder}/sitecustomize.py") for folder in added):
        sys.modules.pop("sitecustomize", None)
        importlib.import_module("sitecustomize")


def _serve(control):
    sys.orig_argv.append("fork_server")  # by which `Project.before_runs` knows one
    _follow_pythonpath()
    importlib.import_module("runner.execution.fork_server").serve(control)


def _run_script(control, arguments):
    if pid := os.fork():
        with suppress(OSError):
            Connection(control).send(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
        os._exit(0)
    os.close(control)
    sys.argv, sys.path[0] = arguments, os.path.dirname(os.path.realpath(arguments[0]))
    _follow_pythonpath()
    runpy.run_path(os.path.abspath(arguments[0]), run_name="__main__")


if __name__ == "__main__":
    sys.path[0] = os.path.dirname(sys.path[0])
    _role, _socket = sys.argv[1:]
    _warm_up(_role)
    _control, _arguments = _fork_on_request(Connection(int(_socket)))
    if _role == "server":
        _serve(_control)
    else:
        _run_script(_control, _arguments)

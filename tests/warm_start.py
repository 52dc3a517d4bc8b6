"""Fork servers, commands and plain scripts, forked from processes that have done their imports.

The imports cost more than a tiny trial, and the suite has hundreds. There is one warm process for
each role, set of preloaded modules, and set of variables that libraries read when they load.
"""

import atexit
import functools
import gc
import importlib
import io
import os
import runpy
import select
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from multiprocessing.connection import Client, Connection, Pipe
from multiprocessing.reduction import recv_handle, send_handle

import psutil

_READ_AT_START = (
    "LD_",
    "PYTHON",
    "OMP_",
    "MKL_",
    "OPENBLAS_",
    "TORCH",
    "PYTORCH",
    "ATEN_",
    "ONEDNN_",
)
_ONE_THREAD = {f"{name}_NUM_THREADS": "1" for name in ("OMP", "MKL", "OPENBLAS")}
_OF_A_SERVER = {"PYTHONHASHSEED": "0", "PYTHONUNBUFFERED": "1", "PYTHONIOENCODING": "utf-8"}
_PYTHONPATH = os.environ.get("PYTHONPATH", "")
_addresses, _kept, _lock = {}, [], threading.Lock()


def warm_fork_server(ordinary, preload, environment):
    """Stands in for `ordinary(environment)`, where `ordinary` is the class ForkServer."""
    server = ordinary.__new__(ordinary)
    server._lock, (server._control, theirs) = threading.Lock(), Pipe()
    with theirs:
        connection = _fork("server", preload, environment, [], [2, 2, theirs.fileno()])
    with connection:
        server.process = _Server(connection.recv())
    return server


def warm_script(arguments, environment, preload=()):
    """Start `python SCRIPT ARGUMENTS`, with nothing of ours imported."""
    return _Program("script", preload, environment, list(map(str, arguments)))


def warm_command(arguments, *, warm_servers):
    """Start `python -m runner ARGUMENTS`. Ordinary fork servers are its own children."""
    return _Program("command", (), os.environ, (arguments, warm_servers and shared_servers()))


def shared_servers():
    """What another process gives to `use_servers`."""
    _address("server", (), os.environ | _OF_A_SERVER | _ONE_THREAD)
    return _addresses


def use_servers(addresses):
    from runner.execution import worker

    _addresses.update(addresses)
    worker.ForkServer = functools.partial(warm_fork_server, worker.ForkServer, ())


class _Server(psutil.Process):
    def poll(self):
        return None if self.is_running() else -signal.SIGKILL

    def kill(self):
        with suppress(psutil.NoSuchProcess):
            super().kill()

    def wait(self, timeout=None):
        with suppress(psutil.TimeoutExpired):
            super().wait(timeout)
        return -signal.SIGKILL


class _Program:
    """What the tests use of `subprocess.Popen`, with text pipes and a session of its own."""

    def __init__(self, role, preload, environment, arguments):
        readers, writers = zip(os.pipe(), os.pipe(), strict=True)
        self.stdout, self.stderr = map(open, readers)
        self._parent = _fork(role, preload, environment, arguments, writers)
        for writer in writers:
            os.close(writer)
        self.pid, self.returncode = self._parent.recv(), None

    def poll(self, seconds=0):
        if self.returncode is None and self._parent.poll(seconds):
            with self._parent:
                self.returncode = self._parent.recv()
        return self.returncode

    def communicate(self, timeout=None):
        threads = ThreadPoolExecutor(2)
        reads = [threads.submit(stream.read) for stream in (self.stdout, self.stderr)]
        threads.shutdown(wait=False)
        printed = tuple(read.result(timeout) for read in reads)
        self.stdout.close(), self.stderr.close(), self.poll(timeout)
        return printed

    def send_signal(self, number):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def _fork(role, preload, environment, arguments, descriptors):
    """Returns a connection that gives the new process's id, and for a program its exit status."""
    connection = Client(_address(role, preload, environment))
    connection.send((dict(environment), os.getcwd(), arguments, len(descriptors)))
    for descriptor in descriptors:
        send_handle(connection, descriptor, None)
    return connection


def _address(role, preload, environment):
    """The socket of a warm process, which is started if need be and ends with this one."""
    variables = {k: v for k, v in environment.items() if k.startswith(_READ_AT_START)}
    variables.pop("PYTHONPATH", None)  # each fork follows its own
    key = role, tuple(preload), frozenset(variables.items())
    with _lock, ExitStack() as stack:
        if key not in _addresses:
            folder = tempfile.TemporaryDirectory()
            listener = stack.enter_context(socket.socket(socket.AF_UNIX))
            listener.bind(f"{folder.name}/socket"), listener.listen()
            process = subprocess.Popen(
                [sys.executable, __file__, role, str(listener.fileno()), *preload],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                env=variables | {"PYTHONPATH": _PYTHONPATH},
                cwd="/",
                pass_fds=[listener.fileno()],
                start_new_session=True,
            )
            _addresses[key] = listener.getsockname()
            _kept.append((folder, process))
        return _addresses[key]


# The rest runs in a warm process and its forks.


def _imports_of(role):
    if role != "script":
        importlib.import_module("runner.telemetry").turn_off_telemetry()
    if role == "command":
        yield from ("runner.cli.trial", "runner.analysis.report.plots", "scipy.stats")
        yield from ("mlflow", "mlflow.store.tracking.sqlalchemy_store")
        return
    yield "torch._dynamo"  # every optimizer imports it
    if role == "server":
        yield "runner.execution.run_process"
        for kind in importlib.import_module("runner.tasks.registry").task_kinds().values():
            yield from kind.imports


def _warm_up(role, preload):
    gc.disable()
    for name in (*_imports_of(role), *preload):
        importlib.import_module(name)
    if role != "script":
        importlib.import_module("runner.cache.origins").loaded_packages()
    for finalizer in list(weakref.finalize._registry):
        finalizer.atexit = False  # unregistering torch's ops at each exit takes 0.1 s
    gc.freeze()
    gc.enable()


def _reap(*_):
    with suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def _fork_on_request(listener):
    """Returns, in each fork, its connection, folder and arguments, and any further descriptors."""
    signal.signal(signal.SIGCHLD, _reap)
    while sys.stdin not in select.select([sys.stdin, listener], [], [])[0]:
        connection = Connection(listener.accept()[0].detach())
        if os.fork():
            connection.close()
            continue
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        listener.close(), os.setsid()
        environment, folder, arguments, count = connection.recv()
        out, err, *others = (recv_handle(connection) for _ in range(count))
        for number, descriptor in enumerate((os.open(os.devnull, os.O_RDONLY), out, err)):
            os.dup2(descriptor, number), os.close(descriptor)
        os.environ.clear(), os.environ.update(environment)
        return connection, folder, arguments, others
    os._exit(0)


def _fork_program(connection):
    """Returns in the program, whose parent stays to report its exit status."""
    if pid := os.fork():
        os.close(1), os.close(2)
        with suppress(OSError):
            connection.send(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
        os._exit(0)
    os.setsid()
    # A shell's background job, and so all that it starts, ignores Ctrl-C.
    signal.signal(signal.SIGINT, signal.default_int_handler)


def _follow_pythonpath():
    """As Python does when it starts."""
    named = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    added = [folder for folder in map(os.path.abspath, named) if folder not in sys.path[1:]]
    sys.path[1:1] = dict.fromkeys(added)
    if any(os.path.exists(f"{folder}/sitecustomize.py") for folder in added):
        sys.modules.pop("sitecustomize", None)
        importlib.import_module("sitecustomize")


def _run_command(arguments, addresses):
    from runner import cli

    if addresses:
        use_servers(addresses)
    # The old ones take their descriptors for the files that they were before the fork.
    sys.stdout, sys.stderr = (os.fdopen(n, "w", buffering=1, closefd=False) for n in (1, 2))
    sys.argv[1:], sys.path[0] = arguments, os.getcwd()
    return cli.main()


def _exit(status):
    """As Python does, but for taking every module apart, which costs 0.4 s beside torch."""
    threading._shutdown()
    atexit._run_exitfuncs()
    gc.collect()
    files = [one for one in gc.get_objects() if issubclass(type(one), io.IOBase)]
    for file in (*files, sys.stdout, sys.stderr):
        with suppress(Exception):
            file.flush()
    os._exit(status)


def _main(role, listener, *preload):
    sys.path[0] = os.path.dirname(sys.path[0])
    _warm_up(role, preload)
    connection, folder, arguments, others = _fork_on_request(socket.socket(fileno=int(listener)))
    if role == "server":
        sys.orig_argv.append("fork_server")  # by which `Project.before_runs` knows one
    else:
        _fork_program(connection)
    os.chdir(folder), connection.send(os.getpid()), connection.close()
    _follow_pythonpath()
    if role == "server":
        importlib.import_module("runner.execution.fork_server").serve(*others)
    elif role == "command":
        _exit(_run_command(*arguments))
    else:
        sys.argv, sys.path[0] = arguments, os.path.dirname(os.path.realpath(arguments[0]))
        runpy.run_path(os.path.abspath(arguments[0]), run_name="__main__")
    _exit(0)


if __name__ == "__main__":
    _main(*sys.argv[1:])

"""A job's handles on the fork server and on a run process."""

import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe, wait
from multiprocessing.reduction import send_handle
from typing import TypeVar

import psutil

from runner.cache.code import PACKAGE
from runner.execution.messages import Reply, Setup
from runner.instrument.run_failures import Cause, Failure

T = TypeVar("T")
_START = (
    "import sys; sys.path[0] = sys.argv[1]; "
    "from runner.execution.fork_server import serve; serve(int(sys.argv[2]))"
)
_SENT_FROM_OUTSIDE = (
    signal.SIGKILL, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2,
)  # fmt: skip
_POLL_SECONDS = 0.25
STOPPED = Failure(Cause.STOPPED, "Its job was stopped by a signal.")


class ForkServer:
    def __init__(self, environment: Mapping[str, str]) -> None:
        self._lock = threading.Lock()
        self._control, theirs = Pipe()
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-c", _START, str(PACKAGE.parent), str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=2,  # standard output is for the verdict
                env=environment,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )

    def fork(self, preload: Sequence[str]) -> tuple[Connection, Connection]:
        """Connections to the new process, and to its parent. The server first imports `preload`."""
        (work, its_work), (status, its_status) = Pipe(), Pipe()
        with self._lock, its_work, its_status, suppress(OSError):  # then both are found closed
            self._control.send(list(preload))
            for theirs in (its_work, its_status):
                send_handle(self._control, theirs.fileno(), self.process.pid)
        return work, status

    def preload(self, modules: Sequence[str]) -> None:
        """Have it import these now, without waiting for that."""
        for connection in self.fork(modules):
            connection.close()

    def close(self) -> None:
        self.process.kill()
        self.process.wait()


class RunProcess:
    def __init__(self, server: ForkServer, setup: Setup, preload: Sequence[str]) -> None:
        self.setup = setup
        self._pid: int | None = None
        self._answered: Callable[[], bool] = bool
        self._work, self._status = server.fork(preload)
        try:
            self._pid = self._work.recv()
            self._work.send(setup)
        except (EOFError, OSError):
            with suppress(subprocess.TimeoutExpired):
                if server.process.wait(5) > 0:
                    raise ChildProcessError("Starting torch failed; see its error above.") from None

    def call(
        self, function: Callable[[], T], seconds: float, answered: Callable[[], bool] = bool
    ) -> Reply[T]:
        """A process with its own folder has ended when this returns, and must have ended well.

        `answered` is asked several times a second. If so, the process is waited for no longer.
        """
        deadline, self._answered = time.monotonic() + seconds, answered
        reply: Reply[T] | None = None
        with suppress(EOFError, OSError):
            self._work.send(function)
            if self._wait([self._work, self._status], deadline) and self._work.poll():
                reply = self._work.recv()
        if reply and not self.setup.folder:
            return reply
        failure = self._wait_for_exit(deadline, seconds, replied=bool(reply))
        if reply and failure != STOPPED and (not failure or isinstance(reply.value, Failure)):
            return reply
        return Reply(failure or Failure(Cause.CRASH, "It left through os._exit, with no report."))

    def close(self) -> None:
        """Returns once the process has ended, and so has let go of its GPU."""
        if self._pid:
            with suppress(EOFError, OSError):
                self._status.send(None)  # its parent kills it
                self._status.recv()
                self._pid = None
            self.kill()
        self._work.close()
        self._status.close()

    def kill(self) -> None:
        with suppress(OSError):
            if self._pid:
                os.killpg(self._pid, signal.SIGKILL)

    def print_its_stack(self) -> None:
        with suppress(OSError):
            if self._pid:
                os.kill(self._pid, signal.SIGURG)
        time.sleep(0.3)

    def processor_seconds(self) -> float:
        seconds = 0.0
        with suppress(psutil.Error):
            first = [psutil.Process(self._pid)] if self._pid else []
            for process in (*first, *(child for one in first for child in one.children(True))):
                seconds += sum(process.cpu_times()[:4])
        return seconds

    def _wait_for_exit(self, deadline: float, seconds: float, *, replied: bool) -> Failure | None:
        if not self._wait([self._status], deadline):
            if self._answered():
                return None
            self.print_its_stack()
            how = f"It was still running after timeout={seconds:g} seconds"
            if replied:
                how += ", though its main code had ended: it left a thread or a process running"
            return Failure(Cause.CRASH, f"{how}.")
        try:
            code: int = self._status.recv()
        except (EOFError, OSError):
            return STOPPED
        self._pid = None
        if code < 0:
            cause = Cause.KILLED if -code in _SENT_FROM_OUTSIDE else Cause.CRASH
            return Failure(cause, f"Its worker died of a signal ({signal.strsignal(-code)}).")
        return Failure(Cause.CRASH, f"It exited with status {code}.") if code else None

    def _wait(self, connections: list[Connection], deadline: float) -> bool:
        while (left := deadline - time.monotonic()) > 0 and not self._answered():
            if wait(connections, min(left, _POLL_SECONDS)):
                return True
        return False

"""A process that imports torch once and never uses it, so that each run can be a cheap fork."""

import gc
import json
import os
import select
import signal
import sys
import time
from contextlib import suppress

import torch._dynamo  # noqa: F401 (every optimizer imports it, which takes seconds)

from runner.external import child
from runner.external.messages import Request
from runner.worker.origins import loaded_packages


def serve() -> None:
    """Read a request from each line of standard input, and answer with its exit status."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    loaded_packages()  # or each fork would work them out again
    gc.freeze()
    while line := sys.stdin.readline():
        request = Request.model_validate_json(line)
        ended, running = os.pipe()
        pid = os.fork()
        if not pid:
            answers.close()
            os.close(ended)
            sys.exit(child.main(request))  # the ordinary way out, so that exit handlers run
        os.close(running)
        status = _wait(pid, ended, request.arm.timeout)
        os.close(ended)
        with suppress(BrokenPipeError):
            print(json.dumps(status), file=answers)


def _wait(pid: int, ended: int, seconds: float) -> int | None:
    """The exit status, or None past the time limit. Whatever the run started ends with it."""
    deadline = time.monotonic() + seconds
    try:
        while time.monotonic() < deadline:
            done, status = os.waitpid(pid, os.WNOHANG)
            if done:
                return os.waitstatus_to_exitcode(status)
            ready, _, _ = select.select([sys.stdin, ended], [], [], 0.2)
            if sys.stdin in ready:  # the worker is gone
                sys.exit()
            if ready:
                time.sleep(0.005)
        os.kill(pid, child.SHOW_TRACEBACK)
        time.sleep(0.3)
        return None
    finally:
        with suppress(OSError):
            os.killpg(pid, signal.SIGKILL)
        with suppress(OSError):
            os.waitpid(pid, 0)

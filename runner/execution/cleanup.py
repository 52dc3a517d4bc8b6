"""Ending every process that a command started, even if the command is killed outright.

The processes are known by a variable that they inherit. Run as a script, this waits for the other
end of its standard input to close, and then ends them and removes their scratch folders.
"""

import os
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

_MARK = "SEEDTRIAL_ATTEMPT"


@contextmanager
def cleaned_up(attempt: str, scratch: Sequence[Path] = ()) -> Iterator[None]:
    watcher = subprocess.Popen(
        [sys.executable, "-c", f"import runpy; runpy.run_path({__file__!r}, run_name='__main__')"],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        cwd="/",
        start_new_session=True,
    )
    assert watcher.stdin
    watcher.stdin.write(b"\0".join(map(os.fsencode, [attempt, *map(str, scratch)])))
    watcher.stdin.flush()
    os.environ[_MARK] = attempt
    try:
        yield
    finally:
        del os.environ[_MARK]
        end_processes(_MARK, attempt, scratch)
        watcher.kill()
        watcher.communicate()


def end_processes(variable: str, value: str, scratch: Sequence[Path | str] = ()) -> None:
    while marked := [p for p in psutil.process_iter() if _marked(p, variable, value)]:
        for process in marked:
            with suppress(psutil.Error):
                process.kill()
        time.sleep(0.02)
    for folder in scratch:
        shutil.rmtree(folder, ignore_errors=True)


def _marked(process: psutil.Process, variable: str, value: str) -> bool:
    try:
        if process.pid == os.getpid() or process.environ().get(variable) != value:
            return False
        # These end by themselves, once they have removed the others' semaphores.
        return not any("resource_tracker" in word for word in process.cmdline())
    except (psutil.Error, OSError):
        return False


if __name__ == "__main__":
    _attempt, *_scratch = os.fsdecode(sys.stdin.buffer.read()).split("\0")
    for _ in range(2):  # one may have been between fork and exec, and not yet marked
        end_processes(_MARK, _attempt, _scratch)
        time.sleep(0.2)

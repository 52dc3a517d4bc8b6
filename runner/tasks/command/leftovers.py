"""Letting a run's other processes finish, once its first has nothing more to do."""

import os
import time
from contextlib import suppress

import psutil

from runner.cache.recording import unrecorded
from runner.cache.run_folder import RunFolder
from runner.tasks.command.details import reports_in

_IDLE_SECONDS = 5.0


def wait_for_ranks(folder: RunFolder, first_process: int) -> None:
    """For as long as a process that has run the model is still working."""
    if os.getpid() != first_process:
        return
    busy_at, used = time.monotonic(), 0.0
    with unrecorded():
        while time.monotonic() - busy_at < _IDLE_SECONDS:
            left = []
            for report in reports_in(folder):
                if (
                    (report.calls or report.world > 1)
                    and not report.ended
                    and report.pid != first_process
                ):
                    with suppress(psutil.Error):
                        if (process := psutil.Process(report.pid)).status() != psutil.STATUS_ZOMBIE:
                            left.append(sum(process.cpu_times()[:2]))
            if not left:
                return
            if abs(sum(left) - used) > 0.25:
                busy_at, used = time.monotonic(), sum(left)
            time.sleep(0.05)

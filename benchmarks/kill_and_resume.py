"""Kill a trial at random moments, resume it, and hold it against one that was left alone."""

import argparse
import os
import random
import signal
import sqlite3
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path

import psutil

SEEDS = 6
COMMAND = [
    *(sys.executable, "-m", "runner", "variant=chained_interp", f"seed=range({SEEDS})"),
    *("train.steps=40", "device=cpu", "out=out"),
]
_ENVIRONMENT = {name: text for name, text in os.environ.items() if not name.startswith("MLFLOW_")}


def start(folder: Path) -> "subprocess.Popen[bytes]":
    quiet = subprocess.DEVNULL
    return subprocess.Popen(
        COMMAND, cwd=folder, env=_ENVIRONMENT, stdout=quiet, stderr=quiet, start_new_session=True
    )


def processes_in(folder: Path) -> list[psutil.Process]:
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            found += [process] * (Path(process.cwd()) == folder)
    return found


def faults(folder: Path, expected: bytes) -> Iterator[str]:
    if (folder / "out/scores.csv").read_bytes() != expected:
        yield "the scores differ"
    with closing(sqlite3.connect(folder / "mlflow.db")) as store:
        runs = store.execute("SELECT name, status FROM runs").fetchall()
    finished = Counter(name for name, status in runs if status == "FINISHED" and "/" in name)
    if list(finished.values()) != [1] * (2 * SEEDS):
        yield f"MLflow's finished runs are {dict(finished)}"
    if any(status == "RUNNING" for _, status in runs):
        yield "an MLflow run is left running"
    yield from left_behind(folder)


def left_behind(folder: Path) -> Iterator[str]:
    if alive := psutil.wait_procs(processes_in(folder), timeout=0)[1]:
        time.sleep(2)
        alive = processes_in(folder)
    yield from (f"{process} is left behind" for process in alive)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=30)
    kills, rng, failed = parser.parse_args().kills, random.Random(0), 0
    with tempfile.TemporaryDirectory() as name:
        started = time.monotonic()
        if start(Path(name)).wait():
            return 1
        seconds, expected = time.monotonic() - started, Path(name, "out/scores.csv").read_bytes()
    number = 0
    while number < kills:
        with tempfile.TemporaryDirectory() as name:
            # Denser towards the end: the first half is start-up, where little is at stake.
            folder, moment = (
                Path(name).resolve(),
                seconds * ((number + rng.random()) / kills) ** 0.6,
            )
            started, trial = time.monotonic(), start(folder)
            kill, whom = rng.choice([(os.kill, "driver"), (os.killpg, "process group")])
            try:
                trial.wait(moment)
            except subprocess.TimeoutExpired:
                kill(trial.pid, signal.SIGKILL)
            if trial.wait() != -signal.SIGKILL:  # it ended first, so this one does not count
                seconds = time.monotonic() - started
                continue
            found = list(left_behind(folder))
            stored = len(list(folder.glob(".seedtrial/results/*/*/*.json")))
            status = start(folder).wait()
            found += [f"resuming gave status {status}"] if status else faults(folder, expected)
        number, failed = number + 1, failed + bool(found)
        outcome = "; ".join(found) or "ok"
        print(f"{whom} killed at {moment:.1f} s, with {stored} runs stored: {outcome}", flush=True)
    print(f"{kills - failed} of {kills} trials ended as the undisturbed one did.")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())

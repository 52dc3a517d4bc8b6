"""Launching waves of orders without blocking, and following them through their files."""

import itertools
import queue
import secrets
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from hydra.core.utils import JobReturn

from hydra_plugins.seedtrial_sweeper import Sweep
from runner.analysis.errors import InputError
from runner.record.files import StorageError, storing
from runner.trial.interrupts import Interrupts
from runner.trial.launchers import Launcher, launcher_for
from runner.trial.reaper import reaped
from runner.worker.context import Context
from runner.worker.job import HEARTBEAT_SECONDS, Job, Wave
from runner.worker.orders import Answer, Failure, Order

_POLL_SECONDS = 0.1
_MISSED_HEARTBEATS = 8


@dataclass
class Launch:
    """A wave that has been handed to the launcher."""

    job: Job
    future: "futures.Future[Sequence[JobReturn]]"
    local: bool
    interrupts: Interrupts
    error: BaseException | None = None
    """Why a job did not return, once the wave has ended."""
    _read: int = 0

    def follow(self) -> Iterator[list[str]]:
        """The ids of newly saved results, several times a second, until the wave ends."""
        while futures.wait([self.future], _POLL_SECONDS).not_done:
            self.interrupts.check()
            yield self.saved()
        self.interrupts.check()
        if self.future.exception() and not self.local:
            yield from self._outlive_survivors()
        yield self.saved()

    def saved(self) -> list[str]:
        try:
            with self.job.wave.journal.open("rb") as journal:
                journal.seek(self._read)
                *lines, _ = journal.read().split(b"\n")
        except OSError:
            return []
        self._read += sum(len(line) + 1 for line in lines)
        return [line.decode(errors="replace") for line in lines if b"\0" not in line]

    def answers(self) -> list[tuple[int, Answer]]:
        """What the jobs returned, by the number of its order."""
        self.error, answers = self.future.exception(), []
        for returned in [] if self.error else self.future.result():
            try:
                answers += returned.return_value
            except Exception as error:
                self.error = error
        if isinstance(self.error, InputError):
            raise self.error
        return answers

    def last_words(self, order: int) -> str | None:
        """What a dying worker wrote about this order; None if no worker took the order."""
        try:
            return self.job.wave.claim(order).read_text(errors="replace")[:4000].rstrip()
        except OSError:
            return None

    def explain_death(self, order: int) -> str:
        words = self.last_words(order)
        if words and words.startswith("Timeout"):
            return f"It was still running at its time limit; raise timeout if it is slow.\n{words}"
        cause = f"{type(self.error).__name__}: {str(self.error).strip()[-1500:]}"
        return (
            f"Its worker died: killed, out of memory or a fault in native code.\n{words or cause}"
        )

    def _outlive_survivors(self) -> Iterator[list[str]]:
        """A cluster's launcher raises at the first dead job, while the others still run."""
        with suppress(OSError):
            self.job.wave.cancelled.touch()
        beats, changed = None, time.monotonic()
        while (now := _heartbeats(self.job.wave)) and (
            time.monotonic() - changed < _MISSED_HEARTBEATS * HEARTBEAT_SECONDS
        ):
            if not now.items() <= (beats or {}).items():
                changed = time.monotonic()
            beats = now
            time.sleep(_POLL_SECONDS)
            self.interrupts.check()
            yield self.saved()


class Pool:
    def __init__(self, launcher: Launcher, context: Context, interrupts: Interrupts) -> None:
        self.launcher, self.context, self._interrupts = launcher, context, interrupts
        self.workers = 1
        self._waves = itertools.count()
        self._last: Launch | None = None
        self._calls: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        threading.Thread(target=self._serve, daemon=True).start()

    def join_trial(self, trial: str) -> None:
        self.context = replace(self.context, trial=trial)

    def launch(
        self,
        orders: Sequence[Order],
        *,
        workers: int | None = None,
        proven: frozenset[str] = frozenset(),
        strict: bool = False,
    ) -> Launch:
        count, everything = min(workers or self.workers, len(orders)), range(len(orders))
        shares = [everything if self.launcher.local else everything[n::count] for n in range(count)]
        wave = Wave(self.context.scratch / f"wave{next(self._waves)}")
        job = Job(self.context, wave, tuple(orders), tuple(shares), proven, strict)
        future: futures.Future[Sequence[JobReturn]] = futures.Future()

        def call() -> None:
            try:
                future.set_result(self.launcher.launch(job, self.workers))
            except BaseException as error:
                future.set_exception(error)

        self._calls.put(call)
        self._last = Launch(job, future, self.launcher.local, self._interrupts)
        return self._last

    def wait(self, launch: Launch) -> list[Any]:
        """One answer for each order that is not a training, with a `Failure` for a lost one."""
        for _ in launch.follow():
            pass
        answers = dict(launch.answers())
        if isinstance(launch.error, StorageError):
            raise launch.error
        if isinstance(launch.error, OSError):
            raise StorageError(f"The launcher failed: {launch.error}")
        taken = [n for n in range(len(launch.job.orders)) if launch.last_words(n) is not None]
        lost = Failure(launch.explain_death(max(taken, default=0)), refused=False)
        return [answers.get(number, lost) for number in range(len(launch.job.orders))]

    def cancel(self) -> None:
        if self._last and not self._last.future.done():
            with suppress(OSError):
                self._last.job.wave.cancelled.touch()

    def _serve(self) -> None:
        """One thread that never ends: Ray's processes die with the one that made them."""
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])  # workers inherit this
        while True:
            self._calls.get()()


@contextmanager
def open_pool(
    sweep: Sweep, results: Path, devices: set[str], interrupts: Interrupts
) -> Iterator[Pool]:
    """Every process of the pool has ended when this does."""
    context = Context.here(results, attempt=secrets.token_hex(4))
    with storing(results):
        context.scratch.mkdir(parents=True)
    pool = Pool(launcher_for(sweep, context.scratch, devices), context, interrupts)
    # A cluster's logs, and the sign to its jobs to stop, must stay.
    with reaped(context.attempt, context.scratch if pool.launcher.local else None):
        try:
            yield pool
        finally:
            pool.cancel()
            pool.launcher.close()


def _heartbeats(wave: Wave) -> dict[Path, int]:
    beats = {}
    for path in wave.folder.glob("*.alive"):
        with suppress(OSError):
            beats[path] = path.stat().st_mtime_ns
    return beats

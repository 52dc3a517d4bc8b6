"""Launching a wave of requests without blocking, and following its journals."""

import itertools
import queue
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Generic, TypeVar

from runner.analysis.errors import InputError
from runner.cache.run_folder import local_scratch
from runner.execution.cleanup import cleaned_up
from runner.execution.context import Context
from runner.execution.job import HEARTBEAT_SECONDS, Event, Job, Stage
from runner.execution.launchers import Launcher
from runner.execution.messages import Note
from runner.execution.requests import Request
from runner.execution.worker import Host
from runner.instrument.run_failures import Cause, Failure
from runner.store.files import StorageError, storing

T = TypeVar("T")
_POLL_SECONDS = 0.1
_MISSED_HEARTBEATS = 8
TRIES = 2
"""Waves in a row that may give nothing before the launcher is given up."""


class Wave(Generic[T]):
    """The requests of one call to the launcher."""

    def __init__(self, job: Job[T], interrupted: Callable[[], bool]) -> None:
        self.job, self._interrupted = job, interrupted
        self.ended: futures.Future[None] = futures.Future()
        self._journals = [job.journal(number) for number in range(job.workers)]

    def follow(self) -> Iterator[list[Event[T]]]:
        """The new events, several times a second, until no job is running."""
        running = True
        while running:
            running = bool(futures.wait([self.ended], _POLL_SECONDS).not_done)
            yield from self._news()
        self.cancel()  # Slurm may yet start a job again, even one that ended well
        if error := self.ended.exception():
            if isinstance(error, InputError | StorageError):
                raise error
            yield from self._outlive_survivors()

    def cancel(self) -> None:
        """Each job ends after the request that it is at, and one that starts later does nothing."""
        with suppress(OSError):
            self.job.cancelled.touch()

    @property
    def problem(self) -> str:
        """Why a request may have no answer, once the wave has ended."""
        error = self.ended.exception()
        return (
            f"{type(error).__name__}: {str(error).strip()[-1500:]}" if error else "no error given"
        )

    def _news(self) -> Iterator[list[Event[T]]]:
        yield [event for journal in self._journals for event in journal.new_events()]
        if self._interrupted():
            raise KeyboardInterrupt

    def _outlive_survivors(self) -> Iterator[list[Event[T]]]:
        """A cluster's launcher raises at the first dead job, while the others still run."""
        beats: dict[Path, int] = {}
        changed = time.monotonic()
        while (now := self._heartbeats()) and (
            time.monotonic() - changed < _MISSED_HEARTBEATS * HEARTBEAT_SECONDS
        ):
            if not now.items() <= beats.items():
                changed = time.monotonic()
            beats = now
            time.sleep(_POLL_SECONDS)
            yield from self._news()
        yield from self._news()

    def _heartbeats(self) -> dict[Path, int]:
        beats = {}
        for path in self.job.folder.glob("*.alive"):
            with suppress(OSError):
                beats[path] = path.stat().st_mtime_ns
        return beats


class Pool:
    def __init__(
        self, launcher: Launcher, context: Context, interrupted: Callable[[], bool]
    ) -> None:
        self.launcher, self.context, self._interrupted = launcher, context, interrupted
        self.workers = 1
        self._numbers = itertools.count()
        self._last: Wave[Any] | None = None
        self._waves: queue.SimpleQueue[Wave[Any]] = queue.SimpleQueue()
        threading.Thread(target=self._serve, daemon=True).start()

    def start(self, requests: Sequence[Request[T]]) -> Wave[T]:
        folder = self.context.scratch / f"wave{next(self._numbers)}"
        workers = min(self.workers, len(requests))
        job = Job(self.context, folder, tuple(requests), workers, self.launcher.environment())
        with storing(folder):
            folder.mkdir()
            job.shared.touch()
        self._last = Wave(job, self._interrupted)
        self._waves.put(self._last)
        return self._last

    def answers(
        self, wave: Wave[T], tries: int = TRIES, say: Callable[[str], None] = lambda _: None
    ) -> list[T | Failure]:
        """For requests that have one answer each. Those that were stopped are launched again."""
        found: dict[int, T | Failure] = {}
        for event in itertools.chain.from_iterable(wave.follow()):
            if isinstance(event.what, Note):
                say(event.what.text)
            elif not isinstance(event.what, Stage):
                found[event.request] = event.what
        lost = Failure(Cause.STOPPED, f"The launcher did not run it: {wave.problem}")
        answers = [found.get(index, lost) for index in range(len(wave.job.requests))]
        again = [
            i for i, one in enumerate(answers) if isinstance(one, Failure) and one.from_outside
        ]
        tries = tries - 1 if len(again) == len(answers) else TRIES
        if again and tries:
            retried = self.answers(self.start([wave.job.requests[i] for i in again]), tries, say)
            for index, answer in zip(again, retried, strict=True):
                answers[index] = answer
        return answers

    def close(self) -> None:
        if self._last and not self._last.ended.done():
            self._last.cancel()
        Host.of(self.context).close()
        self.launcher.close()
        for journal in self.context.scratch.glob("*/*.journal"):  # they hold the config's secrets
            journal.unlink(missing_ok=True)

    def _serve(self) -> None:
        """One thread that never ends: Ray's processes die with the one that made them."""
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])  # workers inherit this
        while True:
            wave = self._waves.get()
            try:
                self.launcher.launch(wave.job)
                wave.ended.set_result(None)
            except BaseException as error:
                wave.ended.set_exception(error)


@contextmanager
def open_pool(
    launcher: Launcher, context: Context, interrupted: Callable[[], bool] = bool
) -> Iterator[Pool]:
    """Every process of the pool has ended when this does."""
    with storing(context.scratch):
        context.scratch.mkdir(parents=True, mode=0o700)
    # A cluster's logs, and the sign to its jobs to stop, must stay.
    shared = [context.scratch] if launcher.local else []
    with cleaned_up(context.attempt, [local_scratch(context.attempt), *shared]):
        Host.of(context)  # takes the environment as it is now, before MLflow adds to it
        pool = Pool(launcher, context, interrupted)
        try:
            yield pool
        finally:
            pool.close()

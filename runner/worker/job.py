"""The function that Hydra's launcher calls: one worker's share of a wave of orders."""

import faulthandler
import os
import sys
import threading
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TextIO

from omegaconf import DictConfig

from runner.record import secrets
from runner.record.files import StorageError, storing
from runner.record.results import Result, Results, Status
from runner.worker.context import Context
from runner.worker.orders import Answer, Order

HEARTBEAT_SECONDS = 1.0
CRASHES_TO_GIVE_UP = 2


@dataclass(frozen=True)
class Wave:
    """The files through which the driver follows jobs that the launcher will not speak of yet."""

    folder: Path

    @property
    def journal(self) -> Path:
        """A line for each result, as it is saved."""
        return self.folder / "journal"

    @property
    def cancelled(self) -> Path:
        return self.folder / "cancelled"

    def claim(self, order: int) -> Path:
        """Made by the worker that takes an order. If that one dies, its traceback goes here."""
        return self.folder / f"{order}.claim"

    def heartbeat(self, job: int) -> Path:
        return self.folder / f"{job}.alive"


@dataclass
class Tally:
    """Tells when an arm's first runs have all crashed, so that more would be wasted."""

    proven: set[str] = field(default_factory=set)
    crashes: Counter[str] = field(default_factory=Counter)

    def add(self, result: Result) -> None:
        if result.status is Status.CRASHED:
            self.crashes[result.identity.key] += 1
        else:
            self.proven.add(result.identity.key)

    def hopeless(self, key: str) -> bool:
        return key not in self.proven and self.crashes[key] >= CRASHES_TO_GIVE_UP


@dataclass(frozen=True)
class Job:
    context: Context
    wave: Wave
    orders: tuple[Order, ...]
    shares: tuple[range, ...]
    """The orders that each job may take. Where shares overlap, the first to claim one has it."""
    proven: frozenset[str] = frozenset()
    strict: bool = False
    """End the wave at the first crash."""

    def __call__(self, config: DictConfig) -> list[tuple[int, Answer]]:
        answers = []
        with self._settled_in(config.job):
            for index, answer in self._answers(self.shares[config.job]):
                answers.append((index, answer))
                if isinstance(answer, Result) and not self._saved(answer):
                    break
        return answers

    def _answers(self, share: Iterable[int]) -> Iterator[tuple[int, Answer]]:
        from runner.worker.execute import execute  # imports torch

        tally = Tally(set(self.proven))
        for index in share:
            if self.wave.cancelled.exists():
                return
            with self._claimed(index) as dump:
                for answer in execute(self.orders[index], self.context, dump) if dump else ():
                    yield index, answer
                    if isinstance(answer, Result):
                        tally.add(answer)
                        crashed = answer.status is Status.CRASHED
                        if crashed and (self.strict or tally.hopeless(answer.identity.key)):
                            self.wave.cancelled.touch()  # the driver plans anew

    def _saved(self, result: Result) -> bool:
        """If it cannot be, the job ends at once, and the driver tries with what it returns."""
        try:
            Results(self.context.results).save(result)
            with self.wave.journal.open("a") as journal:
                journal.write(f"{result.id}\n")
        except (StorageError, OSError):
            return False
        return True

    @contextmanager
    def _claimed(self, index: int) -> Iterator[TextIO | None]:
        path = self.wave.claim(index)
        dump = None
        with storing(path), suppress(FileExistsError):
            dump = path.open("x")
        if dump is None:
            yield None
            return
        with dump:
            faulthandler.enable(dump)
            try:
                yield dump
            finally:
                faulthandler.disable()

    @contextmanager
    def _settled_in(self, job: int) -> Iterator[None]:
        secrets.hidden.update(self.context.hidden)
        with suppress(OSError):  # a cluster's node may not have the folder
            os.chdir(self.context.cwd)
        if Path.home() == self.context.scratch:  # where a local Ray was started
            os.environ["HOME"] = str(self.context.home)
        if os.getpid() != self.context.driver:
            os.dup2(2, 1)  # standard output is for the verdict
        with storing(self.wave.folder):
            self.wave.folder.mkdir(parents=True, exist_ok=True)
        done = threading.Event()
        beating = threading.Thread(target=_beat, args=(self.wave.heartbeat(job), done), daemon=True)
        beating.start()
        try:
            yield
        finally:
            done.set()
            beating.join()
            sys.stdout.flush()


def _beat(path: Path, done: threading.Event) -> None:
    with suppress(OSError):
        path.touch()
        while not done.wait(HEARTBEAT_SECONDS):
            path.touch()
        path.unlink()

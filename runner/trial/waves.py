"""Training what a trial lacks, wave by wave, whatever becomes of the workers."""

import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing

from runner.analysis.errors import InputError
from runner.config.schema import ExternalArm
from runner.console import say
from runner.record.files import StorageError
from runner.record.results import Result, Status
from runner.trial.ledger import Ledger, Run
from runner.trial.pool import Launch, Pool
from runner.trial.progress import Progress
from runner.trial.schedule import Schedule
from runner.trial.scores import Scores
from runner.trial.soundness import OPENING_SEEDS, refuse_unsound
from runner.worker.orders import KeyedArm, Training

_FRUITLESS_WAVES = 2


class StoppedError(Exception):
    """Further runs would be wasted. The message says why."""


class Waves:
    def __init__(self, pool: Pool, ledger: Ledger, schedule: Schedule) -> None:
        self._pool, self._ledger, self._schedule = pool, ledger, schedule
        self._fruitless = 0
        self._echoed: set[str] = set()
        self._on_result: Callable[[Result], None] = lambda _: None

    def train(self, opened: Callable[[], Callable[[Result], None]]) -> None:
        """`opened` is called once the trial is known to be sound, and gives what logs results."""
        self._take_looks()
        if left := self._schedule.runs_left():
            devices = {s.identity.environment["device"] for s in self._ledger.keyed_arms.values()}
            most = "Up to " if self._schedule.look(self._ledger.pairs[0]) else ""
            say(
                f"{most}{left} runs to do and {len(self._ledger.results)} stored; "
                f"workers={self._pool.workers} on {', '.join(sorted(devices))}."
            )
        self._progress = Progress(left)
        with closing(self._progress):
            self._open()
            self._on_result = opened()
            while orders := self._schedule.wave(self._pool.workers):
                self._run(orders)
                self._take_looks()
                self._progress.expect(self._schedule.runs_left())
        self._examine()

    def gather(self) -> None:
        """Take up what was saved and not yet seen."""
        stored, attempt = self._ledger.stored, self._pool.context.attempt
        self._load(
            name for key in self._ledger.keyed_arms for name in stored.ids(key, having=attempt)
        )

    def _open(self) -> None:
        """The user's code shows its faults only by running, so its first seeds go alone."""
        for seeds in range(1, OPENING_SEEDS + 1):
            while orders := [
                order
                for order in self._schedule.orders(seeds)
                if isinstance(order.keyed.arm, ExternalArm)
            ]:
                first = not all(order.keyed.key in self._ledger.tally.proven for order in orders)
                self._run(orders, strict=first)
            self._examine()

    def _examine(self) -> None:
        for pair in self._ledger.pairs:
            refuse_unsound(Scores.of(pair, self._ledger, self._ledger.seeds))

    def _take_looks(self) -> None:
        for pair in self._schedule.take_looks():
            say(f"{pair.variant} is decided after {len(self._schedule.seeds(pair))} seeds.")

    def _run(self, orders: Sequence[Training], *, strict: bool = False) -> None:
        suspected = [order for order in orders if self._ledger.retried & _runs(order)]
        if suspected:  # each in a job of its own, so that a second death has one cause
            orders = suspected[: 1 if self._pool.launcher.local else self._pool.workers]
        before = len(self._ledger.arrived), len(self._ledger.retried)
        launch = self._pool.launch(
            orders, proven=frozenset(self._ledger.tally.proven), strict=strict
        )
        for saved in launch.follow():
            self._load(saved)
            self._stop_if_futile(strict)
        self.gather()
        for _, result in launch.answers():
            if result.id not in self._ledger.arrived:  # its worker's disk is not ours
                self._ledger.stored.save(result)
                self._accept(result)
        if launch.error:
            self._account_for_deaths(launch, orders)
        self._stop_if_futile(strict)
        self._fruitless += 1
        if before != (len(self._ledger.arrived), len(self._ledger.retried)):
            self._fruitless = 0
        elif self._fruitless >= _FRUITLESS_WAVES:
            raise StoppedError(f"The launcher runs nothing: {launch.error}")

    def _account_for_deaths(self, launch: Launch, orders: Sequence[Training]) -> None:
        """One death takes joblib's other workers with it, so a run is blamed only if it recurs."""
        if isinstance(launch.error, StorageError):
            raise launch.error
        lost = {
            number: (words, runs)
            for number, order in enumerate(orders)
            if (words := launch.last_words(number)) is not None
            and (runs := [run for run in order.runs if not self._ledger.settled(*run)])
        }
        for number, (words, runs) in lost.items():
            keys = {(keyed.key, seed) for keyed, seed in runs}
            if not words and not keys & self._ledger.retried:
                self._ledger.retried |= keys
                say(f"A worker died. {_name(*runs[0])} was running, and is tried again alone.")
                continue
            for keyed, seed in runs:
                crash = Result(
                    status=Status.CRASHED,
                    error=launch.explain_death(number),
                    identity=keyed.identity,
                    seed=seed,
                    trial=self._pool.context.trial,
                    attempt=self._pool.context.attempt,
                    started=time.time(),
                    wall_seconds=0,
                )
                self._ledger.stored.save(crash)
                self._accept(crash)

    def _load(self, names: Iterable[str]) -> None:
        for name in names:
            if name not in self._ledger.arrived and (result := self._ledger.stored.load(name)):
                self._accept(result)

    def _accept(self, result: Result) -> None:
        keyed = self._ledger.keyed_arms[result.identity.key]
        result = result.model_copy(update={"identity": keyed.identity})
        self._ledger.accept(result)
        self._progress.advance()
        if result.observed and result.observed.line and keyed.key not in self._echoed:
            self._echoed.add(keyed.key)
            say(f"{_name(keyed, result.seed)}: read {result.score} from: {result.observed.line}")
        if result.error and not (result.observed and self._refuses(result)):
            first = self._ledger.tally.crashes[keyed.key] == 1
            lines = result.error.splitlines()
            say(f"{_name(keyed, result.seed)} crashed: {result.error if first else lines[-1]}")
        self._on_result(result)

    def _refuses(self, result: Result) -> bool:
        return result.refused and result.identity.key not in self._ledger.tally.proven

    def _stop_if_futile(self, strict: bool) -> None:
        for crash in self._ledger.crashes.values():
            name = _name(self._ledger.keyed_arms[crash.identity.key], crash.seed)
            if strict and self._refuses(crash):
                raise InputError(f"{name}: {crash.error}")
            if crash.outdated:
                raise StoppedError(f"{crash.error} Run the command again.")
            if strict and crash.identity.key not in self._ledger.tally.proven:
                raise StoppedError(f"Stopped, since the first run of {name} crashed.")
        if self._ledger.changed:
            raise StoppedError("Stopped, since runs before and after an edit cannot be compared.")


def _runs(order: Training) -> set[Run]:
    return {(keyed.key, seed) for keyed, seed in order.runs}


def _name(keyed: KeyedArm, seed: int) -> str:
    return f"{keyed}, seed {seed}"

"""Running what a trial lacks, wave by wave, whatever becomes of the workers."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace

from runner.analysis.errors import InputError, counted
from runner.analysis.report.findings import Findings
from runner.execution.job import Stage
from runner.execution.messages import Note
from runner.execution.pool import TRIES, Pool
from runner.execution.requests import CheckedArm, RunSeeds
from runner.instrument.run_failures import Cause, Failure
from runner.store.results import Result, Status
from runner.trial.pairs import CheckedPair
from runner.trial.procedures import procedure_for
from runner.trial.review import review
from runner.trial.runs import RunId, RunTable
from runner.trial.schedule import Schedule, duration, seconds_by_seed


class Listener:
    """Receives the progress of a trial. The base class ignores it."""

    def note(self, text: str) -> None:
        pass

    def progress(self, done: int, total: int) -> None:
        """Counts this command's runs. The total falls when a variant stops early."""

    def concluded(self, findings: Findings) -> None:
        """Called before the findings are stored, which may fail."""

    def interrupted(self) -> bool:
        """Asked several times a second. If so, the trial concludes from the runs that it has."""
        return False


class StoppedError(Exception):
    """Further runs would be wasted. The message says why."""


class Executor:
    def __init__(
        self,
        pool: Pool,
        table: RunTable,
        schedule: Schedule,
        listener: Listener,
        log: Callable[[Result], None],
    ) -> None:
        self._pool, self._table, self._schedule = pool, table, schedule
        self._listener, self._log = listener, log
        self._total = self._empty_waves = 0
        self._killed: set[RunId] = set()
        self._echoed: set[str] = set()

    def run_first_seed(self, *, budgeted: bool) -> None:
        """Run it alone where faults show only in whole runs, or where its time decides the plan."""
        table = self._table
        self._stop_if_futile(first=True)  # stored runs may have been read again in vain
        if budgeted:  # the looks depend on how many seeds fit
            self._total = len(self._schedule.requests(1))
        else:
            self._take_looks()
        if self._total and not budgeted:
            devices = {checked.placement.environment["device"] for checked in table.arms.values()}
            most = "Up to " if self._schedule.look(table.pairs[0]) else ""
            self._listener.note(
                f"{most}{counted(self._total, 'run')} to do and {len(table.results)} stored; "
                f"workers={self._pool.workers} on {', '.join(sorted(devices))}."
            )
        self._run_and_review(1, every_arm=budgeted)

    def run_opening_seeds(self) -> None:
        """Say how long the rest will take, and run and review the other opening seeds alone."""
        table = self._table
        self._take_looks()
        if table.new and (seconds := seconds_by_seed(table, self._pool.workers)[-1]):
            most = "at most " if self._schedule.look(table.pairs[0]) else ""
            self._listener.note(
                f"The {len(table.seeds)} planned seeds will take {most}about {duration(seconds)} "
                "more."
            )
        for seeds in range(2, 1 + max(c.arm.needs.opening_seeds for c in table.arms.values())):
            self._run_and_review(seeds)
            self._take_looks()

    def _run_and_review(self, seeds: int, *, every_arm: bool = False) -> None:
        working = self._table.working
        while requests := [
            replace(request, first=request.checked.key not in working)
            for request in self._schedule.requests(seeds)
            if every_arm or request.checked.arm.needs.opening_seeds >= seeds
        ]:
            # A fault in a rewrite should not wait for the baseline's run to end.
            requests.sort(key=lambda r: not (r.first and r.checked.arm.variant.rewrites))
            self._run(requests, first=any(request.first for request in requests))
        self._refuse_unsound()

    def run_the_rest(self, margin: float | None) -> None:
        """Run the rest of the plan, and then any further runs that its results call for."""
        while requests := self._schedule.wave(self._pool.workers):
            self._run(requests)
            self._take_looks()
        self._refuse_unsound()
        for pair in self._table.pairs:
            procedure = procedure_for(pair.planned.mode, self._table)
            for request in procedure.follow_up(pair, margin, self._listener.note):
                self._total = len(self._table.new) + 1
                self._run([request])

    def _refuse_unsound(self) -> None:
        for pair in self._table.pairs:
            if refusal := review(self._table.paired(pair, self._table.seeds)[0]).refusal:
                self._refuse(pair, refusal)

    def _refuse(self, pair: CheckedPair, error: InputError) -> None:
        with self._table.refusing(pair):
            raise error
        self._listener.note(f"{pair.variant} gets no verdict, and the others go on. {error}")

    def _take_looks(self) -> None:
        for pair in self._schedule.take_looks():
            seeds = len(self._schedule.seeds(pair))
            self._listener.note(f"{pair.variant} is decided after {seeds} seeds.")
        self._total = len(self._table.new) + self._schedule.runs_left()
        self._listener.progress(len(self._table.new), self._total)

    def _run(self, requests: Sequence[RunSeeds], *, first: bool = False) -> None:
        """With `first`, these are an arm's first runs, and one crash ends the trial."""
        table = self._table
        if again := [r for r in requests if any((c.key, s) in table.retried for c, s in r.runs)]:
            # Each in a job of its own, in case it lacked memory or time.
            requests = again[: 1 if self._pool.launcher.local else self._pool.workers]
        before = len(table.new), len(table.retried), len(self._killed)
        wave = self._pool.start([replace(one, alone=self._pool.workers == 1) for one in requests])
        unfinished: dict[int, Failure | None] = {}
        for events in wave.follow():
            for event in events:
                if event.what is Stage.DONE:
                    unfinished.pop(event.request, None)
                elif isinstance(event.what, Note):
                    self._listener.note(event.what.text)
                elif isinstance(event.what, Stage | Failure):
                    unfinished[event.request] = (
                        None if isinstance(event.what, Stage) else event.what
                    )
                elif result := table.stored.load(event.what):
                    self._add(result)
                    if table.always_crashes(result.identity.key):
                        wave.cancel()  # the next wave leaves that arm out
            self._stop_if_futile(first)
        for index, failure in unfinished.items():
            self._try_again(requests[index], failure)
        self._stop_if_futile(first)
        moved = before != (len(table.new), len(table.retried), len(self._killed))
        self._empty_waves = 0 if moved else self._empty_waves + 1
        if self._empty_waves >= TRIES:
            advice = "If a run outlasts its job's time limit, raise hydra.launcher.timeout_min."
            ended = f"Jobs keep being ended before a run is. {advice} " if unfinished else ""
            raise StoppedError(f"{ended}The launcher finishes no run: {wave.problem}")

    def _try_again(self, request: RunSeeds, failure: Failure | None) -> None:
        """A job that was stopped is never held against a run. A run killed twice has crashed."""
        lost = [run for run in request.runs if not self._table.has_ended(*run)]
        lost = [(checked, seed) for checked, seed in lost if checked.key == lost[0][0].key]
        ids = {(checked.key, seed) for checked, seed in lost}
        killed = failure is not None and failure.cause is Cause.KILLED
        if failure and killed and ids & self._killed:
            for checked, seed in lost:
                self._store_crash(checked, seed, f"{failure.message} Was it out of memory?")
        elif lost:
            self._table.retried |= ids
            self._killed |= ids if killed else set()
            how = "was killed" if killed else "lost its job"
            self._listener.note(f"{lost[0][0]}, seed {lost[0][1]} {how}, and is tried again alone.")

    def _store_crash(self, checked: CheckedArm, seed: int, error: str) -> None:
        crash = Result(
            status=Status.CRASHED,
            error=error,
            identity=checked.identity,
            seed=seed,
            trial=self._table.trial,
            attempt=self._pool.context.attempt,
            started=time.time(),
            wall_seconds=0,
        )
        self._table.stored.save(crash)
        self._add(crash)

    def _add(self, result: Result) -> None:
        table, key, note = self._table, result.identity.key, self._listener.note
        name = table.name_of(result)
        table.add(result)
        self._listener.progress(len(table.new), max(self._total, len(table.new)))
        if result.score_line and key not in self._echoed:
            self._echoed.add(key)
            note(f"{name}: read {result.score} from: {result.score_line}")
        stops_the_trial = result.outdated or (result.refused and self._is_opening(key))
        if result.status is Status.CRASHED and result.error and not stops_the_trial:
            whole = table.crash_counts[key] == 1
            note(f"{name} crashed: {result.error if whole else result.error.splitlines()[-1]}")
        self._log(result)

    def _is_opening(self, key: str) -> bool:
        return key not in self._table.working and self._table.arms[key].arm.needs.opening_seeds > 0

    def _stop_if_futile(self, first: bool) -> None:
        for (key, _), crash in self._table.crashes.items():
            name = self._table.name_of(crash)
            if crash.outdated:
                raise StoppedError(crash.error)
            pairs = [pair for pair in self._table.pairs if key in pair.keys]
            if not ((first or crash.refused) and self._is_opening(key) and pairs):
                continue
            if not crash.refused and pairs == self._table.pairs:
                raise StoppedError(f"Stopped, since the first run of {name} crashed.")
            kept = "\nThe run is kept, so correcting that setting does not repeat it."
            why = f"{crash.error}{kept if crash.unread else ''}" if crash.refused else "it crashed."
            for pair in pairs:
                self._refuse(pair, InputError(f"{name}: {why}"))
        if self._table.edited:
            raise StoppedError("Stopped, since runs before and after an edit cannot be compared.")

"""A job's means to get things run. It imports no torch, and so outlives any fault of a run."""

import fcntl
import itertools
import os
import pickle
import sys
import threading
import time
import uuid
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import ClassVar, TypeVar

from runner.cache.fingerprints import FileHashes
from runner.cache.read_log import reads_of
from runner.cache.recording import Recording
from runner.cache.run_folder import (
    SCRATCH,
    VARIABLE,
    RunFolder,
    local_scratch,
    read_lines,
)
from runner.cache.written import Writer, WrittenFiles
from runner.execution.cleanup import end_processes
from runner.execution.context import Context
from runner.execution.devices import Machine, Placement, survey
from runner.execution.messages import Reply, Setup
from runner.execution.processes import ForkServer, RunProcess
from runner.execution.run_output import read_output
from runner.instrument.run_failures import Cause, Failure, end_with
from runner.secrets import redact
from runner.store.files import storing
from runner.store.results import OUTPUT
from runner.tasks.interface import Arm, Run
from runner.tasks.keys import input_files
from runner.telemetry import turn_off_telemetry

T = TypeVar("T")
_SURVEY_SECONDS = 600
_TAIL_CHARACTERS = 4000


class FailedError(Exception):
    def __init__(self, failure: Failure) -> None:
        self.failure = failure


class Host:
    """What the workers of one command share in one process, from wave to wave. It holds no GPU."""

    _all: ClassVar[dict[str, "Host"]] = {}

    def __init__(self, context: Context) -> None:
        turn_off_telemetry()  # the user's code may use MLflow too
        self.hashes, self.closed = FileHashes(context.scratch), False
        self.machines: dict[tuple[str | None, str | None], Machine] = {}
        """By the visible GPUs and the Python."""
        self._environment = os.environ | {
            "PYTHONHASHSEED": "0",  # or the order of a set would differ between the arms
            SCRATCH: str(local_scratch(context.attempt)),
            "PYTHONUNBUFFERED": "1",
            "PYTHONIOENCODING": "utf-8",
        }
        self._servers: dict[int, ForkServer] = {}
        self._processes: weakref.WeakSet[RunProcess] = weakref.WeakSet()
        self._lock = threading.Lock()

    @classmethod
    def of(cls, context: Context) -> "Host":
        if context.attempt not in cls._all:
            cls._all[context.attempt] = cls(context)
        return cls._all[context.attempt]

    def server(self, threads: int) -> ForkServer:
        """There is one for each number of threads, which libraries read as they are imported."""
        with self._lock:
            if self.closed:
                raise ChildProcessError("The command has ended.")
            if threads not in self._servers or self._servers[threads].process.poll() is not None:
                limits = {
                    f"{name}_NUM_THREADS": str(threads) for name in ("OMP", "MKL", "OPENBLAS")
                }
                self._servers[threads] = ForkServer(self._environment | limits)
            return self._servers[threads]

    def start(self, setup: Setup, preload: Sequence[str] = ()) -> RunProcess:
        process = RunProcess(self.server(setup.threads), setup, preload)
        with self._lock:
            self._processes.add(process)
        return process

    def close(self) -> None:
        with self._lock:
            self.closed = True
            for process in self._processes:
                process.kill()
            while self._servers:
                self._servers.popitem()[1].close()


class Worker:
    """Calls functions in run processes: one at a time, and none once it is closed."""

    def __init__(self, context: Context, number: int, gpus: str | None) -> None:
        """`gpus` is the job's CUDA_VISIBLE_DEVICES."""
        self.context, self.host = context, Host.of(context)
        self._number, self._gpus = number, gpus
        self._process: RunProcess | None = None
        self.say: Callable[[str], None] = lambda _: None

    def twin(self) -> "Worker":
        """For a run that goes on beside this worker's, on the same GPUs."""
        other = Worker(self.context, self._number, self._gpus)
        other.say = self.say
        return other

    def processor_seconds(self) -> float:
        """That the run's processes have used."""
        return self._process.processor_seconds() if self._process else 0.0

    def print_its_stack(self) -> None:
        if self._process:
            self._process.print_its_stack()

    def place(self, arm: Arm, kind: str | None = None) -> Placement:
        visible = "" if arm.resources.device == "cpu" else self._gpus
        key = visible, arm.task.other_python()
        if key not in self.host.machines:
            self.host.machines[key] = self._survey(arm, visible)
        machine = self.host.machines[key]
        return machine.place(arm.resources.device, self._number, kind, arm.needs.gpus)

    def _survey(self, arm: Arm, visible: str | None) -> Machine:
        """Only the command itself can tell which Python it uses, so it is run up to that point."""
        ask = partial(survey, os.path.realpath(sys.prefix))
        if arm.task.other_python():
            with self.run_folder() as folder:
                scratch = self.context.scratch / uuid.uuid4().hex
                run = Run(arm, (0,), "cpu", self.context.results, (scratch,), {}, survey=ask)
                run = replace(run, shared=folder, end=partial(end_with, folder))
                seconds, placement = arm.resources.timeout, Placement({}, visible)
                found: object = self.call(partial(arm.task.run, run), run, placement, seconds).value
            if isinstance(found, Machine):  # if not, it uses no torch, or its first run says why
                return found
        setup = Setup(self.context, arm.resources.threads, visible)
        machine = self._call(ask, setup, _SURVEY_SECONDS).value
        self.close()
        if isinstance(machine, Failure):
            raise FailedError(machine)
        return machine

    @contextmanager
    def turn_in_the_folder(self) -> Iterator[None]:
        """Runs that may share a checkpoint go one at a time, also those of different trials."""
        folder = os.open(os.curdir, os.O_RDONLY)
        try:
            for tries in itertools.count():
                try:
                    fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    if tries == 10:
                        self.say("Another trial is running in this folder, so runs take turns.")
                    if not self.host.closed:
                        time.sleep(0.1)
                        continue
                except OSError:  # a network disk; `cache/written.py` still finds a shared file
                    pass
                break
            yield
        finally:
            os.close(folder)

    @contextmanager
    def run_folder(self) -> Iterator[RunFolder]:
        """For a run of the user's code. Every process of that run has ended afterwards."""
        folder = RunFolder(local_scratch(self.context.attempt) / uuid.uuid4().hex[:16])
        with storing(folder.path):
            folder.path.parent.mkdir(mode=0o700, exist_ok=True)
            folder.path.mkdir()
        try:
            yield folder
        finally:
            self.close()
            end_processes(VARIABLE, str(folder.path), [folder.path])

    def call(
        self,
        function: Callable[[], T],
        run: Run,
        placement: Placement,
        seconds: float,
        *,
        trains: bool = False,
        log: Path | None = None,
    ) -> Reply[T]:
        """Call `function` in a run process. Unless the run has a folder, that is kept for more.

        Only a run that `trains` leaves anything in the results folder. What another prints goes
        to `log`.
        """
        preload = run.arm.task.imports if trains or run.lockstep else ()
        arm, folder, context = run.arm, run.shared, self.context
        gpus = placement.gpu if run.survey else placement.gpu or ""
        setup = Setup(context, arm.resources.threads, gpus)
        if folder is None:
            return self._call(function, setup, seconds, preload)
        inputs, started, said = arm.task.input_globs, time.time_ns(), set[str]()
        writer = Writer(f"{arm.variant.name}, seed {run.seeds[0]}", arm.needs.source)
        lists = run.lockstep.folder if run.lockstep else context.results if trains else folder.path
        written = WrittenFiles(lists, folder, writer, inputs)

        def answered() -> bool:
            written.touch()
            for note in set(read_lines(folder.notes)) - said:
                said.add(note)
                self.say(note)
            return folder.answer.exists()

        covered = input_files(inputs, context.results)
        with storing(context.results):
            written.open()
            places = str(context.results), covered, str(context.scratch), str(written.path)
            Recording(*places, os.path.realpath(sys.prefix)).save(folder)
            output = folder.output.open("x+b")
        with output:
            setup = replace(setup, folder=folder, whole_program=arm.needs.whole_program)
            value = self._call(function, setup, seconds, preload, answered).value
            end_processes(VARIABLE, str(folder.path))
            keep = run.folders[0] / OUTPUT if trains else log
            printed = read_output(output, folder, arm.task.score_query, keep)
        if answered():
            value = pickle.loads(folder.answer.read_bytes())
            if isinstance(value, Failure):
                value = replace(value, message=redact(value.message))
        reads = reads_of(folder, started, context.variables, self.host.hashes, written)
        if isinstance(value, Failure) and value.cause in (Cause.CRASH, Cause.KILLED):
            tail = redact(printed[-2 * _TAIL_CHARACTERS :])[-_TAIL_CHARACTERS:].rstrip()
            value = replace(value, message=f"{tail}\n{value.message}".lstrip())
        return Reply(value, reads, printed)

    def _call(
        self,
        function: Callable[[], T],
        setup: Setup,
        seconds: float,
        preload: Sequence[str] = (),
        answered: Callable[[], bool] = bool,
    ) -> Reply[T]:
        if not (self._process and self._process.setup == setup):
            self.close()
            self._process = self.host.start(setup, preload)
        reply = self._process.call(function, seconds, answered)
        # A fault may leave a process unfit, as a device assert does its CUDA context.
        if setup.folder or isinstance(reply.value, Failure):
            self.close()
        return reply

    def close(self) -> None:
        if self._process:
            self._process.close()
            self._process = None

"""The requests behind `diff`, `ops` and `blame`. They store nothing."""

import pickle
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

from runner.analysis.coverage import Coverage
from runner.analysis.errors import InputError
from runner.analysis.numerics.difference import Difference
from runner.execution.requests import (
    Request,
    ask_sample,
    calibrated,
    in_folder,
    scratch_run,
    value_of,
)
from runner.execution.worker import Worker
from runner.inspection.folder_report import FOUND, FolderReport
from runner.inspection.questions import InARuntime, worst_rank
from runner.instrument.model_calls import Sample, Wanted
from runner.instrument.run_failures import Failure
from runner.secrets import redact
from runner.tasks.interface import Arm

T = TypeVar("T")
_SECONDS_TO_INSPECT = 120  # beyond a run's own limit


@dataclass(frozen=True)
class Inspect(Request[T]):
    """Put a question to a task's sample: both arms' models, with a real batch."""

    baseline: Arm
    variant: Arm
    seed: int
    question: Callable[[Sample], T]
    echo: bool = False
    """Pass on what the user's code prints."""
    follow: bool = False
    wanted: Wanted | None = None

    def answers(self, worker: Worker) -> Iterator[T]:
        arm, question = self.variant, self.question
        if isinstance(question, InARuntime) and question.runtime:
            runtime = calibrated(arm, self.seed, worker).variant.runtime
            question = replace(question, runtime=runtime and runtime.spec())
        run = scratch_run(arm, self.seed, worker.place(arm), {}, worker)
        run = replace(run, baseline=self.baseline, follow=self.follow, wanted=self.wanted)
        reply = ask_sample(run, question, worker, arm.resources.timeout + _SECONDS_TO_INSPECT)
        if self.echo and not isinstance(reply.value, Failure):
            sys.stderr.write(redact(reply.output))
        yield value_of(reply)


@dataclass(frozen=True)
class WatchRun(Request[Difference]):
    """Run an arm to its end, under swaps that only look on."""

    arm: Arm
    seed: int
    shadow: Callable[..., Any]
    """Makes those swaps, given a way to report."""

    def answers(self, worker: Worker) -> Iterator[Difference]:
        task, placement = self.arm.task, worker.place(self.arm)
        seconds = 2 * self.arm.resources.timeout + _SECONDS_TO_INSPECT
        run = scratch_run(self.arm, self.seed, placement, {}, worker)
        with in_folder(run, worker, own_process=True) as run:
            assert run.shared
            folder = run.shared
            run = replace(run, shadow=partial(self.shadow, FolderReport(folder)))
            reply = worker.call(partial(task.run, run), run, placement, seconds)
            reports = sorted(
                (pickle.loads(path.read_bytes()) for path in folder.files(FOUND)),
                key=lambda report: report[1].kind.rank,
            )
            found = dict(reports)  # the worst of each rank's processes
            if isinstance(reply.value, Failure) and found and not reply.value.refused:
                note = f"The run crashed before its end: {reply.value.message.splitlines()[-1]}"
                worst = worst_rank(found).covering(Coverage(unseen=("the rest of the run",)))
                yield replace(worst, notes=(note, *worst.notes))
                return
            outcome = task.finish(run, value_of(reply)[0], reply.output)
        sys.stderr.write(redact(reply.output))
        if not found:
            raise InputError("The run never called a torch module with parameters.")
        worst = worst_rank(found)
        assert worst.whole_run
        scored = replace(worst.whole_run, metric=outcome.metric, score=outcome.score)
        yield replace(worst, whole_run=scored)

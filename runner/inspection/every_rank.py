"""Putting a question to the sample of each rank of a run, and making one answer of theirs."""

import os
import pickle
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, Generic, TypeVar

from runner.analysis.coverage import Coverage
from runner.analysis.errors import listed
from runner.cache.run_folder import RunFolder, pickled
from runner.instrument.model_calls import Sample
from runner.instrument.run_failures import Cause, Failure, attempt
from runner.instrument.spec import NO_MODEL

T = TypeVar("T")
_SECONDS_TO_ARRIVE = 15
"""A rank that waits for another, as at a barrier, may never call a model."""


class RankQuestion(ABC, Generic[T]):
    @abstractmethod
    def __call__(self, sample: Sample) -> T: ...

    @abstractmethod
    def worst(self, answers: Mapping[int, T], ranks: Coverage) -> T:
        """The answer for the whole run, from those of its ranks."""


def ask(question: Callable[[Sample], Any], sample: Sample, folder: RunFolder) -> Any:
    """Returns in just one rank. A question that is no `RankQuestion` is put to rank 0 alone."""
    if sample.ranks == 1 or not isinstance(question, RankQuestion):
        if sample.rank:
            threading.Event().wait()
        return question(sample)
    folder.mark(f"rank {sample.rank} has begun")
    path = folder.path / f"{sample.rank}.unfinished"
    path.write_bytes(pickled(attempt(partial(question, sample))))
    path.rename(path.with_suffix(".rank"))
    try:
        os.link(path.with_suffix(".rank"), folder.path / "first rank")
    except FileExistsError:
        threading.Event().wait()
    answers, unseen = _collected(folder, sample.ranks)
    failures = [one for one in answers.values() if isinstance(one, Failure)]
    found = {rank: one for rank, one in answers.items() if not isinstance(one, Failure)}
    # In a pipeline, a rewrite may fire on some ranks only.
    for failure in (f for f in failures if f.cause is not Cause.NOT_APPLICABLE or not found):
        return failure
    names = listed(list(map(str, unseen)), 8)
    absent = (f"rank {names} of {sample.ranks}, where no model had been called",) if unseen else ()
    covered = (f"{sample.ranks - len(unseen)} of {sample.ranks} ranks",)
    return question.worst(found, Coverage(covered, (), absent))


def _collected(folder: RunFolder, ranks: int) -> tuple[dict[int, Any], list[int]]:
    """Each rank's answer, and the ranks that have none and are still running."""
    answers, deadline = dict[int, Any](), time.monotonic() + _SECONDS_TO_ARRIVE
    while True:
        for rank in set(range(ranks)) - answers.keys():
            with suppress(FileNotFoundError):
                answers[rank] = pickle.loads((folder.path / f"{rank}.rank").read_bytes())
        left = [
            n for n in range(ranks) if not (n in answers or folder.has_mark(NO_MODEL.format(n)))
        ]
        working = any(folder.has_mark(f"rank {rank} has begun") for rank in left)
        if not (working or (left and time.monotonic() < deadline)):
            return dict(sorted(answers.items())), left
        time.sleep(0.05)

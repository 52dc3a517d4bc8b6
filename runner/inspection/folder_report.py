"""How any process of a run speaks to the `diff`, `ops`, `blame` or `port` that started it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NoReturn

from runner.analysis.errors import InputError
from runner.analysis.numerics import progress
from runner.analysis.numerics.difference import Difference
from runner.cache.recording import unrecorded
from runner.cache.run_folder import RunFolder, append_line, pickled
from runner.inspection.every_rank import ask
from runner.instrument.model_calls import Sample
from runner.instrument.ranks import rank_and_world
from runner.instrument.run_failures import end_with, restore_our_modules

FOUND = ".found"


@dataclass(frozen=True)
class FolderReport:
    folder: RunFolder

    def say(self, line: str) -> None:
        with unrecorded():
            append_line(self.folder.notes, line)

    def found(self, difference: Difference) -> None:
        restore_our_modules()
        with unrecorded():
            self.folder.new_file(FOUND).write_bytes(pickled((rank_and_world()[0], difference)))

    def refuse(self, error: InputError) -> NoReturn:
        def refusal() -> NoReturn:
            raise error

        end_with(self.folder, refusal)

    def answer(self, question: Callable[[Sample], object], sample: Sample) -> NoReturn:
        with progress.shown(self.say):
            end_with(self.folder, partial(ask, question, sample, self.folder))

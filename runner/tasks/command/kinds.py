"""A command, a script and a function as kinds of task."""

import json
import os
import re
import shlex
import shutil
import textwrap
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, NoReturn

from pydantic import Field, field_validator

from runner.analysis.errors import InputError
from runner.analysis.logs.choosing import NoScoreError, ReportedScore
from runner.analysis.logs.history import ScoreQuery
from runner.analysis.logs.reading import printed_score
from runner.analysis.report import task_notes
from runner.analysis.statistics.direction import usual_direction
from runner.cache.recording import unrecorded
from runner.changes import Variant
from runner.instrument.model_calls import Sample
from runner.secrets import redact
from runner.settings import ShellWords, Text
from runner.store.files import Stored, write_whole
from runner.store.results import ITEM_FILES, SCORE_FILES, Outcome, Status
from runner.tasks.command.details import observed
from runner.tasks.command.programs import (
    call_function,
    find_program,
    run_command,
    run_script,
    starts_our_python,
)
from runner.tasks.command.scores.files import keep_score_files, score_in_files
from runner.tasks.command.scores.reported import returned_score
from runner.tasks.command.task import UsersTask
from runner.tasks.interface import Needs, Preview, Run

_RUN_DIR = "run"
_SCRIPT = re.compile(r"([\w.-]+\.(?:py|sh))(?!\S)|(?<!\S)-m (?!torch\.distributed)([\w.]+)")
_RANKS = re.compile(r"--(?:nproc[-_]per[-_]node|num[-_]processes)[= ](\w+)")


class ProgramTask(UsersTask):
    """A program that prints its score, or writes it to a file."""

    sections = ("variant_args",)

    pattern: Text | None
    score_file: Text | None = None
    pick: Literal["last", "best"] | None = None
    in_line: Literal["first", "last"] | None = None
    variant_args: str = Field("", exclude=True)

    @property
    def score_query(self) -> ScoreQuery:
        return ScoreQuery(self.metric, self.pattern, self.pick, self.in_line, self.direction)

    @property
    @abstractmethod
    def arguments(self) -> list[str]:
        """With {seed} and {run_dir} still in them."""

    @abstractmethod
    def execute(self, arguments: list[str], place: Callable[[str], str]) -> None: ...

    def start(self, run: Run, place: Callable[[str], str]) -> Outcome:
        def filled(text: str) -> str:
            run_dir = run.folders[0] / _RUN_DIR
            if "{run_dir}" in text:
                run_dir.mkdir(parents=True, exist_ok=True)
            flag, equals, value = text.partition("=")
            text = flag + equals + place(value) if equals else place(text)
            return text.replace("{seed}", str(run.seeds[0])).replace("{run_dir}", str(run_dir))

        with unrecorded():
            arguments = list(map(filled, self.arguments))
        self.watch_files(run, filled)
        self.execute(arguments, place)
        return Outcome(status=Status.FINISHED)

    def written_files(self) -> dict[str, str | None]:
        return super().written_files() | {SCORE_FILES: self.score_file}

    def reread(self, outcome: Outcome, attachments: Path) -> Outcome | None:
        if self.score_file and outcome.reading["task.score_file"] != self.score_file:
            if not self.score_file.startswith("{run_dir}") or "{seed}" in self.score_file:
                return None  # later runs may have written over it
            shutil.rmtree(attachments / SCORE_FILES, ignore_errors=True)
            pattern = self.score_file.replace("{run_dir}", str(attachments / _RUN_DIR))
            keep_score_files(pattern, {}, attachments / SCORE_FILES)
        return super().reread(outcome, attachments)

    def score(self, outcome: Outcome, attachments: Path, output: str) -> ReportedScore:
        if self.score_file:
            files = sorted((attachments / SCORE_FILES).glob("*"))
            return score_in_files(files, self.score_file, self.score_query)
        try:
            return printed_score(output, self.score_query)
        except NoScoreError as error:
            last = "\n".join(redact(output[-8000:])[-4000:].rstrip().splitlines()[-5:])
            if not last:
                raise NoScoreError(
                    "It exited with status 0, but printed no score and nothing else."
                ) from None
            raise NoScoreError(f"Its last lines were:\n{last}\n{error}") from None

    def needs(self, variant: Variant) -> Needs:
        needs = super().needs(variant)
        if self.gpus is None and (ranks := _RANKS.search(" ".join(self.arguments))):
            needs = replace(needs, gpus=int(ranks[1]) if ranks[1].isdecimal() else 0)
        if self.score_file and "{run_dir}" not in self.score_file:
            return replace(needs, one_at_a_time=task_notes.SHARED_SCORE_FILE, never_overlap=True)
        if any("{run_dir}" in argument for argument in self.arguments):
            return needs
        return replace(needs, one_at_a_time=task_notes.SHARED_FOLDER)

    def same_command(self, other: UsersTask) -> bool:
        return isinstance(other, type(self)) and other.arguments == self.arguments

    @field_validator("pattern")
    @classmethod
    def _can_be_compiled(cls, pattern: str | None) -> str | None:
        try:
            re.compile(pattern or "")
        except re.error as error:
            raise ValueError(f"it is no regular expression ({error})") from None
        return pattern


class CommandTask(ProgramTask):
    description = "Your training command, unedited: seedtrial ... -- python train.py"

    command: tuple[str, ...] = Field(min_length=1)

    @property
    def title(self) -> str:
        found = _SCRIPT.search(" ".join(self.command))
        return os.path.basename(found[1] or found[2] if found else self.command[0])

    @property
    def arguments(self) -> list[str]:
        return [*self.command, *shlex.split(self.variant_args)]

    def execute(self, arguments: list[str], place: Callable[[str], str]) -> None:
        run_command(arguments)

    def with_command(self, words: Sequence[str]) -> "CommandTask":
        return self.model_copy(update={"command": tuple(words), "variant_args": ""})

    def other_python(self) -> str | None:
        return None if starts_our_python(self.command[0]) else repr((self.command, self.checkout))

    def check(self, run: Run) -> Preview:
        if not self.checkout:
            find_program(self.command[0])
        if self.metric and not (self.direction or usual_direction(self.metric)):
            return Preview(note=task_notes.ask_direction(self.metric, before_any_run=True))
        return Preview()

    def checked_direction(self, outcome: Outcome) -> Outcome:
        if outcome.score is not None and self.direction_of(outcome.metric, [outcome])[1]:
            raise InputError(task_notes.ask_direction(outcome.metric))
        return outcome

    def describe(self, shown: Mapping[str, str]) -> tuple[str, dict[str, Any]]:
        command = shlex.join(json.loads(shown["task.command"])).replace("'{seed}'", "{seed}")
        return textwrap.shorten(command, 60, placeholder=" ..."), {"task.command": command}


class ScriptTask(ProgramTask):
    description = "Your training script, unedited: task.path=train.py"

    path: Text
    args: ShellWords

    @property
    def title(self) -> str:
        return os.path.basename(self.path)

    @property
    def arguments(self) -> list[str]:
        return [*shlex.split(self.args), *shlex.split(self.variant_args)]

    def execute(self, arguments: list[str], place: Callable[[str], str]) -> None:
        run_script(place(self.path), arguments)

    def check(self, run: Run) -> Preview:
        if not (self.checkout or os.path.isfile(self.path)):
            raise InputError(f"task.path={self.path} is not a file. Give the script's path.")
        return Preview()

    def sample(self, run: Run, receive: Callable[[Sample], NoReturn]) -> None:
        self.check(run)
        super().sample(run, receive)

    def describe(self, shown: Mapping[str, str]) -> tuple[str, dict[str, Any]]:
        return shown["task.path"], {key: shown[key] for key in ("task.path", "task.args")}


class _Returned(Stored):
    returned: str = "NaN"
    """As JSON, which by itself could not hold a NaN."""


class FunctionTask(UsersTask):
    description = "Your function of the seed: task.train=my.module.train"

    train: Text

    @property
    def title(self) -> str:
        return self.train

    def start(self, run: Run, place: Callable[[str], str]) -> Outcome:
        self.watch_files(run, place)
        evaluates = run.arm.mode.is_evaluation
        numbers, items = call_function(self.train, run.seeds[0], evaluates=evaluates)
        if items and not self.items_file:
            with unrecorded():
                rows = "".join(f"{json.dumps(row)}\n" for row in items)
                write_whole(run.folders[0] / ITEM_FILES / "returned.jsonl", rows.encode())
        return Outcome(status=Status.FINISHED).with_details(_Returned(returned=json.dumps(numbers)))

    def score(self, outcome: Outcome, attachments: Path, output: str) -> ReportedScore:
        numbers = json.loads(outcome.details(_Returned).returned)
        if isinstance(numbers, dict) and observed(outcome).is_evaluation:
            by_item = (attachments / ITEM_FILES).exists() and self.metric not in (None, *numbers)
            if by_item or not numbers:
                raise NoScoreError("The function returned no score.")
        return returned_score(numbers, self.metric)

    def describe(self, shown: Mapping[str, str]) -> tuple[str, dict[str, Any]]:
        return shown["task.train"], {"task.train": shown["task.train"]}

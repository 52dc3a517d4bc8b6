"""A script and a function as kinds of task. Imports torch only in a run process."""

import os
import re
import shlex
from abc import abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, Literal, NoReturn

from pydantic import Field, field_validator

from runner.analysis.errors import InputError
from runner.analysis.statistics.direction import lower_is_usually_better
from runner.changes import Variant
from runner.secrets import redact
from runner.settings import Text
from runner.store.results import Outcome
from runner.tasks.command import soundness
from runner.tasks.command.details import observed
from runner.tasks.command.score import printed_score, returned_score, scored
from runner.tasks.interface import Needs, PairedRuns, Preview, Review, Run, Sample, Task


class CommandTask(Task):
    imports = (*Task.imports, "runner.tasks.command.hooks", "runner.tasks.command.programs")

    metric: Text | None
    direction: Literal["max", "min"] | None

    @abstractmethod
    def start(self, run: Run) -> dict[str, float] | float | None:
        """Run the user's code. Returns what a function did."""

    @property
    def script(self) -> str | None:
        return None

    def run(self, run: Run) -> list[Outcome]:
        from runner.tasks.command.hooks import Hooks

        hooks = Hooks(run.arm.variant.rewrites, self.script)
        hooks.install()
        returned = self.start(run)
        if returned is None:
            return [hooks.outcome()]
        return [scored(hooks.outcome(), returned_score(returned, self.metric))]

    def sample(self, run: Run, receive: Callable[[Sample], NoReturn]) -> None:
        from runner.tasks.command.hooks import FirstCall

        if run.baseline and run.baseline.task != self:
            raise InputError(
                "The variant changes the script's args, so the two models would live in different "
                "processes. Write it as rewrites, or as a pair file."
            )
        FirstCall(receive, self.script).install()
        self.start(run)
        raise InputError(f"The {self.name} never called a torch module with parameters.")

    def needs(self, variant: Variant) -> Needs:
        undeclared = "its data is not declared; name it with task.inputs, and runs are reused"
        return Needs(
            whole_program=True,
            opening_seeds=soundness.OPENING_SEEDS,
            no_reuse=None if self.inputs else undeclared,
        )

    def review(self, runs: PairedRuns) -> Review:
        metric = runs.baseline[0].metric if runs.baseline else self.metric or "score"
        printed = observed(runs.baseline[0]).label if runs.baseline else None
        name = printed if printed and metric == "score" else metric
        lower = self.direction == "min" if self.direction else lower_is_usually_better(name)
        warnings = list(soundness.warnings(runs))
        if runs.baseline and not self.direction:
            if lower:
                warnings.append(f"Lower was taken as better, for {name!r}. Set task.direction.")
            elif metric == "score":
                warnings.append("Higher was taken as better. Set task.direction.")
        # The finest in each arm, since 0.9300 may be printed as 0.93; then the coarser arm's.
        precision = max(
            min((observed(r).precision for r in arm if r.score is not None), default=0)
            for arm in (runs.baseline, runs.variant)
        )
        return Review(
            metric=metric,
            lower_is_better=lower,
            precision=precision,
            refusal=soundness.refusal(runs),
            warnings=warnings,
        )


class ScriptTask(CommandTask):
    description = "Your training script, unedited: task.path=train.py"
    sections = ("variant_args",)

    path: Text
    args: str
    pattern: Text | None
    variant_args: str = Field("", exclude=True)

    @property
    def script(self) -> str:
        return self.path

    @property
    def arguments(self) -> list[str]:
        """With {seed} and {run_dir} still in them."""
        return [*shlex.split(self.args), *shlex.split(self.variant_args)]

    def start(self, run: Run) -> None:
        from runner.tasks.command.programs import run_script

        run_script(self.path, self.arguments, run.seeds[0], run.folders[0] / "run")

    def check(self, run: Run) -> Preview:
        if not os.path.isfile(self.path):
            raise InputError(f"task.path={self.path} is not a file. Give the script's path.")
        return Preview()

    def sample(self, run: Run, receive: Callable[[Sample], NoReturn]) -> None:
        self.check(run)
        super().sample(run, receive)

    def needs(self, variant: Variant) -> Needs:
        if any("{run_dir}" in argument for argument in self.arguments):
            return super().needs(variant)
        reason = (
            "Scripts may share a checkpoint folder, so they run one at a time. To use every core, "
            "pass {run_dir} in task.args, or set workers."
        )
        return replace(super().needs(variant), one_at_a_time=reason)

    def finish(self, outcome: Outcome, output: str) -> Outcome:
        try:
            return scored(outcome, printed_score(output, self.pattern, self.metric))
        except InputError as error:
            last = "\n".join(redact(output)[-4000:].rstrip().splitlines()[-5:]) or "(nothing)"
            raise InputError(f"{error}\nThe last that it printed:\n{last}") from None

    def describe(self, shown: Mapping[str, str]) -> tuple[str, dict[str, Any]]:
        return shown["task.path"], {key: shown[key] for key in ("task.path", "task.args")}

    @field_validator("args")
    @classmethod
    def _can_be_split(cls, args: str) -> str:
        shlex.split(args)
        return args

    @field_validator("pattern")
    @classmethod
    def _can_be_compiled(cls, pattern: str | None) -> str | None:
        try:
            re.compile(pattern or "")
        except re.error as error:
            raise ValueError(f"it is no regular expression ({error})") from None
        return pattern


class FunctionTask(CommandTask):
    description = "Your function of the seed: task.train=my.module.train"

    train: Text

    def start(self, run: Run) -> dict[str, float] | float:
        from runner.tasks.command.programs import call_function

        return call_function(self.train, run.seeds[0])

    def describe(self, shown: Mapping[str, str]) -> tuple[str, dict[str, Any]]:
        return shown["task.train"], {"task.train": shown["task.train"]}

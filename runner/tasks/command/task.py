"""What a command, a script and a function have in common. Imports torch only in a run process."""

import shutil
from abc import abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Literal, NoReturn

from pydantic import Field

from runner.analysis.errors import InputError
from runner.analysis.logs.choosing import NoScoreError, ReportedScore
from runner.analysis.logs.excerpts import blocks_of, excerpt
from runner.analysis.outputs.scored_items import packed, read_groups
from runner.analysis.report import task_notes
from runner.analysis.statistics.direction import usual_direction
from runner.cache.recording import unrecorded
from runner.cache.run_folder import ITEMS
from runner.changes import Variant
from runner.instrument.model_calls import Sample
from runner.modes import Mode
from runner.secrets import redact
from runner.settings import Text
from runner.store.files import write_whole
from runner.store.results import ITEM_FILES, OUTPUT, SCORED_ITEMS, Outcome, Status
from runner.tasks import revisions
from runner.tasks.command import soundness
from runner.tasks.command.details import observed, reports_in, with_observed
from runner.tasks.command.merging import merged, refuse_unreachable
from runner.tasks.command.run_setup import end_sampling, set_up_run
from runner.tasks.command.scores.by_item import (
    TOP1,
    ItemFiles,
    is_named_for,
    refuse_several_sets,
    top1_of,
    with_items,
    without_a_score,
)
from runner.tasks.command.scores.files import keep_since, note_before
from runner.tasks.command.scores.reported import scored
from runner.tasks.interface import KeySources, Needs, PairedRuns, Review, Run, Task

_RUNS_FOR_A_TREND = 2  # always the first, so that later runs cannot turn a verdict round
_READING = {
    "metric", "direction", "pattern", "score_file", "items", "item_score", "item_id", "item_weight",
    "item_label", "pick", "in_line", "statistic", "same_items",
}  # fmt: skip


class UsersTask(Task):
    imports = (*Task.imports, "runner.instrument.install")

    metric: Text | None
    direction: Literal["max", "min"] | None
    override_seed: bool = False
    gpus: Annotated[int, Field(ge=1)] | Literal["all"] | None = None
    items: Text | None = None
    item_score: Text | None = None
    item_id: Text | None = None
    item_weight: Text | None = None
    item_label: Text | None = None
    statistic: Text | None = None
    same_items: bool = True
    class_axis: int | Literal["none"] | None = None
    against: Text | None = None
    """The commit that the working tree is compared with."""
    checkout: bool = False
    """This arm runs that commit, and not the working tree."""
    own_command: bool = False
    """This arm runs the command of --against-command."""
    compile: bool = False

    @abstractmethod
    def start(self, run: Run, place: Callable[[str], str]) -> Outcome:
        """Run the user's code. `place` gives a path of the repository in this arm's copy of it."""

    @abstractmethod
    def score(self, outcome: Outcome, attachments: Path, output: str) -> ReportedScore:
        """Raises `InputError` if it cannot be read. `output` is all that the run printed."""

    @property
    def items_file(self) -> str | None:
        return None if self.items == TOP1 else self.items

    @property
    def axis_of_classes(self) -> int | str | None:
        return self.class_axis

    def check_mode(self, mode: Mode) -> None:
        if self.statistic and not self.items_file and self.name != "function":
            raise InputError("task.statistic scores a file of items. Name it with task.items.")
        if (self.items or self.statistic) and not mode.is_evaluation:
            raise InputError(
                "task.items is for a trained model, and a trial's evidence is its seeds. Use "
                "seedtrial evaluate, or leave it out."
            )

    def run(self, run: Run) -> list[Outcome]:
        return [self.start(run, self._set_up(run))]

    def written_files(self) -> dict[str, str | None]:
        """The patterns of those that the code writes for us, by the folder that keeps them."""
        return {ITEM_FILES: self.items_file}

    def watch_files(self, run: Run, filled: Callable[[str], str]) -> None:
        """Call it before the code starts, so that an older file is not taken for this run's."""
        assert run.shared
        with unrecorded():
            for folder, pattern in self.written_files().items():
                if pattern:
                    note_before(filled(pattern), run.shared.path / folder)

    def sample(self, run: Run, receive: Callable[[Sample], NoReturn]) -> None:
        if run.baseline and not self.shares_a_process_with(run.baseline.task):
            what = "is a git revision" if self.against else "has another command line"
            raise InputError(
                f"The variant {what}, so the two models live in different processes. The diff "
                "command can compare them."
            )

        try:
            self.start(run, self._set_up(run, receive))
        finally:
            end_sampling()
        assert run.shared
        refuse_unreachable(run.shared)
        raise InputError(f"The {self.name} never called a torch module with parameters.")

    def finish(self, run: Run, outcome: Outcome, output: str) -> Outcome:
        assert run.shared
        for folder in (name for name, pattern in self.written_files().items() if pattern):
            keep_since(run.shared.path / folder, run.folders[0] / folder)
        if groups := read_groups(run.shared.files(ITEMS)):
            write_whole(run.folders[0] / SCORED_ITEMS, packed(groups))
        whole = Outcome.model_validate(dict(outcome) | dict(merged(run.shared)))
        whole = with_observed(whole, is_evaluation=run.arm.mode.is_evaluation)
        return self._read(whole, run.folders[0], output)

    def explain_crash(self, run: Run, output: str) -> Outcome | None:
        assert run.shared
        refuse_unreachable(run.shared)
        errors = [report.error for report in reports_in(run.shared) if report.error]
        try:
            outcome = merged(run.shared)
        except InputError:  # a rank never came up
            outcome = None
        if outcome and observed(outcome).diverged:
            return self._read(outcome, run.folders[0], output)
        if errors and errors[0] not in output[-2000:]:  # a launcher's own traceback buries it
            return Outcome(
                status=Status.CRASHED, error=redact(f"{output[-3000:].rstrip()}\n{errors[0]}")
            )
        return None

    def reading(self) -> dict[str, str]:
        names = _READING & type(self).model_fields.keys()
        return {f"task.{name}": redact(str(getattr(self, name))) for name in sorted(names)}

    def reread(self, outcome: Outcome, attachments: Path) -> Outcome | None:
        if self.items_file and outcome.reading.get("task.items") != self.items_file:
            return None  # it was not kept
        if not self.items_file and outcome.reading.get("task.items") not in (None, "None", TOP1):
            shutil.rmtree(attachments / ITEM_FILES, ignore_errors=True)
        output = ""
        with suppress(FileNotFoundError), (attachments / OUTPUT).open(errors="replace") as file:
            output = excerpt(blocks_of(file), self.score_query)
        return self._read(outcome, attachments, output)

    def needs(self, variant: Variant) -> Needs:
        return Needs(
            whole_program=True,
            opening_seeds=soundness.OPENING_SEEDS,
            no_reuse=None if self.inputs else task_notes.UNDECLARED_DATA,
            gpus=0 if self.gpus == "all" else self.gpus or 1,
            compiles=self.compile,
            source=self.against
            if self.against and self.checkout
            else "the baseline's command"
            if self.own_command
            else "",
        )

    def shares_a_process_with(self, other: Task) -> bool:
        return other == self

    def cache_key(self, files: KeySources) -> dict[str, str]:
        if not self.against or self.checkout:
            return {}
        root = revisions.repository_root()
        changed = revisions.changed_files(self.against, root)
        if not (changed or files.earlier):
            raise InputError(
                f"The working tree is the same as {self.against[:12]}, so there is nothing to "
                "compare. Give --against the revision from before the change."
            )
        unseen = (name for name in changed if name.endswith((".sh", ".bash")))  # a shell reads them
        return {name: str(files.hashes.of(root / name)) for name in unseen}

    def review(self, runs: PairedRuns) -> Review:
        scored_runs = [r for r in runs.baseline + runs.variant if r.score is not None]
        metric = scored_runs[0].metric if scored_runs else self.metric or "score"
        lower_is_better, guess = self.direction_of(metric, runs.baseline)
        # The finest in each arm, since 0.9300 may be printed as 0.93; then the coarser arm's.
        precision = max(
            min((observed(r).precision for r in arm if r.score is not None), default=0)
            for arm in (runs.baseline, runs.variant)
        )
        totals = {observed(result).out_of for result in scored_runs}
        items = totals.pop() if len(totals) == 1 else None
        draws = next(filter(None, (observed(r).draws for r in runs.baseline + runs.variant)), None)
        variant = runs.arms[1].task
        assert isinstance(variant, UsersTask)
        if runs.arms[0].mode.is_evaluation:
            refusal = soundness.evaluation_refusal(runs, self.same_command(variant))
        else:
            refusal = soundness.refusal(runs, self._fixed_seed(), self.same_command(variant))
        return Review(
            metric=metric,
            lower_is_better=lower_is_better,
            guessed_direction=guess if scored_runs else None,
            precision=precision,
            step=items and 1 / items,
            test_items=items,
            same_start=not (self.against or self.own_command),
            top1=top1_of(scored_runs) if self.items == TOP1 and scored_runs else None,
            draws=draws,
            samples=any(observed(result).samples for result in runs.baseline + runs.variant),
            refusal=soundness.idle_runtime(runs) or soundness.compiles_otherwise(runs) or refusal,
            trains_alike=soundness.trains_alike(runs),
            packages=soundness.other_packages(runs),
            doubt=soundness.doubt(runs),
            caveats=self._caveats(runs, variant, metric, lower_is_better),
            warnings=list(soundness.warnings(runs)),
            coverage=soundness.coverage(runs),
            same_items=None if variant == self else variant.same_items,
            whole_set=self._item_files.for_statistic,
        )

    def direction_of(self, metric: str, baseline: Sequence[Outcome]) -> tuple[bool, str | None]:
        """Whether lower is better, and the grounds if that is only a guess."""
        label = next(filter(None, (observed(run).label for run in baseline)), None)
        if known := self.direction or usual_direction(metric) or usual_direction(label or ""):
            return known == "min", None
        trends = {_trend(run.score_curve) for run in baseline[:_RUNS_FOR_A_TREND]}
        trend = trends.pop() if len(trends) == 1 else None
        return trend == "falls", task_notes.grounds_for_direction(trend)

    def same_command(self, other: "UsersTask") -> bool:
        """Whether the two arms can differ only through the files that they read."""
        return False

    def _caveats(
        self, runs: PairedRuns, variant: "UsersTask", metric: str, lower: bool
    ) -> list[str]:
        if soundness.trains_alike(runs) and (skipped := soundness.new_lines_skipped(runs)):
            return [f"That says nothing of {skipped}."]
        if not lower and usual_direction(metric) == "max":
            return []  # an accuracy is not what a loss computes
        if variant.against or (
            variant != self and runs.arms[0].variant.rewrites == runs.arms[1].variant.rewrites
        ):
            return [task_notes.own_metric(metric)]
        if any(observed(result).rewrite_may_score for result in runs.variant):
            return [task_notes.rewrite_may_score(metric)]
        return []

    def _read(self, outcome: Outcome, attachments: Path, output: str) -> Outcome:
        outcome = outcome.model_copy(update={"reading": self.reading()})
        try:
            if observed(outcome).is_evaluation:
                return self.checked_direction(self._evaluated(outcome, attachments, output))
            return self.checked_direction(scored(outcome, self.score(outcome, attachments, output)))
        except InputError as error:
            if observed(outcome).diverged:
                return scored(outcome, ReportedScore(self.metric or "score", {}))
            unread = {"status": Status.CRASHED, "refused": True, "unread": True, "score": None}
            return outcome.model_copy(
                update=unread | {"error": redact(str(error)), "score_line": None}
            )

    def _evaluated(self, outcome: Outcome, attachments: Path, output: str) -> Outcome:
        """An evaluation's score may be its items' mean. Without either, it still has outputs."""
        items = self._item_files.read(attachments)
        is_named = any(getattr(self, name, None) for name in ("metric", "pattern", "score_file"))
        own = items and ReportedScore(items.name, {items.name: items.score})
        if own and self.statistic and not is_named:
            return with_items(scored(outcome, own), items)
        try:
            score = self.score(outcome, attachments, output)
        except NoScoreError:
            if own and (not self.metric or is_named_for(self.metric, own.metric)):
                score = own
            elif self.items or is_named:
                raise
            else:
                return without_a_score(outcome)
        if self.items == TOP1 and not score.out_of:
            refuse_several_sets(output)
        return with_items(scored(outcome, score), items)

    @property
    def _item_files(self) -> ItemFiles:
        names = self.item_score, self.item_id, self.item_weight, self.item_label
        return ItemFiles(self.items, self.metric, self.statistic, *names)

    def checked_direction(self, outcome: Outcome) -> Outcome:
        return outcome

    def _fixed_seed(self) -> str:
        return task_notes.fixed_seed(self.name, overridden=self.override_seed)

    def _set_up(
        self, run: Run, receive: Callable[[Sample], NoReturn] | None = None
    ) -> Callable[[str], str]:
        return set_up_run(
            run,
            against=self.against,
            checkout=self.checkout,
            override_seed=self.override_seed,
            class_axis=self.class_axis,
            fixed_seed=self._fixed_seed(),
            receive=receive,
            in_a_copy=run.lockstep is not None,
        )


def _trend(curve: Sequence[float]) -> str | None:
    part = max(len(curve) // 3, 1)
    change = sum(curve[-part:]) - sum(curve[:part])
    return None if not change else "falls" if change < 0 else "rises"

"""What a command, a script and a function have in common. Imports torch only in a run process."""

import os
import sysconfig
from abc import abstractmethod
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated, ClassVar, Literal, NoReturn

from pydantic import Field

from runner.analysis.errors import InputError
from runner.analysis.statistics.direction import usual_direction
from runner.cache.recording import ReadRecorder, unrecorded
from runner.cache.written import made_by_runs
from runner.changes import Variant
from runner.secrets import redact
from runner.settings import Text
from runner.store.results import Outcome, Status
from runner.tasks import revisions
from runner.tasks.command import soundness
from runner.tasks.command.details import observed, reports_in
from runner.tasks.command.direction import direction_of
from runner.tasks.command.inside import ranks
from runner.tasks.command.inside.joining import Joining, invite, join
from runner.tasks.command.inside.orders import Orders, Sources
from runner.tasks.command.inside.redirecting import moved
from runner.tasks.command.leftovers import wait_for_ranks
from runner.tasks.command.merging import merged, refuse_unreachable
from runner.tasks.command.scores.found import ReportedScore, scored
from runner.tasks.interface import (
    KeySources,
    Needs,
    PairedRuns,
    Review,
    Run,
    Sample,
    Task,
)


class UsersTask(Task):
    imports = (*Task.imports, "runner.tasks.command.inside.hooks", "runner.tasks.command.programs")
    how_to_pass_the_seed: ClassVar[str]

    metric: Text | None
    direction: Literal["max", "min"] | None
    override_seed: bool = False
    gpus: Annotated[int, Field(ge=1)] | Literal["all"] | None = None
    against: Text | None = None
    """The commit that the working tree is compared with."""
    checkout: bool = False
    """This arm runs that commit, and not the working tree."""

    @abstractmethod
    def start(self, run: Run, place: Callable[[str], str]) -> Outcome:
        """Run the user's code. `place` gives a path of the repository in this arm's copy of it."""

    @abstractmethod
    def score(self, outcome: Outcome, attachments: Path, output: str | None) -> ReportedScore:
        """Raises `InputError` if it cannot be read. The `output` is given while it is at hand."""

    def run(self, run: Run) -> list[Outcome]:
        return [self.start(run, self._take_over(run))]

    def sample(self, run: Run, receive: Callable[[Sample], NoReturn]) -> None:
        if run.baseline and not self.shares_a_process_with(run.baseline.task):
            what = "is a git revision" if self.against else "changes the script's args"
            raise InputError(
                f"The variant {what}, so the two models live in different processes. The diff "
                "command can compare them."
            )
        from runner.tasks.command.inside.sampling import Sampler

        try:
            self.start(run, self._take_over(run, receive))
        finally:
            Sampler.code_ended()
        assert run.shared
        refuse_unreachable(run.shared)
        raise InputError(f"The {self.name} never called a torch module with parameters.")

    def finish(self, run: Run, outcome: Outcome, output: str) -> Outcome:
        assert run.shared
        whole = Outcome.model_validate(dict(outcome) | dict(merged(run.shared)))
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
        names = {"metric", "direction", "pattern", "score_file"} & type(self).model_fields.keys()
        return {f"task.{name}": redact(str(getattr(self, name))) for name in sorted(names)}

    def reread(self, outcome: Outcome, attachments: Path) -> Outcome | None:
        return self._read(outcome, attachments, None)

    def needs(self, variant: Variant) -> Needs:
        undeclared = "its data is not declared; name it with task.inputs, and runs are reused"
        return Needs(
            whole_program=True,
            opening_seeds=soundness.OPENING_SEEDS,
            no_reuse=None if self.inputs else undeclared,
            gpus=0 if self.gpus == "all" else self.gpus or 1,
            source=self.against if self.against and self.checkout else "",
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
        scored_runs = [r for r in runs.baseline + runs.variant if r.status is Status.FINISHED]
        metric = scored_runs[0].metric if scored_runs else self.metric or "score"
        direction = direction_of(self.direction, metric, runs.baseline)
        # The finest in each arm, since 0.9300 may be printed as 0.93; then the coarser arm's.
        precision = max(
            min((observed(r).precision for r in arm if r.score is not None), default=0)
            for arm in (runs.baseline, runs.variant)
        )
        totals = {observed(result).out_of for result in scored_runs}
        items = totals.pop() if len(totals) == 1 else None
        variant = runs.arms[1].task
        assert isinstance(variant, UsersTask)
        return Review(
            metric=metric,
            lower_is_better=direction.lower_is_better,
            guessed_direction=direction.guessed if scored_runs else None,
            precision=precision,
            step=items and 1 / items,
            test_items=items,
            same_start=not self.against,
            refusal=soundness.refusal(runs, self._fixed_seed(), self.same_command(variant)),
            doubt=soundness.doubt(runs),
            caveats=self._caveats(runs, variant, metric, direction.lower_is_better),
            warnings=list(soundness.warnings(runs)),
        )

    def same_command(self, other: "UsersTask") -> bool:
        """Whether the two arms can differ only through the files that they read."""
        return False

    def _caveats(
        self, runs: PairedRuns, variant: "UsersTask", metric: str, lower: bool
    ) -> list[str]:
        if not lower and usual_direction(metric) == "max":
            return []  # an accuracy is not what a loss computes
        if variant.against or (
            variant != self and runs.arms[0].variant.rewrites == runs.arms[1].variant.rewrites
        ):
            return [
                f"Each arm computed its own {metric}, so this holds only if the change leaves "
                "that computation alone."
            ]
        if any(observed(result).rewrite_may_score for result in runs.variant):
            return [
                f"The rewrite itself may have computed {metric}, so check it by another metric."
            ]
        return []

    def _read(self, outcome: Outcome, attachments: Path, output: str | None) -> Outcome:
        outcome = outcome.model_copy(update={"reading": self.reading()})
        try:
            return self.checked_direction(scored(outcome, self.score(outcome, attachments, output)))
        except InputError as error:
            if observed(outcome).diverged:
                return scored(outcome, ReportedScore(self.metric or "score", {}))
            unread = {"status": Status.CRASHED, "refused": True, "unread": True, "score": None}
            return outcome.model_copy(
                update=unread | {"error": redact(str(error)), "score_line": None}
            )

    def checked_direction(self, outcome: Outcome) -> Outcome:
        return outcome

    def _fixed_seed(self) -> str:
        advice = (
            "It has generators of its own, which task.override_seed leaves alone."
            if self.override_seed
            else "Or add task.override_seed=true, which mixes its seeds with the run's."
        )
        return (
            f"The {self.name} fixes its own seed: two seeds began from the same weights and "
            f"batches, or gave the very same result. {self.how_to_pass_the_seed} {advice}"
        )

    def _take_over(
        self, run: Run, receive: Callable[[Sample], NoReturn] | None = None
    ) -> Callable[[str], str]:
        """Make this process, and all that it starts, part of the run."""
        assert run.shared and run.end and ReadRecorder.current
        with unrecorded():
            sources = self._enter_sources(run)
        places = (sources.other, sources.own) if sources and sources.other else None
        orders = Orders(
            rewrites=run.arm.variant.rewrites,
            seed=run.seeds[0],
            folder=run.shared,
            end=run.end,
            cwd=os.getcwd(),
            override_seed=self.override_seed,
            is_first=run.first,
            compare_with=run.compare_with,
            fixed_seed=self._fixed_seed(),
            sources=sources,
            receive=receive,
            follow=run.follow,
            shadow=run.shadow,
        )
        joining = Joining(run.seeds[0], self.override_seed, sysconfig.get_path("purelib"), places)
        ranks.prepare_environment()
        invite(run.shared, joining, orders)
        ReadRecorder.current.at_exit.append(partial(wait_for_ranks, run.shared, os.getpid()))
        join(run.shared, joining)
        return (lambda path: moved(path, *places)) if places else str

    def _enter_sources(self, run: Run) -> Sources | None:
        if not self.against:
            return None
        assert run.shared
        root = revisions.repository_root()
        changed = tuple(revisions.changed_files(self.against, root))
        if not self.checkout:
            return Sources(str(root), None, changed)
        left_out = made_by_runs(run.results) - set(map(os.path.realpath, self.input_globs))
        left_out.add(os.path.realpath(run.results))
        copy = revisions.check_out(self.against, root, run.shared.copies, left_out)
        here = copy / Path.cwd().relative_to(root)
        here.mkdir(parents=True, exist_ok=True)
        os.chdir(here)
        os.environ["PWD"] = str(here)
        for name in {"PYTHONPATH", "PATH"} & os.environ.keys():
            paths = (moved(p, str(root), str(copy)) for p in os.environ[name].split(os.pathsep))
            os.environ[name] = os.pathsep.join(paths)
        return Sources(str(copy), str(root), changed, tuple(revisions.untracked_settings(root)))

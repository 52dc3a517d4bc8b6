"""What `diff`, `ops` and `blame` ask of a task's sample, and the last two's answers.

The driver makes a question, and a run process calls it. Only that imports torch. It may be in
another Python, so this file needs only the standard library.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from runner.analysis.coverage import Coverage
from runner.analysis.errors import InputError
from runner.analysis.numerics.difference import Difference, Layer, after_comma
from runner.analysis.numerics.target import Target
from runner.inspection.every_rank import RankQuestion
from runner.inspection.folder_report import FolderReport
from runner.instrument.model_calls import Sample
from runner.rewriting.catalogue import Catalogue, catalogue
from runner.rewriting.rewrite import Rewrite
from runner.runtimes.spec import RuntimeSpec

if TYPE_CHECKING:
    from runner.rewriting.swaps import Swaps
    from runner.tasks.interface import Arm

Places = dict[str, int]
"""How often an op comes from each module."""
Rewrites = tuple[Rewrite, ...]


@dataclass(frozen=True)
class Offender:
    """An op that the target cannot run, with the variants that would remove all or some of it."""

    op: str
    modules: Places
    at_the_price_of: dict[str, list[str]]
    """The other offenders that each such variant would bring."""
    removed_by: list[str]
    reduced_by: list[str]


@dataclass(frozen=True)
class OpsReport:
    ops: dict[str, dict[str, Places]]
    """Under baseline and variant."""
    added: dict[str, Places]
    removed: dict[str, Places]
    unsupported: list[Offender] | None
    ranks: int
    coverage: Coverage


@dataclass(frozen=True)
class SiteEffect:
    place: str
    rewrite: str
    effect: float | None
    """The outputs' relative error with this site alone. None if they break, or are not finite."""
    calls: int
    group: int = 1
    """How many sites were switched on together to measure that."""
    node: str | None = None
    """In a file, where `rewrite` is the node's op."""
    cause: str | None = None


@dataclass(frozen=True)
class FloatStep:
    """What is left of a quantized model's error, with these nodes in float too."""

    nodes: list[str]
    place: str
    error: float | None
    predictions_changed: float | None


@dataclass(frozen=True)
class RewriteEffect:
    rewrite: str
    effect: float | None


@dataclass(frozen=True)
class ErrorLeft:
    """On all the captured items."""

    error: float | None
    predictions_changed: float | None


@dataclass(frozen=True)
class Blame:
    finding: str
    items: int
    tolerance: float
    sites: list[SiteEffect]
    rewrites: list[RewriteEffect]
    remove: list[SiteEffect]
    together: list[SiteEffect]
    """Sites that do little alone, and any one of which is enough to remove."""
    before: ErrorLeft
    after: ErrorLeft
    repaired: tuple[Rewrite, ...]
    trains: bool
    notes: list[str]
    coverage: Coverage
    layers: tuple[Layer, ...] = ()
    keep_float: tuple[str, ...] = ()
    """The names of a quantized model's nodes in `remove`."""
    steps: tuple[FloatStep, ...] = ()
    repaired_runtime: dict[str, Any] | None = None
    """The variant file that has those in float."""


@dataclass(frozen=True, kw_only=True)
class InARuntime:
    """A question on a variant that may name a runtime. It is calibrated before it is asked."""

    runtime: RuntimeSpec | None = None


@dataclass(frozen=True)
class DiffOptions:
    modes: tuple[str, ...] | None = None
    """By default, those that the code uses."""
    fixed_shapes: bool = False
    brief: bool = False
    """For a trial's report: no times, and no shapes that the model does not see."""


@dataclass(frozen=True)
class DiffQuestion(InARuntime, RankQuestion[Difference]):
    baseline: Rewrites
    variant: Rewrites
    options: DiffOptions
    also_changes: tuple[str, ...]
    trains: bool

    @classmethod
    def of(cls, baseline: "Arm", variant: "Arm", options: DiffOptions) -> "DiffQuestion":
        trains = variant.mode.trains_variant
        if not trains:
            options = replace(options, modes=options.modes or ("eval",))
        old, new = baseline.settings(), variant.settings()
        own = ("name", "rewrites", *(key.name for key in fields(RuntimeSpec)[1:]))
        changed = tuple(
            key
            for key in old | new
            if old.get(key) != new.get(key)
            and not key.startswith(tuple(f"variant.{name}" for name in own))
        )
        return cls(baseline.variant.rewrites, variant.variant.rewrites, options, changed, trains)

    def in_its_runtime(self, baseline: "Arm", variant: "Arm") -> "DiffQuestion":
        """If all that the variant changes is to run the model outside torch, with any rewrites."""
        runtime, only = variant.variant.runtime, self.also_changes == ("variant.runtime",)
        if not (runtime and only) or runtime.in_torch or baseline.variant.runtime:
            return self
        runtime.files()  # it raises if they cannot be read
        return replace(self, runtime=runtime.spec(), also_changes=())

    def __call__(self, sample: Sample) -> Difference:
        if self.runtime:
            from runner.inspection.runtime_diff import runtime_diff

            return runtime_diff(sample, self)
        from runner.inspection.variant_diff import variant_diff

        return variant_diff(sample, self)

    def worst(self, answers: Mapping[int, Difference], ranks: Coverage) -> Difference:
        return worst_rank(answers).covering(ranks)

    def shadow(self, report: FolderReport, *, look_up: bool = True) -> "Swaps":
        from runner.inspection.whole_run import Shadow

        return Shadow(self, report, look_up=look_up)


def worst_rank(answers: Mapping[int, Difference]) -> Difference:
    def badness(rank: int) -> tuple[int, int]:
        run = answers[rank].whole_run
        return answers[rank].kind.rank, run.steps_apart if run else 0

    found = answers[rank := max(answers, key=badness)]
    if len(answers) > 1 and not found.within("rounding"):
        found = replace(found, cause=f"On rank {rank}, {after_comma(found.cause)}")
    return found.covering(Coverage(unseen=sum((one.unseen for one in answers.values()), ())))


@dataclass(frozen=True)
class BlameQuestion(InARuntime, RankQuestion[Blame]):
    baseline: Rewrites
    rewrites: Rewrites
    """Those that the variant adds. With a runtime, all that it has."""
    items: int
    tolerance: float | None
    max_changed: float | None = None
    class_axis: int | str | None = None
    repaired_file: Path | None = None
    """Where to write the user's quantized file, with some nodes in float."""

    @classmethod
    def of(
        cls, baseline: "Arm", variant: "Arm", items: int, tolerance: float | None
    ) -> "BlameQuestion":
        old, new = baseline.variant.rewrites, variant.variant.rewrites
        diff = DiffQuestion.of(baseline, variant, DiffOptions()).in_its_runtime(baseline, variant)
        if diff.runtime:
            return cls(
                old, new, items, tolerance, None, variant.task.axis_of_classes, runtime=diff.runtime
            )
        others = diff.also_changes
        if others or not set(old) < set(new):
            what = (
                f"changes {others[0]}" if others else "does not just add rewrites to the baseline's"
            )
            raise InputError(
                f"blame ranks rewrites or nodes, and variant={variant.variant.name} {what}. "
                "seedtrial evaluate gives the error by layer."
            )
        return cls(old, tuple(rewrite for rewrite in new if rewrite not in old), items, tolerance)

    def __call__(self, sample: Sample) -> Blame:
        if self.runtime:
            from runner.inspection.runtime_blame import runtime_blame

            return runtime_blame(sample, self)
        from runner.inspection.variant_blame import variant_blame

        return variant_blame(sample, self)

    def worst(self, answers: Mapping[int, Blame], ranks: Coverage) -> Blame:
        errors = {
            n: math.inf if a.before.error is None else a.before.error for n, a in answers.items()
        }
        found = answers[rank := max(errors, key=errors.__getitem__)]
        finding = f"On rank {rank}, where the outputs moved most: {found.finding}"
        return replace(found, finding=finding, coverage=found.coverage + ranks)


@dataclass(frozen=True)
class OpsQuestion(RankQuestion[OpsReport]):
    baseline: Rewrites
    variant: Rewrites
    target: Target | None
    remedies: Mapping[str, Rewrites]
    """The variants to try against ops that the target lacks."""
    catalogue: Catalogue = field(default_factory=catalogue)

    def __call__(self, sample: Sample) -> OpsReport:
        from runner.inspection.variant_ops import variant_ops

        return variant_ops(sample, self)

    def worst(self, answers: Mapping[int, OpsReport], ranks: Coverage) -> OpsReport:
        """The first rank's ops, and all that the target cannot run on any."""
        found = next(iter(answers.values()))
        offenders = {
            o.op: o for own in reversed([*answers.values()]) for o in own.unsupported or ()
        }
        unsupported = None if found.unsupported is None else list(offenders.values())
        return replace(found, unsupported=unsupported, coverage=found.coverage + ranks)

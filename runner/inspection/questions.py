"""What `diff`, `ops` and `blame` ask of a task's sample, and the last two's answers.

The driver makes a question, and a run process calls it. Only that imports torch. It may be in
another Python, so this file needs only the standard library.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

from runner.analysis.errors import InputError
from runner.analysis.numerics.difference import Difference
from runner.analysis.numerics.target import Target
from runner.analysis.numerics.wording import OTHER_CODE
from runner.inspection.folder_report import FolderReport
from runner.instrument.model_calls import Sample
from runner.rewriting.catalogue import Catalogue, catalogue
from runner.rewriting.rewrite import Rewrite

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
    not_covered: list[str]


@dataclass(frozen=True)
class SiteEffect:
    place: str
    rewrite: str
    effect: float | None
    """The outputs' relative error with this site alone. None if they break, or are not finite."""
    calls: int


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
    not_covered: list[str]


@dataclass(frozen=True)
class DiffOptions:
    modes: tuple[str, ...] | None = None
    """By default, those that the code uses."""
    fixed_shapes: bool = False
    brief: bool = False
    """For a trial's report: no times, and no shapes that the model does not see."""


@dataclass(frozen=True)
class DiffQuestion:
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
        changed = tuple(
            OTHER_CODE if key == "task.checkout" else key
            for key in old | new
            if old.get(key) != new.get(key)
            and not key.startswith(
                ("variant.name", "variant.rewrites", "variant.file", "variant.opt")
            )
        )
        return cls(baseline.variant.rewrites, variant.variant.rewrites, options, changed, trains)

    def __call__(self, sample: Sample) -> Difference:
        from runner.inspection.variant_diff import variant_diff

        return variant_diff(sample, self)

    def record(self, path: Path, sample: Sample) -> None:
        """In the baseline's process, where the arms cannot share one."""
        from runner.inspection.two_processes import record

        record(sample, self, path)

    def against(self, path: Path, sample: Sample) -> Difference:
        from runner.inspection.two_processes import against

        return against(sample, self, path)

    def shadow(self, report: FolderReport, *, look_up: bool = True) -> "Swaps":
        from runner.inspection.whole_run import Shadow

        return Shadow(self, report, look_up=look_up)


@dataclass(frozen=True)
class BlameQuestion:
    baseline: Rewrites
    rewrites: Rewrites
    """Those that the variant adds."""
    items: int
    tolerance: float | None

    @classmethod
    def of(
        cls, baseline: "Arm", variant: "Arm", items: int, tolerance: float | None
    ) -> "BlameQuestion":
        old, new = baseline.variant.rewrites, variant.variant.rewrites
        others = DiffQuestion.of(baseline, variant, DiffOptions()).also_changes
        if others or not set(old) < set(new):
            what = (
                f"changes {others[0]}" if others else "does not just add rewrites to the baseline's"
            )
            raise InputError(
                f"blame ranks rewrites, and variant={variant.variant.name} {what}. seedtrial "
                "evaluate gives the error by layer."
            )
        return cls(old, tuple(rewrite for rewrite in new if rewrite not in old), items, tolerance)

    def __call__(self, sample: Sample) -> Blame:
        from runner.inspection.variant_blame import variant_blame

        return variant_blame(sample, self)


@dataclass(frozen=True)
class OpsQuestion:
    baseline: Rewrites
    variant: Rewrites
    target: Target | None
    remedies: Mapping[str, Rewrites]
    """The variants to try against ops that the target lacks."""
    catalogue: Catalogue = field(default_factory=catalogue)

    def __call__(self, sample: Sample) -> OpsReport:
        from runner.inspection.variant_ops import variant_ops

        return variant_ops(sample, self)


def only_rank_0(ranks: int) -> str:
    """For the headline of an answer about a run of several processes."""
    return f"Only rank 0 of {ranks} was compared"


def other_ranks(ranks: int) -> list[str]:
    """For its `not_covered`."""
    return [f"every rank but rank 0, of {ranks}"] if ranks > 1 else []

"""What can be asked of a task's sample. Imports torch only when asked, in a run process."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn, Protocol

from runner.analysis.errors import InputError
from runner.analysis.numerics.account import OTHER_CODE
from runner.analysis.numerics.difference import Difference
from runner.analysis.numerics.target import Target
from runner.inspection.blame_report import Blame
from runner.inspection.ops_report import OpsReport
from runner.instrument.model_calls import Sample
from runner.rewriting.rewrite import Rewrite
from runner.tasks.interface import Arm

if TYPE_CHECKING:
    from runner.rewriting.swaps import Swaps

Rewrites = tuple[Rewrite, ...]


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
    def of(cls, baseline: Arm, variant: Arm, options: DiffOptions) -> "DiffQuestion":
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

    def shadow(self, report: "Report", *, look_up: bool = True) -> "Swaps":
        from runner.inspection.whole_run import Shadow

        return Shadow(self, report, look_up=look_up)


class Report(Protocol):
    """How a process of a whole run speaks to the command that started it."""

    def say(self, line: str) -> None: ...

    def found(self, difference: Difference) -> None: ...

    def refuse(self, error: InputError) -> NoReturn: ...


@dataclass(frozen=True)
class BlameQuestion:
    baseline: Rewrites
    rewrites: Rewrites
    """Those that the variant adds."""
    items: int
    tolerance: float | None

    @classmethod
    def of(
        cls, baseline: Arm, variant: Arm, items: int, tolerance: float | None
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

    def __call__(self, sample: Sample) -> OpsReport:
        from runner.inspection.variant_ops import variant_ops

        return variant_ops(sample, self)

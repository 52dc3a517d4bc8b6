"""What can be asked of a task's sample. Imports torch only when asked, in a run process."""

from collections.abc import Mapping
from dataclasses import dataclass

from runner.analysis.numerics.difference import Difference
from runner.analysis.numerics.target import Target
from runner.inspection.ops_report import OpsReport
from runner.rewriting.rewrite import Rewrite
from runner.tasks.interface import Arm, Sample

Rewrites = tuple[Rewrite, ...]


@dataclass(frozen=True)
class DiffQuestion:
    baseline: Rewrites
    variant: Rewrites
    modes: tuple[str, ...]

    @classmethod
    def of(cls, baseline: Arm, variant: Arm) -> "DiffQuestion":
        modes = ("train", "eval") if variant.mode.trains_variant else ("eval",)
        return cls(baseline.variant.rewrites, variant.variant.rewrites, modes)

    def __call__(self, sample: Sample) -> Difference:
        from runner.inspection.variant_diff import variant_diff

        return variant_diff(sample, self.baseline, self.variant, self.modes)


@dataclass(frozen=True)
class OpsQuestion:
    baseline: Rewrites
    variant: Rewrites
    target: Target | None
    remedies: Mapping[str, Rewrites]
    """The variants to try against ops that the target lacks."""

    def __call__(self, sample: Sample) -> OpsReport:
        from runner.inspection.variant_ops import variant_ops

        return variant_ops(sample, self.baseline, self.variant, self.target, self.remedies)

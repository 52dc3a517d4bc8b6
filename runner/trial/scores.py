"""A pair's results, as the scores that the statistics take."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from runner.analysis.statistics.direction import lower_is_usually_better
from runner.analysis.statistics.rule import Floats
from runner.config.schema import ExternalTask
from runner.record.results import Result
from runner.trial.ledger import Ledger
from runner.trial.pairs import KeyedPair


@dataclass(frozen=True)
class Scores:
    """The results of the seeds on which both arms have one."""

    pair: KeyedPair
    baseline: list[Result]
    variant: list[Result]
    missing_runs: int

    @classmethod
    def of(cls, pair: KeyedPair, ledger: Ledger, seeds: Sequence[int]) -> "Scores":
        found = [(ledger.get(pair.baseline, s), ledger.get(pair.variant, s)) for s in seeds]
        both = [(old, new) for old, new in found if old and new]
        missing = sum(result is None for seed in found for result in seed)
        return cls(pair, [old for old, _ in both], [new for _, new in both], missing)

    @property
    def arrays(self) -> tuple[Floats, Floats]:
        """NaN is a run that diverged."""
        baseline, variant = (
            np.array([math.nan if result.score is None else result.score for result in arm])
            for arm in (self.baseline, self.variant)
        )
        return baseline, variant

    @property
    def metric(self) -> str:
        return (
            self.baseline[0].metric
            if self.baseline
            else self.pair.baseline.arm.task.metric or "score"
        )

    @property
    def lower_is_better(self) -> bool:
        task = self.pair.baseline.arm.task
        if not isinstance(task, ExternalTask):
            return False
        if task.direction:
            return task.direction == "min"
        return lower_is_usually_better(self.label)

    @property
    def label(self) -> str:
        """What the score is called: by the user, or else in the script's output."""
        seen = self.baseline[0].observed if self.baseline else None
        return seen.label if seen and seen.label and self.metric == "score" else self.metric

    @property
    def step(self) -> float | None:
        return self.baseline[0].step if self.baseline else None

    @property
    def precision(self) -> float:
        """The finest in each arm, since 0.9300 may be printed as 0.93; then the coarser arm's."""
        return max(
            min(
                (r.observed.precision for r in arm if r.observed and r.score is not None), default=0
            )
            for arm in (self.baseline, self.variant)
        )

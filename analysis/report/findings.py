"""All that a report shows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any, NamedTuple

from ..numerics.difference import Difference
from ..statistics.comparison import Comparison, Requirement
from ..statistics.design import Design
from ..statistics.rows import Floats
from .example import Example
from .next_step import NextStep

FORMAT = 1
MAX_PLOTTED = 40  # a comparison's plots take half a second
Curve = Sequence[tuple[int, float]]


@dataclass(frozen=True)
class Cost:
    """Of one run of an arm: the median of the times, and the largest of the peaks."""

    seconds: float
    overhead_seconds: float | None = None
    """The estimated part of those that seedtrial's watching and swapping took."""
    peak_bytes: int | None = None
    peak_gpu_bytes: int | None = None


@dataclass(frozen=True)
class Evidence:
    """A comparison, and what lies behind it."""

    comparison: Comparison
    design: Design
    seeds: Sequence[str]
    """Empty where the scores are not paired."""
    baseline: Floats
    variant: Floats
    curves: tuple[Sequence[Curve], Sequence[Curve]] = ((), ())
    score_curves: tuple[Sequence[Sequence[float]], Sequence[Sequence[float]]] = ((), ())
    """The metric each time that a run reported it."""
    costs: tuple[Cost, Cost] | None = None
    examples: Sequence[Example] = ()
    fired: Mapping[str, Mapping[str, int]] = field(default_factory=dict)
    diff: Difference | None = None
    why_no_diff: str | None = None


class ScoreRow(NamedTuple):
    task: str
    variant: str
    seed: str
    status: str
    score: float | None
    metric: str
    lower_is_better: bool
    swept: Mapping[str, Any] = MappingProxyType({})
    max_seeds: int | None = None
    """The seeds planned, in a trial that could stop early."""
    metrics: Mapping[str, float] = MappingProxyType({})


@dataclass(frozen=True)
class FailedRun:
    task: str
    variant: str
    seed: int
    status: str
    error: str


@dataclass(frozen=True)
class Findings:
    evidence: Sequence[Evidence]
    rows: Sequence[ScoreRow]
    command: str
    trial: str | None = None
    trained: int = 0
    reused: int = 0
    failures: Sequence[FailedRun] = ()
    environment: Mapping[str, str] = field(default_factory=dict)
    reading: Sequence[str] = ()
    """How the user's own table was understood."""
    refused: Mapping[str, str] = field(default_factory=dict)
    """Why each variant that has no verdict has none."""
    troubled: bool = False
    """A run crashed, an input was edited or the trial was cut short, even if no gap shows it."""
    next_steps: Sequence[NextStep] = ()

    @property
    def comparisons(self) -> list[Comparison]:
        return [evidence.comparison for evidence in self.evidence]

    @property
    def partial(self) -> bool:
        return any(comparison.missing_runs for comparison in self.comparisons)

    def meets(self, requirement: Requirement | None, max_changed: float | None = None) -> bool:
        if self.refused:
            return False
        if max_changed is not None and not all(
            c.changes_at_most(max_changed) for c in self.comparisons
        ):
            return False
        return requirement is None or all(c.meets(requirement) for c in self.comparisons)

    def to_dict(self) -> dict[str, Any]:
        """What `verdict.json` holds."""
        return {
            "format": FORMAT,
            "trial": self.trial,
            "command": self.command,
            "partial": self.partial,
            "runs": {"trained": self.trained, "reused": self.reused},
            "comparisons": [
                evidence.comparison.to_dict()
                | {"fired": evidence.fired, "diff": _brief(evidence.diff)}
                for evidence in self.evidence
            ],
            "costs": [_costs(evidence.costs) for evidence in self.evidence],
            "failures": [vars(failure) for failure in self.failures],
            "refused": self.refused,
            "environment": self.environment,
            "reading": self.reading,
            "next_steps": [step.to_dict() for step in self.next_steps],
        }


def _costs(costs: tuple[Cost, Cost] | None) -> dict[str, Any] | None:
    return {"baseline": vars(costs[0]), "variant": vars(costs[1])} if costs else None


def _brief(diff: Difference | None) -> dict[str, Any] | None:
    if not diff:
        return None
    in_lockstep = () if diff.steps_compared is None else ("steps_compared", "differences")
    return {name: diff.to_dict()[name] for name in ("class", "cause", *in_lockstep)}

"""The result of comparing a variant with a baseline."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, Literal

import numpy as np

from ..coverage import Coverage
from ..outputs import wording as output_wording
from ..outputs.changes import OutputChanges
from ..tensors.distances import finite
from . import wording
from .design import Design
from .rows import Floats

Requirement = Literal["equivalent", "not_worse"]
ONE_SET = "comparison of the gap with the margin"


class Verdict(str, Enum):
    WORSE = "worse"
    BETTER = "better"
    EQUIVALENT = "equivalent"
    INCONCLUSIVE = "inconclusive"

    def __str__(self) -> str:
        return self.value

    @classmethod
    def first_of(cls, worse: object, better: object, equivalent: object) -> "Verdict":
        """The first that holds."""
        found = zip(cls, (worse, better, equivalent, True), strict=True)
        return next(verdict for verdict, holds in found if holds)


@dataclass(frozen=True)
class Labels:
    """What a comparison is about."""

    baseline: str = "baseline"
    variant: str = "variant"
    metric: str = "score"
    task: str | None = None
    subject: str | None = None
    """Completes "On ...": for example "the small UNet and synthetic data"."""
    settings: Mapping[str, Any] = field(default_factory=dict)
    swept: tuple[str, ...] = ()
    """The settings that differ between the trial's comparisons."""
    unit: str = "seed"
    """The word for the design's unit. Like all of these it is only shown, and decides nothing."""
    title: str | None = None
    """Such as "new.py against old.py", where the names above would say less."""


@dataclass(frozen=True)
class ArmSummary:
    runs: int
    mean: float | None
    sd: float | None
    diverged: int
    collapsed: int

    @classmethod
    def of(cls, scores: Floats, collapsed: int = 0) -> "ArmSummary":
        ended = scores[np.isfinite(scores)]
        with np.errstate(over="ignore", invalid="ignore"):
            return cls(
                runs=len(scores),
                mean=finite(ended.mean()) if len(ended) else None,
                sd=finite(ended.std(ddof=1)) if len(ended) > 1 else None,
                diverged=len(scores) - len(ended),
                collapsed=collapsed,
            )


@dataclass(frozen=True)
class ItemChanges:
    """How many test items the arms score differently."""

    changed: int
    lost: int | None = None
    """This and `gained` are counted where each item is right or wrong."""
    gained: int | None = None
    inferred: bool = False
    """Without labels: these are the most that the scores and the changed predictions allow."""


@dataclass(frozen=True)
class Support:
    """Figures that are shown beside the verdict and decide nothing."""

    wilcoxon_pvalue: float | None = None
    """The signed-rank test when paired, else the rank-sum test."""
    permutation_pvalue: float | None = None
    probability_higher: float | None = None
    """P(variant > baseline), with ties counted half."""
    correlation: float | None = None
    skew: float | None = None


@dataclass(frozen=True)
class Comparison:
    """A verdict with its evidence. Prints as a sentence.

    `gap` and every interval are variant minus baseline in the metric's own units, whichever
    direction is better. A figure that the scores cannot give is None.
    """

    labels: Labels
    verdict: Verdict
    beyond_noise: bool
    not_worse: bool
    """A loss as large as the margin is ruled out, and no guard objects."""
    gap: float | None
    interval: tuple[float, float] | None
    confidence_level: float
    margin: float | None
    margin_is_default: bool
    pvalue: float | None
    pvalue_threshold: float
    """What `pvalue` must be below for a real gap: alpha, shared among comparisons and looks."""
    seeds: int
    paired: bool
    lower_is_better: bool
    method: str
    guards: tuple[str, ...]
    baseline_scores: ArmSummary
    variant_scores: ArmSummary
    support: Support
    identical: bool = False
    """The arms have the same score on every seed or item, but for its last bits."""
    items: ItemChanges | None = None
    """Present where the unit is the test item. `seeds` and `seeds_needed` then count items."""
    margin_interval: tuple[float, float] | None = None
    """Over test items: `interval` with room for rare items, which must clear the margin."""
    step: float | None = None
    test_items: int | None = None
    seeds_needed: int | None = None
    interval_without_collapses: tuple[float, float] | None = None
    anytime_interval: tuple[float, float] | None = None
    stopped_early: bool = False
    planned_seeds: int | None = None
    """In a trial that may stop early."""
    missing_runs: int = 0
    predictions_changed: float | None = None
    """The share of predictions that the rewrite changed, where both arms had the same weights."""
    outputs: OutputChanges | None = None
    """How the models' outputs differ, in an evaluation."""
    guessed_direction: str | None = None
    """The grounds, where `lower_is_better` is only a guess."""
    caveats: tuple[str, ...] = ()
    """Sentences that the verdict must never be read without."""
    warnings: tuple[str, ...] = ()
    packages: Mapping[str, tuple[str, str]] = field(default_factory=dict)
    """The baseline's and the variant's version of each loaded package in which they differ."""
    coverage: Coverage = field(default_factory=Coverage)
    """Beyond the scores themselves, which `to_dict` adds."""

    @classmethod
    def undecided(
        cls, design: Design, labels: Labels, method: str, seeds: int, arms: Sequence[ArmSummary]
    ) -> "Comparison":
        """What is known before a rule has decided anything."""
        old, new = arms
        return cls(
            labels=dataclasses.replace(labels, unit=design.unit.value),
            verdict=Verdict.INCONCLUSIVE,
            beyond_noise=False,
            not_worse=False,
            gap=None if old.mean is None or new.mean is None else finite(new.mean - old.mean),
            interval=None,
            confidence_level=1 - design.alpha / design.comparisons,
            margin=design.margin,
            margin_is_default=design.margin is None,
            pvalue=None,
            pvalue_threshold=design.level,
            seeds=seeds,
            paired=design.paired,
            lower_is_better=design.lower_is_better,
            method=method,
            guards=(),
            baseline_scores=old,
            variant_scores=new,
            support=Support(),
            missing_runs=design.missing_runs,
        )

    def warned(self, *warnings: str) -> "Comparison":
        return dataclasses.replace(self, warnings=(*self.warnings, *warnings))

    def trained_alike(self) -> "Comparison":
        """The arms ran other code, and got the same weights and scores, so no rule is needed."""
        return dataclasses.replace(
            self,
            verdict=Verdict.EQUIVALENT,
            beyond_noise=False,
            not_worse=True,
            method=wording.TRAINED_ALIKE,
            guards=(),
            warnings=(),
            seeds_needed=None,
            gap=0.0,
            interval=None,
            pvalue=None,
        )

    def withheld(self, why: str) -> "Comparison":
        return dataclasses.replace(
            self,
            verdict=Verdict.INCONCLUSIVE,
            beyond_noise=False,
            not_worse=False,
            seeds_needed=None,
            guards=tuple(dict.fromkeys((*self.guards, "withheld"))),
            caveats=(why, *(c for c in self.caveats if not c.startswith(output_wording.AS_WELL))),
        )

    def covering(self, more: Coverage) -> "Comparison":
        """If anything that the scores rest on is unseen, the variant is not called harmless."""
        found = dataclasses.replace(self, coverage=self.coverage + more)
        if not more.unseen:
            return found
        why = f"Not compared: {'; '.join(more.unseen)}."
        if self.verdict is Verdict.WORSE:
            return dataclasses.replace(found, caveats=(*self.caveats, why))
        return found.withheld(why)

    def meets(self, requirement: Requirement) -> bool:
        return self.not_worse if requirement == "not_worse" else self.verdict is Verdict.EQUIVALENT

    def changes_at_most(self, share: float) -> bool:
        """Of the predictions. False if that is not known of all of them."""
        changed = self.outputs.share_at_most if self.outputs else self.predictions_changed
        unknown = self.missing_runs or self.coverage.unseen
        return changed is not None and changed <= share and not unknown

    @property
    def is_of_one_set(self) -> bool:
        """It rests on one score of each arm, and holds for that test set alone."""
        return self.method == ONE_SET

    def to_dict(self) -> dict[str, Any]:
        """The entry that `verdict.json` holds."""
        fields = dataclasses.asdict(self)
        if self.items and not self.items.inferred:
            del fields["items"]["inferred"]
        fields["output_error"] = fields["outputs"] and fields["outputs"].pop("error")
        if deployed := fields["outputs"] and fields["outputs"].pop("deployed"):
            fields["differences"] = deployed["differences"]
        del fields["coverage"]
        fields |= (wording.coverage(self) + self.coverage).to_dict()
        return {**fields.pop("labels"), **fields, "sentence": str(self), "notes": self.notes}

    @property
    def notes(self) -> tuple[str, ...]:
        """How far the verdict reaches, and what to do next."""
        return tuple(wording.notes(self))

    def __str__(self) -> str:
        return wording.sentence(self)


def ordered(one: float, other: float) -> tuple[float, float] | None:
    """An interval from its two ends."""
    low, high = finite(one), finite(other)
    return None if low is None or high is None else (min(low, high), max(low, high))

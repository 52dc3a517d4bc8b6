"""What each mode does in a trial: which requests it makes, and how it draws its conclusion."""

import shutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from runner.analysis.statistics.compare import judge
from runner.analysis.statistics.comparison import Labels, Support
from runner.analysis.statistics.design import Design
from runner.analysis.statistics.same_items import ItemMatch
from runner.cache.fingerprints import file_fingerprint
from runner.execution.requests import Evaluate, RunSeeds, Train, TrainAndShare
from runner.modes import Mode
from runner.store.results import MODEL_OUTPUTS, WEIGHTS, Result, Status, outputs_fingerprint
from runner.store.trials import State, TrialRecord
from runner.tasks.interface import PairedRuns, Review
from runner.trial.evaluation import judge_evaluation, needs_another, why_repeat
from runner.trial.item_scores import Judged, PairedScores
from runner.trial.pairs import CheckedPair
from runner.trial.review import review
from runner.trial.runs import RunTable
from runner.trial.same_test import item_match, with_item_match


class Procedure(ABC):
    """Unless a subclass says otherwise, the evidence is one score of each arm for each seed."""

    subject = ""
    """Follows the task's name in a verdict."""

    def __init__(self, table: RunTable) -> None:
        self.table = table

    @abstractmethod
    def requests(self, pairs: Sequence[CheckedPair], seed: int) -> Iterator[RunSeeds]:
        """For the runs that these pairs lack on this seed."""

    def follow_up(
        self, pair: CheckedPair, margin: float | None, say: Callable[[str], None]
    ) -> Iterator[RunSeeds]:
        """Further runs that the planned ones call for. Each has ended before the next is made."""
        return iter(())

    def follow_ups(self, runs: PairedRuns) -> list[Result]:
        """The results of those further runs."""
        return []

    def scores(self, runs: PairedRuns) -> PairedScores:
        old, new = (
            np.array([r.score for r in arm], float) for arm in (runs.baseline, runs.variant)
        )
        return PairedScores([str(result.seed) for result in runs.baseline], old, new)

    def conclude(
        self, runs: PairedRuns, found: Review, design: Design, labels: Labels, known: Support | None
    ) -> Judged:
        """The verdict, held to what the runs covered. `known` is from one on these very runs."""
        comparison, scores = self.judge(runs, found, design, labels, known)
        if found.trains_alike and not design.missing_runs:
            comparison = comparison.trained_alike()
        comparison = replace(comparison, packages=dict(found.packages))
        if items := self.item_match(runs, found):
            comparison = with_item_match(comparison, items, required=bool(found.same_items))
        return comparison.covering(found.coverage), scores

    def item_match(self, runs: PairedRuns, found: Review) -> ItemMatch | None:
        if found.same_items is None:
            return None
        return item_match(runs, self.follow_ups(runs), self.table.stored)

    def judge(
        self, runs: PairedRuns, found: Review, design: Design, labels: Labels, known: Support | None
    ) -> Judged:
        scores = self.scores(runs)
        return judge(scores.baseline, scores.variant, design, labels, known), scores

    def clean_up(self, record: TrialRecord, earlier: Sequence[TrialRecord]) -> None:  # noqa: B027
        """Called once the verdict is stored."""


class TrainBoth(Procedure):
    """Each arm is trained on each seed."""

    def requests(self, pairs: Sequence[CheckedPair], seed: int) -> Iterator[RunSeeds]:
        for checked in {checked.key: checked for pair in pairs for checked in pair.arms}.values():
            if not self.table.has_ended(checked, seed):
                yield Train(self.table.trial, checked, *self.table.missing(checked, seed))


class SharedWeights(Procedure):
    """The variants run after the baseline, on what its run leaves."""

    request: type[RunSeeds]

    @abstractmethod
    def is_kept(self, baseline: Result) -> bool:
        """Whether what the variants need of this run is still there."""

    def requests(self, pairs: Sequence[CheckedPair], seed: int) -> Iterator[RunSeeds]:
        table = self.table
        for checked in {pair.baseline.key: pair.baseline for pair in pairs}.values():
            variants = {p.variant.key: p.variant for p in pairs if p.baseline.key == checked.key}
            wanted = tuple(arm for arm in variants.values() if not table.has_ended(arm, seed))
            if wanted and (stored := table.get(checked, seed)):
                if self.is_kept(stored):
                    yield self.request(table.trial, checked, (seed,), (), wanted, stored.id)
                else:
                    variants |= {arm.key: arm for arm in table.discard(stored)}
            if not table.has_ended(checked, seed):
                seeds, stack = table.missing(checked, seed)
                yield self.request(table.trial, checked, seeds, stack, tuple(variants.values()))


class TrainBaseline(SharedWeights):
    """The baseline is trained on each seed, and both arms are scored on its weights."""

    request, subject = TrainAndShare, ", rewritten after training"

    def is_kept(self, baseline: Result) -> bool:
        found = file_fingerprint(self.table.stored.attachments(baseline.id) / WEIGHTS)
        return found is not None and found == baseline.saved_weights

    def judge(
        self, runs: PairedRuns, found: Review, design: Design, labels: Labels, known: Support | None
    ) -> Judged:
        comparison, scores = super().judge(runs, found, design, labels, known)
        shares = (result.metrics.get("predictions_changed") for result in runs.variant)
        if changed := [share for share in shares if share is not None]:
            comparison = replace(comparison, predictions_changed=float(np.mean(changed)))
        return comparison, scores


class EvaluateOnly(SharedWeights):
    """Both arms are evaluated once on fixed weights, and compared item by item."""

    request = Evaluate

    def is_kept(self, baseline: Result) -> bool:
        found = outputs_fingerprint(self.table.stored.attachments(baseline.id))
        return found == baseline.saved_outputs

    def follow_up(
        self, pair: CheckedPair, margin: float | None, say: Callable[[str], None]
    ) -> Iterator[RunSeeds]:
        """The baseline on other seeds, where that might change its score."""
        table, checked = self.table, pair.baseline
        runs, _ = table.paired(pair, table.seeds)
        if not (why := why_repeat(runs, found := review(runs))):
            return
        [baseline] = runs.baseline
        for result in table.stored.under(checked.key):
            if result.source == baseline.id and result.status is not Status.CRASHED:
                if table.is_current(result):
                    table.enter(result)
        while needs_another(baseline, repeats := self.follow_ups(runs), found, margin):
            seed = (baseline.seed + 1 + len(repeats)) % 2**32
            if table.has_ended(checked, seed) or not self.is_kept(baseline):
                break
            say(f"{checked} runs on seed {seed} too, because {why}.")
            yield Evaluate(table.trial, checked, (seed,), (), (checked,), baseline.id)

    def follow_ups(self, runs: PairedRuns) -> list[Result]:
        sources = [(result.identity.key, result.id) for result in runs.baseline]
        return [r for r in self.table.results.values() if (r.identity.key, r.source) in sources]

    def judge(
        self, runs: PairedRuns, found: Review, design: Design, labels: Labels, known: Support | None
    ) -> Judged:
        design = replace(design, step=None, precision=0, test_items=None, extends_seeds=0)
        folders = (self.table.stored.attachments(r.id) for r in runs.baseline + runs.variant)
        arms = dict(zip((labels.baseline, labels.variant), folders, strict=False))
        items = found.whole_set(arms) if found.whole_set and arms else None
        match, repeats = self.item_match(runs, found), self.follow_ups(runs)
        return judge_evaluation(runs, found, design, labels, repeats, items, match)

    def clean_up(self, record: TrialRecord, earlier: Sequence[TrialRecord]) -> None:
        """Recorded outputs are large. Those of earlier trials stay only if they can be reused."""
        stored = self.table.stored
        for trial in (t for t in earlier if t.state in (State.FINISHED, State.REFUSED)):
            for name in (n for key, _ in trial.pairs for n in stored.ids(key, having=trial.id)):
                outputs = stored.attachments(name) / MODEL_OUTPUTS
                if name not in record.used and outputs.exists():
                    result = stored.load(name)
                    if not (result and result.reusable and self.table.is_current(result)):
                        shutil.rmtree(outputs, ignore_errors=True)


def procedure_for(mode: Mode, table: RunTable) -> Procedure:
    if mode.is_evaluation:
        return EvaluateOnly(table)
    return TrainBoth(table) if mode.trains_variant else TrainBaseline(table)

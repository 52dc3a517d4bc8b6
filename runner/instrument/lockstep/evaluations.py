"""Judging the calls that the arms make without gradients, between one step and the next."""

from collections import Counter
from dataclasses import replace

from runner.analysis.numerics.steps import Stage
from runner.analysis.report import step_wording as words
from runner.instrument.lockstep import batch_differences
from runner.instrument.lockstep.items import Pool
from runner.instrument.lockstep.judge import Judge
from runner.instrument.lockstep.measures import Distance
from runner.instrument.lockstep.paired_call import PairedCall
from runner.instrument.lockstep.records import CallRecord

_STAGE = Stage.EVALUATION
Lines = tuple[str, ...]


class Evaluation:
    """Of one rank. It keeps only the call that differs most, and the first with other items."""

    def __init__(self, judge: Judge, pool: Pool, *, is_cut_short: bool) -> None:
        """With `is_cut_short`, the pool has only the first of the baseline's calls."""
        self._judge, self.pool, self._is_cut_short = judge, pool, is_cut_short
        self._worst: PairedCall | None = None
        self._matched: set[Lines] = set()
        self._unmatched = Counter[Lines]()
        self._strangers: dict[Lines, tuple[CallRecord, frozenset[int]]] = {}
        self.modes_differed = False

    def add(self, call: PairedCall, weights: frozenset[int]) -> None:
        own, judge = call.own, self._judge
        if not call.match:
            if own.inputs and not own.is_inner:
                self._unmatched[own.lines] += self.pool.count(own)
                self._strangers.setdefault(own.lines, (own, weights))
            return
        self._matched.add(own.lines)
        self.modes_differed |= judge.judge_modes(call, _STAGE)
        judge.judge_randomness(call, _STAGE)
        if call.not_compared or call.is_split_otherwise:
            judge.skip(_STAGE, call.not_compared or "the arms' calls take in other layers")
            return
        if call.ends_otherwise and judge.outputs_end_otherwise:
            last = [e for _, path, e in call.layers if own.modules[path].weight is not None][-1]
            call.errors, call.ends_otherwise = {"last layer": Distance(last, 1.0)}, False
        if not self._worst or call.error > self._worst.error:
            self._worst = call

    def judge(self, trained: Pool, *, both_went_on: bool) -> None:
        """All ranks ask together. Without `both_went_on`, one arm's run has ended."""
        judge, pool = self._judge, self.pool
        if worst := self._worst:
            # A later step may train on such a call's graph.
            stage = Stage.FORWARD if worst.own.has_graph and worst.own.training else _STAGE
            stage = stage if worst.error and not judge.watcher.passes.is_last else _STAGE
            judge.outputs_differ(
                [worst], [worst], worst.error, stage, worst.precision, kind="evaluation"
            )
            judge.rounding.forget_the_step()
        used = {(n, row) for n, call in enumerate(pool.calls) for row in +pool.used[call]}
        everyone = judge.gather((used, self._matched, self._unmatched))
        if judge.watcher.channel.only_tells:
            return
        used = set().union(*(own[0] for own in everyone))
        matched = set().union(*(own[1] for own in everyone))
        unmatched = sum((own[2] for own in everyone), Counter[Lines]())
        missing = self._missing(used, trained)
        found = sum(not pool.calls[number].is_ours for number, _ in used)
        judge.ledger.evaluated += found
        if self._is_cut_short:
            judge.ledger.left_out[
                "the calls of an evaluation past its first 256 MB of inputs and outputs"
            ] = None
            if used:
                return
        met = {pool.calls[number].lines for number, _ in used}
        fewer = sum(count for lines, count in missing.items() if lines in met)
        more = sum(count for lines, count in unmatched.items() if lines in matched)
        if missing and unmatched and both_went_on:
            self._other_items(found, missing.total())
        elif (fewer or more) and both_went_on and judge.step_of(_STAGE):
            cause = f"The evaluation has {words.against(found + more, found + fewer)} items."
            judge.differ(_STAGE, cause, None, None, "count", next(iter(matched)))
        elif missing or unmatched:
            side, counts = ("baseline", missing) if missing else ("variant", unmatched)
            line = "".join(f" ({line})" for line in next(iter(counts))[:1])
            judge.note_once(
                f"only the {side} evaluates",
                f"After step {judge.step_of(_STAGE)}, only the {side} calls the model on "
                f"{words.counted(counts.total(), 'item')} without training on them{line}.",
            )

    def _missing(self, used: set[tuple[int, int]], trained: Pool) -> Counter[Lines]:
        """The baseline's items that the variant was not given. A teacher's are the step's batch."""
        pool, missing = self.pool, Counter[Lines]()
        if len(used) < pool.size:
            identities = pool.identities()
            seen = {identities[item] for item in used} | set(trained.identities().values())
            for (number, _), key in identities.items():
                if key not in seen and not pool.calls[number].is_ours:
                    missing[pool.calls[number].lines] += 1
                    seen.add(key)
        return missing

    def _other_items(self, found: int, missing: int) -> None:
        for own, weights in list(self._strangers.values())[-1:]:
            match = self.pool.find(own, weights, nearest=True)
            described = batch_differences.BatchDifference("The variant has other items.")
            if match:
                described = batch_differences.describe(own, replace(match, is_same=False))
            cause = described.cause
            if found and not described.are_same_items:
                cause = (
                    f"{missing:,} of the baseline's {found + missing:,} items are not among the "
                    "variant's, which has others."
                )
            self._judge.differ(_STAGE, cause, described.place, described.size, "items", own.lines)
            self._judge.ledger.items = self._judge.ledger.items or described.shown

"""Judging the calls that the arms make without gradients, between one step and the next."""

from collections import Counter
from dataclasses import replace

from runner.analysis.errors import counted
from runner.analysis.numerics.steps import Stage
from runner.analysis.report import step_wording as words
from runner.instrument.lockstep import batch_differences
from runner.instrument.lockstep.calls_in_parts import CallsInParts
from runner.instrument.lockstep.items import Pool
from runner.instrument.lockstep.judge import Judge
from runner.instrument.lockstep.measures import FINE
from runner.instrument.lockstep.paired_call import PairedCall
from runner.instrument.lockstep.records import CallRecord

_STAGE = Stage.EVALUATION
Lines = tuple[str, ...]


class Evaluation:
    """Of one rank. It keeps only the call that differs most, and the first with other items."""

    def __init__(self, judge: Judge, pool: Pool, *, is_cut_short: bool) -> None:
        """With `is_cut_short`, the pool has only the first of the baseline's calls."""
        self._judge, self.pool, self._is_cut_short = judge, pool, is_cut_short
        self._worst: list[PairedCall] = []
        self._parts = CallsInParts(pool)
        self._matched: set[Lines] = set()
        self._unmatched = Counter[Lines]()
        self._strangers: dict[Lines, tuple[CallRecord, frozenset[int]]] = {}
        self.modes_differed = False

    def add(self, call: PairedCall, weights: frozenset[int]) -> None:
        own, judge = call.own, self._judge
        if self._parts.is_next(call, weights):
            self._compare(self._parts.add_next(call, weights))
        elif call.match:
            self._matched.add(own.lines)
            self.modes_differed |= judge.judge_modes(call, _STAGE)
            judge.judge_randomness(call, _STAGE)
            self._compare(self._parts.begin(call, weights) if call.is_split_otherwise else [call])
        elif own.inputs and not own.is_inner and not self._agrees_with_a_copy(call):
            self._unmatched[own.lines] += self.pool.count(own)
            self._strangers.setdefault(own.lines, (own, weights))

    def _agrees_with_a_copy(self, call: PairedCall) -> bool:
        """The baseline may evaluate a model that it has built anew and loaded."""
        match = self.pool.find(call.own, frozenset(), nearest=False)
        if not match or match.first.weights & set(call.numbers.values()) or call.own.is_random:
            return False
        paired = PairedCall(call.watcher, call.live, match, call.numbers)
        paired.compare_as_it_was()
        if is_equal := bool(paired.errors) and paired.error <= 16 * FINE:
            self.pool.use(match)
            self.add(paired, frozenset())
        return is_equal

    def _compare(self, chain: list[PairedCall]) -> None:
        """The last of these calls has the outputs."""
        judge = self._judge
        if not chain:
            return
        if (call := chain[-1]).not_compared:
            judge.skip(_STAGE, call.not_compared)
            return
        if call.ends_otherwise and judge.conversions:
            error = min((call.converted[n] for n in judge.conversions), key=lambda e: e.relative)
            call.errors, call.ends_otherwise = {"converted": error}, False
        elif call.ends_otherwise and (judge.conversions == [] or call.is_joined):
            judge.skip(_STAGE, "the models return their outputs in different forms")
            return
        if not self._worst or call.error > self._worst[-1].error:
            self._worst = chain

    def judge(self, trained: Pool, *, both_went_on: bool) -> None:
        """All ranks ask together. Without `both_went_on`, one arm's run has ended."""
        judge, pool = self._judge, self.pool
        if self._parts.are_left_over:
            judge.skip(_STAGE, "the arms call different parts of the model")
        if self._worst:
            worst = self._worst[-1]
            # A later step may train on such a call's graph.
            stage = Stage.FORWARD if worst.own.has_graph and worst.own.training else _STAGE
            stage = stage if worst.error and not judge.watcher.passes.is_last else _STAGE
            judge.outputs_differ(
                self._worst, [worst], worst.error, stage, worst.precision, kind="evaluation"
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
                f"{counted(counts.total(), 'item')} without training on them{line}.",
            )

    def _missing(self, used: set[tuple[int, int]], trained: Pool) -> Counter[Lines]:
        """The baseline's items that the variant was not given. A teacher's are the step's batch."""
        pool, missing = self.pool, Counter[Lines]()
        if len(used) < pool.size:
            identities = pool.identities()
            seen = {identities[item] for item in used} | set(trained.identities().values())
            for (number, _), key in identities.items():
                call = pool.calls[number]
                if key not in seen and not (call.is_ours or call in self._parts.of_the_baseline):
                    missing[call.lines] += 1
                    seen.add(key)
        return missing

    def _other_items(self, found: int, missing: int) -> None:
        for own, weights in list(self._strangers.values())[-1:]:
            match = self.pool.find(own, weights, nearest=True)
            described = batch_differences.BatchDifference("The variant has different items.")
            if match:
                described = batch_differences.describe(own, replace(match, is_same=False))
            cause = described.cause
            if not match and self.pool.find(own, frozenset(), nearest=False):
                cause = (
                    "The items are the same, but the arms evaluate different models, such as the "
                    "trained one and a copy or an average of it."
                )
            elif found and not described.are_same_items:
                cause = (
                    f"{missing:,} of the baseline's {found + missing:,} items are not among the "
                    "variant's, which has others."
                )
            self._judge.differ(_STAGE, cause, described.place, described.size, "items", own.lines)
            self._judge.ledger.items = self._judge.ledger.items or described.shown

"""The variant's part: after each stage of a step is compared, it is given the baseline's values."""

from collections.abc import Sequence
from contextlib import ExitStack, suppress
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.optim import Optimizer

from runner.analysis.errors import counted
from runner.analysis.numerics.steps import Stage
from runner.cache.origins import package_versions
from runner.cache.run_folder import pickled
from runner.instrument.joining import our_modules
from runner.instrument.lockstep import passes
from runner.instrument.lockstep.counterparts import Counterparts
from runner.instrument.lockstep.evaluations import Evaluation
from runner.instrument.lockstep.items import Match, Pool
from runner.instrument.lockstep.judge import Judge
from runner.instrument.lockstep.measures import norm
from runner.instrument.lockstep.paired_call import PairedCall
from runner.instrument.lockstep.records import CallRecord, NewWeight, Passes, Settings, Update
from runner.instrument.lockstep.repeating import in_eval_mode
from runner.instrument.lockstep.settings import LEDGER
from runner.instrument.lockstep.step_watcher import LiveCall, StepWatcher, unscaled_by
from runner.instrument.lockstep.turns import hand_over
from runner.instrument.lockstep.updates import Updates
from runner.instrument.spec import RunSpec


class Variant(StepWatcher):
    @classmethod
    def is_wanted(cls, spec: RunSpec) -> bool:
        return spec.lockstep is not None and not spec.lockstep.is_baseline

    def start(self) -> None:
        super().start()
        self.judge = Judge(self)
        self._counterparts = Counterparts(self.judge)
        self._updates = Updates(self.judge, self._counterparts)
        self._modes = ExitStack()
        self._olds: list[Passes] = []
        """Of this step, from each of the baseline's ranks. Empty until they have been read."""
        self._paired: dict[CallRecord, PairedCall] = {}
        self._untrained: dict[CallRecord, PairedCall] = {}
        """Calls of the last step whose graphs this one may use, as a GAN's generator's is."""
        self._last_match: Match | None = None
        self._has_its_turn = 1
        hand_over(self.settings, 1)

    # The baseline's record

    def _read(self) -> None:
        if self._olds:
            return
        if self._has_its_turn < self.step:
            self._has_its_turn = self.step
            hand_over(self.settings, self.step)
        channel, ledger = self.channel, self.judge.ledger
        if not (first := channel.receive("passes", self.step, 0)):
            self._stop("the variant's calls after the baseline's last")
        others = [channel.receive("passes", self.step, rank) for rank in range(1, first.world)]
        self._olds = [first, *(one or Passes(first.world) for one in others)]
        self._same_rank = channel.rank if first.world == channel.world else 0
        ledger.ranks = first.world, channel.world
        own = self._olds[self._same_rank]
        self._counterparts.offer(own.new_weights)
        self._trained, evaluated = (
            Pool(
                [[c for c in old.calls if c.trained == trained] for old in self._olds],
                channel.rank,
                channel.world,
            )
            for trained in (True, False)
        )
        is_cut_short = any(old.calls_left_out for old in self._olds)
        self._evaluation = Evaluation(self.judge, evaluated, is_cut_short=is_cut_short)
        self._has_equal_items: bool | None = None
        self._found: passes.Findings | None = None
        self._took_gradients = False

    def add_weights(self, added: dict[int, NewWeight]) -> None:
        self._read()
        self._counterparts.add(added)

    # Calls

    def run_call(self, live: LiveCall) -> Any:
        self._read()
        self._modes.close()
        record, evaluated = live.record, self._evaluation.pool
        weights = self._in_baselines_numbers(record)
        match, pool = self._find(record, weights)
        self._last_match = match or (self._last_match if record.is_inner else None)
        if match:
            pool.use(match)
        call = PairedCall(self, live, match, self._counterparts.numbers)
        returned = call.run(
            self._modes,
            may_prepare_inside=not self.judge.ledger.has(Stage.BATCH, "prepared")
            and not self.judge.ledger.has(Stage.BATCH, "items"),
        )
        if live in self.live:
            self._paired[record] = call
        else:
            self._modes.close()
            self._add_evaluation(call, is_in_its_pool=pool is evaluated)
        return returned

    def _in_baselines_numbers(self, record: CallRecord) -> frozenset[int]:
        numbers = self._counterparts.numbers
        return frozenset(numbers[number] for number in record.weights if number in numbers)

    def _find(self, record: CallRecord, weights: frozenset[int]) -> tuple[Match | None, Pool]:
        trained, evaluated = self._trained, self._evaluation.pool
        if record.is_inner:
            before = self._last_match
            pool = trained if before and before.first.trained else evaluated
            if before:
                return pool.following(before, weights), pool
            return trained.next_inner(record, weights), trained
        is_evaluating = not record.training and evaluated.found < evaluated.size
        pools = [evaluated, trained] if is_evaluating else [trained, evaluated]
        for pool in pools if record.has_graph else [evaluated]:
            if match := pool.find(record, weights, nearest=False):
                return match, pool
        if record.has_graph and not (is_evaluating and any(c.training for c in trained.calls)):
            return trained.find(record, weights, nearest=True), trained
        return None, evaluated

    def never_trains(self, record: CallRecord) -> None:
        call = self._paired.pop(record)
        self._add_evaluation(call, is_in_its_pool=not (call.match and call.match.first.trained))

    def _add_evaluation(self, call: PairedCall, *, is_in_its_pool: bool) -> None:
        weights = self._in_baselines_numbers(call.own)
        if call.match and not is_in_its_pool:
            if not call.own.is_inner:
                self._trained.use(call.match, -1)
            if call.match.is_same:
                return  # a further call on the step's own batch
            call.match = None
        self._evaluation.add(call, weights)

    # Backward passes

    def before_roots(self, roots: Sequence[Tensor]) -> None:
        if self._found and not self.has_optimizer:
            cause = "The variant goes on to further items before it updates its weights."
            self.judge.differ(Stage.BATCH, cause, kind="count", lines=[self.lines.get("backward")])
        pending = [one for one in self._paired.values() if one.left_over and not one.own.trained]
        for call in pending:
            self.judge.loss_sensitivity += self._sensitivity(roots, call) / self.factor

    def _sensitivity(self, roots: Sequence[Tensor], call: PairedCall) -> float:
        """How far the loss's gradient is moved by the error that is left in the outputs."""
        outputs = {
            n: x for n, x in call.live.outputs.items() if x.requires_grad and n in call.residuals
        }
        self.is_repeating = True
        try:
            with suppress(RuntimeError), torch.enable_grad():
                loss = sum(root.sum() for root in roots)
                ends = list(outputs.values())
                slopes = torch.autograd.grad(loss, ends, create_graph=True, allow_unused=True)  # type: ignore[arg-type]
                along = sum(
                    (g * call.residuals[n]).sum()
                    for n, g in zip(outputs, slopes, strict=True)
                    if g is not None
                )
                if not getattr(along, "requires_grad", False):
                    return 0.0
                moves = torch.autograd.grad(along, ends, retain_graph=True, allow_unused=True)  # type: ignore[arg-type]
                return sum(norm(move.nan_to_num(0, 0, 0)) for move in moves if move is not None)
            return 10 * call.left_over * self.judge.largest_gradient * self.factor or float("inf")
        finally:
            self.is_repeating = False

    def output_gradient(self, live: LiveCall, name: str, gradient: Tensor) -> Tensor | None:
        if not (call := self._paired.get(live.record) or self._untrained.get(live.record)):
            return None
        resets = bool(call.match and call.match.first.trained and live in self.live)
        if resets and call.match and not call.match.is_whole:
            if self._has_equal_items is None:  # such items may have other targets
                identities = self._trained.identities()
                self._has_equal_items = len(set(identities.values())) < len(identities)
            resets = not self._has_equal_items
        return call.exchange_gradient(name, gradient, resets=resets)

    def after_roots(self) -> None:
        self._modes.close()
        has_all = self._olds and self._trained.found * self.channel.world >= self._trained.size
        is_pending = any(not one.own.trained and one.own.training for one in self._paired.values())
        if has_all and not (self.has_optimizer or self._found or is_pending):
            self.take_by_hand()

    # The rest of the step

    def end_passes(self) -> None:
        self._read()
        self._modes.close()
        judge, own, old = self.judge, self.passes, self._olds[0]
        untrained = {record: call for record, call in self._paired.items() if not record.trained}
        earlier = [call for call in self._untrained.values() if call.own.trained]
        self._untrained = {record: call for record, call in untrained.items() if record.training}
        for record in untrained:
            self.never_trains(record)
        for call in self._paired.values():
            call.match = call.match if call.match and call.match.first.trained else None
        if own.compile_calls != old.compile_calls and not self.settings.compiles:
            judge.ledger.start_again_with = "compiles"
        judge.ledger.seeds = judge.ledger.seeds or (old.seed, self.script_seed)
        if old.packages:
            versions = package_versions()
            judge.ledger.packages |= {
                n: (v, versions[n]) for n, v in old.packages.items() if versions.get(n, v) != v
            }
        if own.calls_left_out:
            judge.ledger.left_out["the calls that generate text"] = None
        if own.is_last or old.is_last:
            self._end_the_comparison()
            return
        self._evaluation.judge(self._trained, both_went_on=True)
        update = self.channel.receive("update", self.step, self._same_rank)
        if not update:
            self._stop("the rest of the baseline's run")
        self._update: Update = update
        self._counterparts.offer(update.new_weights)
        self._judge_passes(earlier)
        self._remove_records()

    def _judge_passes(self, earlier: list[PairedCall]) -> None:
        judge, own, olds = self.judge, self.passes, self._olds
        found = self._found = passes.Findings(list(self._paired.values()), earlier)
        if why := next(
            filter(None, judge.gather(self._counterparts.without_counterparts(self._update))), None
        ):
            found.go_no_further(why)
        passes.judge_batch(judge, found, self._trained)
        passes.judge_modes(judge, found)
        passes.judge_forward(judge, found)
        has_buffers = not (found.no_gradient or any(judge.gather(self._evaluation.modes_differed)))
        self._counterparts.judge_buffers(
            olds[self._same_rank].buffers, found if has_buffers else None
        )
        passes.judge_loss(judge, found, own, olds)
        passes.judge_ranks(judge, found, own, olds)

    def _remove_records(self) -> None:
        """That lets the baseline go on. They stay mapped for as long as they are needed."""
        self.judge.gather(None)
        for rank in range(len(self._olds)) if not self.channel.rank else ():
            for kind in ("passes", "update"):
                self.channel.path(kind, self.step, rank).unlink(missing_ok=True)
            self.channel.path("update", self.step - 1, rank).unlink(missing_ok=True)

    def take_gradients(
        self, groups: dict[Tensor, Settings], optimizer: Optimizer | None, *, skipped: bool
    ) -> None:
        assert self._found
        numbers = self.weights.numbers()
        by_number = {numbers[weight]: settings for weight, settings in groups.items()}
        self._updates.judge_frozen(self._olds[self._same_rank].frozen, self._update, set(by_number))
        self._updates.exchange_gradients(
            by_number,
            self._found,
            self._update,
            scale=unscaled_by(optimizer),
            skipped=skipped,
            by_hand=optimizer is None,
        )
        self._took_gradients = True
        if skipped != bool(self._update.skipped):
            side = "variant" if skipped else "baseline"
            self.judge.note_once(
                "skipped",
                f"Only the {side}'s gradient scaler skipped step {self.step}. The variant was "
                "made to do as the baseline did.",
            )
        if skipped and optimizer is not None:  # its state must keep up with the baseline's
            if (found_inf := getattr(optimizer, "found_inf", None)) is not None:
                found_inf.zero_()
            else:
                self.is_repeating = True
                optimizer.step()
                self.is_repeating = False

    def end_step(self) -> None:
        if self.is_over:
            return
        judge, found = self.judge, self._found
        assert found
        self._updates.settle_loss(found)
        no_update = None if self._took_gradients else "the gradients could not be reset"
        self._updates.judge_update(self._update, no_update)
        judge.ledger.steps, judge.loss_sensitivity = self.step, 0.0
        judge.rounding.forget_the_step()
        self._counterparts.forget_old_offers()
        self._olds, self._paired, self._last_match, self._found = [], {}, None, None
        self._write_ledger()
        if judge.ledger.start_again_with or (
            self.settings.stops_at_a_difference and judge.ledger.found
        ):
            self._stop()

    def _end_the_comparison(self) -> None:
        judge, own, old = self.judge, self.passes, self._olds[0]
        self.channel.only_tells = own.script_ended and self.channel.rank > 0
        if not own.script_ended and any(call.is_ours for call in old.calls):
            self._counterparts.judge_buffers(self._olds[self._same_rank].buffers, None)
            self._try_eval_mode()
        self._evaluation.judge(self._trained, both_went_on=own.script_ended == old.script_ended)
        if own.script_ended != old.script_ended:
            sides = ("variant", "baseline") if own.script_ended else ("baseline", "variant")
            cause = (
                f"The {sides[0]} ends after {counted(self.step - 1, 'step')}, and the "
                f"{sides[1]} goes on."
            )
            judge.differ(Stage.BATCH, cause, kind="length")
            judge.ledger.at_the_end.add((Stage.BATCH, "length"))
        judge.ledger.baseline_ended = old.script_ended
        judge.ledger.is_whole = own.script_ended and old.script_ended
        judge.ledger.is_finished = self.is_over = True
        self._write_ledger()
        self._remove_records()
        if not own.script_ended:
            self._stop()
        if not (old.script_ended or self.channel.only_tells):  # ending the run would hide a crash
            self.settings.ended(baseline=False).touch()

    def _try_eval_mode(self) -> None:
        same = [one.live for one in self._paired.values() if one.match and one.match.is_same]
        for again in in_eval_mode(self, same):
            weights = self._in_baselines_numbers(again.record)
            if match := self._evaluation.pool.find(again.record, weights, nearest=False):
                call = PairedCall(self, again, match, self._counterparts.numbers)
                call.compare_as_it_was()
                self._evaluation.add(call, weights)

    def after_capture(self) -> None:
        self._stop("the steps that are replayed from a CUDA graph")

    def _write_ledger(self) -> None:
        self.judge.ledger.fired, self.judge.ledger.run_notes = self.tap.swaps.fired, self.tap.notes
        path = self.channel.path("ledger", 0, self.channel.rank)
        with our_modules():
            path.write_bytes(pickled((self.channel.rank, self.judge.ledger)))
        path.replace(path.with_suffix(LEDGER))

    def _stop(self, unseen: str | None = None) -> NoReturn:
        if unseen:
            self.judge.ledger.unseen[unseen] = None
        self._write_ledger()
        self.spec.end(tuple)

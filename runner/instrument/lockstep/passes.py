"""Judging a step's passes: its batch, modes, outputs and loss, and whether the ranks agree.

Every rank of the variant goes through this together, and comes to the same conclusions.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from runner.analysis.numerics.steps import Stage
from runner.analysis.report import step_wording as words
from runner.instrument.lockstep import batch_differences
from runner.instrument.lockstep.items import Pool
from runner.instrument.lockstep.judge import Judge
from runner.instrument.lockstep.measures import (
    EPSILONS,
    FINE,
    MASKED,
    coarsest,
    common_factor,
    distance,
    norm,
    precision_of,
    total,
)
from runner.instrument.lockstep.paired_call import DRAWS_OTHER_NUMBERS, PairedCall
from runner.instrument.lockstep.records import Passes
from runner.instrument.lockstep.rounding import Repeat

_RANKS_APART, _LARGEST_PEAK = 1e-4, 100.0


@dataclass
class Findings:
    """What the later stages of a step must know. A reason follows "since"."""

    calls: list[PairedCall]
    earlier: list[PairedCall]
    """Calls of the step before, which this step's backward pass has reached."""
    precision: str = "float32"
    no_forward: str | None = None
    no_loss: str | None = None
    no_gradient: str | None = None
    forward_is_identical: bool = False
    loss: tuple[str, float, float | None] | None = None
    """A difference that a factor on the gradient may yet undo: its cause, size and own factor."""

    @property
    def repeats(self) -> list[Repeat]:
        return [one.repeat for one in (*self.calls, *self.earlier)]

    def go_no_further(self, why: str) -> None:
        self.no_forward, self.no_loss = self.no_forward or why, self.no_loss or why
        self.no_gradient = self.no_gradient or why


def judge_batch(judge: Judge, found: Findings, pool: Pool) -> None:
    given = [one for one in found.calls if one.own.inputs and not one.own.is_inner]
    matches = [one.match for one in given if one.match]
    index = {call: number for number, call in enumerate(pool.calls)}
    used = Counter((index[p.call], row) for m in matches for p in m.parts for row in p.old)
    count = sum(one.match.count if one.match else pool.count(one.own) for one in given)
    odd = next((c for c in given if c.match and not (c.match.is_same or c.prepares_inside)), None)
    described = batch_differences.describe(odd.own, odd.match) if odd and odd.match else None
    if described and odd and odd.stream_is_shifted and not described.are_same_items:
        shifted = " The random stream is shifted: torch's generator is in another state."
        described = described._replace(cause=described.cause + shifted)
    error = max((m.error for m in matches if m.is_same), default=0.0)
    everyone = judge.gather((used, count, described, len(matches) < len(given), error))
    used, count = sum((own[0] for own in everyone), Counter()), sum(own[1] for own in everyone)
    described = next((own[2] for own in everyone if own[2]), None)
    line = given[0].own.lines if given else ()
    is_complete = len(used) == used.total() == pool.size == count
    if not is_complete and count == pool.size == used.total():  # equal items cannot be told apart
        identities = pool.identities()
        is_complete = Counter(identities[item] for item in used.elements()) == Counter(
            identities.values()
        )
    if count != pool.size:
        cause = f"The step has {words.against(count, pool.size)} items."
        if pool.axis and matches:  # that may be an axis of positions, which was cut
            shapes = (
                tuple(next(iter(one.inputs.values())).shape)
                for one in (given[0].own, matches[0].first)
            )
            cause = (
                f"The input has the shape {words.against(*shapes)}, and the same values as far as "
                "both go."
            )
        judge.differ(Stage.BATCH, cause, kind="count", lines=line)
    if described:
        kind = "prepared" if described.are_same_items else "items"
        if count == pool.size or described.are_same_items:
            judge.differ(Stage.BATCH, described.cause, described.place, described.size, kind, line)
        judge.ledger.items = judge.ledger.items or described.shown
        if not described.are_same_items and not all(judge.gather(_has_the_targets(given))):
            found.no_loss = "the arms' items and targets differ"
    elif count == pool.size and any(own[3] for own in everyone):
        judge.differ(Stage.BATCH, "The variant has different items.", kind="items", lines=line)
    elif count == pool.size and not is_complete:
        who = "Its ranks are given the same items" if len(everyone) > 1 else "It repeats items"
        cause = f"The variant has only {len(used)} of the baseline's {count} items. {who}."
        judge.differ(Stage.BATCH, cause, kind="repeats", lines=line)
    elif is_complete:
        judge.agree(Stage.BATCH, max(own[4] for own in everyone))
        _note_arrangement(judge, given, pool)
    if not is_complete:
        found.go_no_further("the arms have different items")


def _has_the_targets(calls: Sequence[PairedCall]) -> bool:
    """They are among the inputs, and so have been reset."""
    return all(one.has_its_loss and one.match and len(one.match.names) > 1 for one in calls)


def _note_arrangement(judge: Judge, calls: Sequence[PairedCall], pool: Pool) -> None:
    count = len(calls) * judge.watcher.channel.world
    for one in calls:
        assert one.match
        if count != len(pool.calls):
            judge.note_once(
                "calls",
                f"Calls of the model in a step: {words.against(count, len(pool.calls))}.",
            )
        elif one.match.is_padded:
            judge.note_once("padding", "The items are padded to other lengths.")
        elif not one.match.is_whole:
            judge.note_once("order", "The items within a step are in another order.")
        if one.prepares_inside:
            judge.note_once(
                "inside",
                "The model's inputs differ, but its first layer computes the same from them.",
            )
        for side, names in (
            ("variant", one.own.inputs.keys() - one.match.names.keys()),
            ("baseline", one.match.first.inputs.keys() - one.match.names.values()),
        ):
            if names:
                judge.note_once(
                    f"only {side}",
                    f"Only the {side} passes {', '.join(sorted(names))} to the model.",
                )


def judge_modes(judge: Judge, found: Findings) -> None:
    if not [one for one in found.calls if judge.judge_modes(one, Stage.MODE)]:
        judge.agree(Stage.MODE, 0.0)


def judge_forward(judge: Judge, found: Findings) -> None:
    calls = found.calls
    found.precision = coarsest(*judge.gather(coarsest(*(one.precision for one in calls))))
    reasons = [
        one.not_compared
        for one in calls
        if one.not_compared and not (one.own.is_inner and not one.match)
    ]
    if why := next(filter(None, judge.gather(next(iter(reasons), None))), None):
        if why == DRAWS_OTHER_NUMBERS and not judge.watcher.settings.dropout_off:
            judge.ledger.start_again_with = "dropout_off"
        found.go_no_further(why)
    for one in calls:
        judge.judge_randomness(one, Stage.FORWARD)
    if found.no_forward:
        judge.skip(Stage.FORWARD, found.no_forward)
        return
    direct = [one for one in calls if one.errors and not one.ends_otherwise]
    if any(one.is_split_otherwise or not one.match for one in calls):
        judge.ledger.left_out[
            "the outputs in training, as one arm calls its model in parts (the loss and the "
            "gradients stand for them)"
        ] = None
    error = max(judge.gather(max((one.error for one in direct), default=0.0)))
    is_direct = all(judge.gather(len(direct) == len(calls)))
    found.forward_is_identical = is_direct and not (
        error or any(judge.gather(any(one.error for one in found.earlier)))
    )
    if judge.outputs_differ(
        [*calls, *found.earlier], direct, error, Stage.FORWARD, found.precision
    ):
        found.no_gradient = "the forward pass differs"
        if any(judge.gather(any(one.has_its_loss for one in calls))) or not is_direct:
            found.no_loss = found.no_loss or "the forward pass differs, and computes it"


def judge_loss(judge: Judge, found: Findings, own: Passes, olds: Sequence[Passes]) -> None:
    calls, pairs = found.calls, [p for one in found.calls for p in one.gradient_pairs]
    losses = [loss for loss in judge.gather(own.loss) if loss is not None]
    old_losses = [old.loss for old in olds if old.loss is not None]
    new, old = sum(losses), sum(old_losses)
    if losses and old_losses:
        judge.curve("loss", old, new)
    all_reset = all(judge.gather(bool(pairs) and all(one.all_reset for one in calls)))
    if found.no_loss or not (losses and old_losses):
        judge.skip(Stage.LOSS, found.no_loss or "an arm calls no backward()")
        found.no_gradient = found.no_gradient or (None if all_reset else found.no_loss)
        return
    errors = total(judge.gather(total(distance(*pair) for pair in pairs)))
    overflowed = judge.watcher.last_scale != 1 and math.isinf(errors.error)
    sensitivity = math.hypot(*judge.gather(judge.loss_sensitivity))
    outputs = [x for one in calls for x in one.own.outputs.values()]
    outputs += [x for one in calls if one.match for x in one.match.first.outputs.values()]
    sizes = (x.abs().nan_to_num(0, 0, 0) for x in outputs if x.is_floating_point())
    peak = max(
        judge.gather(max((float(x.masked_fill(x > MASKED, 0).max()) for x in sizes), default=1))
    )
    peak = min(max(peak, 1.0), _LARGEST_PEAK)
    computed_in = EPSILONS[coarsest(own.loss_precision, *(one.loss_precision for one in olds))]
    stored_in = max(judge.gather(EPSILONS[precision_of(*outputs)]))
    judge.largest_loss = max(judge.largest_loss, abs(old) if math.isfinite(old) else 0)
    judge.largest_gradient = max(judge.largest_gradient, errors.norm)
    left_over = max(judge.gather(max((one.left_over for one in calls), default=0.0)))
    if not all_reset and not found.forward_is_identical:
        left_over = max(left_over, 16 * EPSILONS[found.precision] if not pairs else 0)
    allowed = peak * (
        8 * FINE * judge.largest_gradient + (computed_in > FINE) * computed_in * errors.norm
    )
    allowed += stored_in * errors.norm + 3 * sensitivity + judge.noise(Stage.LOSS) * errors.norm
    allowed_value = (
        max(16 * FINE, 2 * computed_in) + 2 * left_over + judge.noise(Stage.LOSS)
    ) * max(judge.largest_loss, 1e-30)
    is_value_off = not (
        abs(new - old) <= allowed_value or new == old or (math.isnan(new) and math.isnan(old))
    )
    is_gradient_off = errors.error > allowed and not overflowed
    size = max(
        abs(new - old) / abs(old) if old else float(new != old),
        0 if overflowed else errors.relative,
    )
    if not (is_value_off or is_gradient_off):
        judge.agree(Stage.LOSS, size if math.isfinite(size) else 0.0)
        if odd := next((one for one in calls if one.ends_otherwise), None):
            judge.conversions = odd.fitting_conversions()
            judge.note_once(
                "ends",
                "The models' last layers agree, and so does the loss, but they return their "
                "outputs in different forms, such as logits and probabilities.",
            )
        return
    if not all_reset:
        found.no_gradient = (
            found.no_gradient or "the loss differs, and its gradient could not be reset"
        )
    if odd := next((one for one in calls if one.ends_otherwise), None):
        judge.differ_in_outputs(odd, Stage.FORWARD, {})
        judge.skip(Stage.LOSS, "the forward pass differs, and computes it")
        return
    targets = (one.match and batch_differences.other_targets(one.own, one.match) for one in calls)
    if how := next(filter(None, judge.gather(next(filter(None, targets), None))), None):
        if not judge.differs_at_this_step(Stage.BATCH):
            cause = f"The inputs are the same, but not the targets: in one call, {how}."
            judge.differ(Stage.BATCH, cause, "targets", None, "targets", calls[0].own.lines)
        judge.skip(Stage.LOSS, "the targets differ")
        return
    factor, rest = common_factor(pairs)
    is_factor = is_gradient_off and rest < min(max(1e-3, 4 * stored_in), abs(factor - 1) / 20)
    factors = judge.gather(factor if is_factor else math.nan)
    is_factor = all(math.isclose(one, factors[0], rel_tol=max(1e-3, stored_in)) for one in factors)
    cause = _loss_cause(calls, new, old, errors.relative if is_gradient_off else 0, stored_in)
    if is_factor:
        cause = (
            f"The loss is {words.against(new, old)}, and its gradient is "
            f"{words.factor(factors[0])} times the baseline's."
        )
    found.loss = cause + _loss_settings(calls), size, factors[0] if is_factor else None


def _loss_cause(
    calls: Sequence[PairedCall], new: float, old: float, error: float, unit: float
) -> str:
    cause = f"On the same outputs, the loss is {words.against(new, old)}."
    if not error:
        return cause
    cause += f" Its gradients at the outputs differ {words.amount(error)}."
    fits = [
        common_factor(one.gradient_pairs)
        for one in calls
        if any(norm(p[0]) for p in one.gradient_pairs)
    ]
    if len(fits) > 1 and all(rest < max(1e-3, 4 * unit) for _, rest in fits):
        low, high = (words.factor(pick(factor for factor, _ in fits)) for pick in (min, max))
        cause += (
            f" Its {len(fits)} calls weigh from {low} to {high} times as much as their items do "
            "in the baseline, as in a mean of means."
        )
    return cause


def _loss_settings(calls: Sequence[PairedCall]) -> str:
    for one in calls:
        if one.match and (
            clauses := words.other_settings(one.own.loss_settings, one.match.first.loss_settings)
        ):
            return f" {words.sentence(*clauses.values())}"
    return ""


def judge_ranks(judge: Judge, found: Findings, own: Passes, olds: Sequence[Passes]) -> None:
    everyone = judge.gather(own.gradient_sample)
    if len(everyone) == len(olds) == 1:
        return
    new, old = (
        max(
            (
                total(
                    distance(x, other[name])
                    for name, x in first.items()
                    if name in other and other[name].shape == x.shape and math.isfinite(norm(x))
                ).relative
                for other in others
            ),
            default=0.0,
        )
        for first, *others in (everyone, [one.gradient_sample for one in olds])
    )
    if (new > _RANKS_APART) == (old > _RANKS_APART):
        judge.agree(Stage.RANKS, 0.0)
        if new > _RANKS_APART:
            judge.note_once(
                "ranks", "In both arms, each rank updates its weights with gradients of its own."
            )
            if len(everyone) != len(olds):
                found.no_gradient = found.no_gradient or "each rank has gradients of its own"
        return
    side, size = ("variant", new) if new > _RANKS_APART else ("baseline", old)
    records = (
        [one.own for one in found.calls]
        if side == "variant"
        else [c for c in olds[0].calls if c.trained]
    )
    cause = (
        f"The {side}'s ranks have not averaged their gradients, which differ {words.amount(size)}."
    )
    if records and not any(record.through_ddp for record in records):
        cause += " Its model is called directly, and not through a DistributedDataParallel wrapper."
    judge.differ(
        Stage.RANKS, cause, None, size, lines=found.calls[0].own.lines if found.calls else ()
    )
    found.no_gradient = "the ranks do not agree"

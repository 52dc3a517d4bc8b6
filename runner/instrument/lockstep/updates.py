"""Judging the gradients as an optimizer gets them, and what it does to the weights."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from runner.analysis.errors import listed
from runner.analysis.numerics.steps import Stage
from runner.analysis.report import step_wording as words
from runner.instrument.lockstep.counterparts import Counterparts
from runner.instrument.lockstep.judge import Judge
from runner.instrument.lockstep.measures import (
    EPSILONS,
    FINE,
    Distance,
    common_factor,
    distance,
    norm,
    precision_of,
    total,
    widened,
)
from runner.instrument.lockstep.passes import Findings
from runner.instrument.lockstep.records import Settings, Update
from runner.instrument.lockstep.rounding import GRADIENTS, TIMES_THE_FLOOR, Errors, largest

_LONG_SUMS = 64 * FINE
"""A gradient is a sum over all items and positions, and another order of its terms rounds so."""
_MOSTLY_ROUNDING = 0.25
"""A gradient with such a floor is zero but for rounding, as that of a bias before BatchNorm is."""
_OPTIMIZERS_ROUNDING = 1e-4
"""Of an update. Adam's 1 - 0.999 is off by 1e-5 in float32, and its bias correction by 6e-5."""
_PURE_FACTOR = 1e-3


class Updates:
    def __init__(self, judge: Judge, counterparts: Counterparts) -> None:
        self._judge, self._counterparts, self._weights = judge, counterparts, judge.watcher.weights
        self._excused: set[int] = set()
        """Those whose optimizer has had other gradients than the baseline's."""
        self._settings: dict[int, Settings] = {}
        self._told: set[str] = set()
        """The settings that have been given as a cause."""

    def judge_frozen(self, frozen: frozenset[int], update: Update, trained: set[int]) -> None:
        """`frozen` are the baseline's, and `trained` those in an optimizer of the variant's."""
        apart: dict[str, list[int]] = {"variant": [], "baseline": []}
        for number, other in self._counterparts.numbers.items():
            if (weight := self._weights.get(number)) is None:
                continue
            if not weight.requires_grad and update.gradients.get(other) is not None:
                apart["variant"].append(number)
            elif other in frozen and number in trained and weight.grad is not None:
                apart["baseline"].append(number)
        for side, numbers in apart.items():
            if numbers:
                names = [self._weights.names[number] for number in numbers]
                cause = f"Only the {side} has frozen {listed(names, 3)}."
                self._judge.differ(Stage.MODE, cause, names[0], None, "frozen")
                self._excused.update(numbers)

    def exchange_gradients(
        self,
        groups: Mapping[int, Settings],
        found: Findings,
        update: Update,
        *,
        scale: float,
        skipped: bool,
        by_hand: bool,
    ) -> None:
        """Compares them with the baseline's, and gives the optimizer those."""
        numbers = self._counterparts.numbers
        self._settings |= groups
        shared = {n: numbers[n] for n in groups if numbers.get(n) in update.gradients}
        pairs = {}
        for number, other in shared.items():
            weight, old = self._weights.get(number), update.gradients[other]
            assert weight is not None
            if number not in self._excused and not (old is None and weight.grad is None):
                own = torch.zeros_like(weight) if weight.grad is None else weight.grad.to_dense()
                pairs[number] = (
                    torch.zeros_like(own) if old is None else old,
                    own if scale == 1 else own / scale,
                )
        kept = 1.0
        if skipped or update.skipped & set(shared.values()):
            self._judge.skip(Stage.GRADIENT, words.SKIPPED_BY_A_SCALER)
        elif found.no_gradient:
            self._judge.skip(Stage.GRADIENT, found.no_gradient)
        elif any(self._judge.gather(bool(pairs))):
            kept = self._judge_gradients(pairs, found, one_by_hand=by_hand != update.by_hand)
        self.settle_loss(found)
        for number, other in shared.items():
            weight = self._weights.get(number)
            assert weight is not None
            _set_gradient(weight, update.gradients[other], scale * kept, other in update.skipped)

    def settle_loss(self, found: Findings) -> None:
        if found.loss:
            cause, size, _ = found.loss
            self._judge.differ(
                Stage.LOSS, cause, None, size, lines=[self._judge.watcher.lines.get("backward")]
            )
            found.loss = None

    def _judge_gradients(
        self, pairs: dict[int, tuple[Tensor, Tensor]], found: Findings, *, one_by_hand: bool
    ) -> float:
        """Gives the factor by which the variant's are rightly other than the baseline's."""
        judge, kept = self._judge, 1.0
        each = {number: distance(*pair) for number, pair in pairs.items()}
        undone = found.loss and found.loss[2]
        if undone or one_by_hand:
            factor = judge.gather(common_factor(pairs.values())[0])[0]
            # A loop without an optimizer clips after we have seen its gradients.
            kept = factor if one_by_hand and abs(factor - 1) > _PURE_FACTOR else 1.0
            if undone and math.isclose(
                factor * undone, 1, rel_tol=max(_PURE_FACTOR, EPSILONS[found.precision])
            ):
                judge.note_once(
                    "undone",
                    f"The variant's loss is {words.factor(undone)} times the baseline's, and its "
                    "gradients are divided by that again.",
                )
                judge.agree(Stage.LOSS, FINE)
                found.loss = None
            if kept != 1 or (undone and not found.loss):
                each = {n: distance(old * factor, own) for n, (old, own) in pairs.items()}
        whole = total(each.values())
        errors: Errors = {
            ("gradient", n): d.relative for n, d in each.items() if d.error > 8 * FINE * whole.norm
        }
        errors = largest(*judge.gather(errors | {GRADIENTS: whole.relative}))

        def beyond(floors: Errors) -> list[int]:
            least = _LONG_SUMS + judge.noise(Stage.GRADIENT)
            of_all = floors.get(GRADIENTS, 0)
            agree_in_all = errors[GRADIENTS] <= least + TIMES_THE_FLOOR * of_all
            return [
                number
                for (_, number), error in errors.items()
                for floor in [floors.get(("gradient", number), 0)]
                if isinstance(number, int)
                and error > least + TIMES_THE_FLOOR * max(floor, of_all)
                and not (agree_in_all and floor > _MOSTLY_ROUNDING)
            ]

        floors: Errors = {}
        kind = "backward" if found.forward_is_identical else "training"
        if beyond({}) or (errors[GRADIENTS] and Stage.GRADIENT not in judge.ledger.floors):
            repeats = found.repeats
            is_new = not judge.ledger.has(Stage.GRADIENT)
            floors = judge.rounding.floors(
                repeats,
                found.precision,
                lambda floors: not beyond(floors),
                kind=kind,
                may_measure=is_new,
            )
        judge.keep_floor(Stage.GRADIENT, kind, found.precision, GRADIENTS)
        if not (apart := beyond(floors)):
            judge.agree(Stage.GRADIENT, errors[GRADIENTS])
        elif judge.ledger.has(Stage.GRADIENT):
            judge.differ(Stage.GRADIENT, "")
        else:
            place, cause = self._gradient_cause(
                pairs, [n for n in apart if n in pairs], whole, found
            )
            judge.differ(
                Stage.GRADIENT,
                cause,
                place,
                errors[GRADIENTS],
                lines=[judge.watcher.lines.get("update")],
            )
        return kept

    def _gradient_cause(
        self,
        pairs: dict[int, tuple[Tensor, Tensor]],
        apart: list[int],
        whole: Distance,
        found: Findings,
    ) -> tuple[str | None, str]:
        size = math.hypot(*(norm(own) for _, own in pairs.values()))
        norms = f"The gradient's norm is {words.against(size, whole.norm, digits=3)}"
        factor, rest = common_factor(pairs.values())
        pure = max(_PURE_FACTOR, 8 * EPSILONS[found.precision])
        if rest < pure and abs(factor - 1) > 4 * rest:
            cause = (
                f"{norms}, in the same direction: it is {words.factor(factor)} times the "
                "baseline's."
            )
            if (scale := self._judge.watcher.last_scale) != 1 and factor * scale < 1e3:
                cause += (
                    f" That norm is 1/{scale:g} of {size * scale:.3g}, and {scale:g} is the "
                    "gradient scaler's factor."
                )
            return None, cause
        names = [self._weights.names[number] for number in apart]
        if not names or len(names) == len(pairs):
            return (
                None,
                f"{norms}, and its values differ {words.amount(whole.relative)}, in every weight.",
            )
        factor, rest = common_factor(pairs[number] for number in apart)
        how = f"differ {words.amount(total(distance(*pairs[n]) for n in apart).relative)}"
        if not any(norm(pairs[number][1]) for number in apart):
            how = "are zero or missing"
        elif rest < pure:
            how = f"are {words.factor(factor)} times the baseline's"
        return (
            names[-1],
            f"The gradients of {len(names)} of {len(pairs)} weights {how}. The last of them in "
            f"the model is {names[-1]}.",
        )

    def judge_update(self, update: Update, no_update: str | None) -> None:
        judge, numbers = self._judge, self._counterparts.numbers
        settings, self._settings = self._settings, {}
        each: dict[int, Distance] = {}
        apart: dict[int, dict[str, str]] = {}
        pairs, changed = [], []
        for number, weight, before, now in self._counterparts.changed(update.weights):
            changed.append(number)
            if no_update or number in self._excused:
                continue
            if not (left := distance(now, weight)).error and number in settings:
                each[number] = Distance()
                continue
            each[number] = Distance(left.error, distance(before, now).error)
            clauses = words.other_settings(
                settings.get(number, {}), update.settings.get(numbers[number], {})
            )
            unit = EPSILONS[precision_of(weight, now)]
            share = (16 * FINE if clauses else _OPTIMIZERS_ROUNDING) + judge.noise(Stage.UPDATE)
            if (
                left.error
                > (1 if clauses else 2) * unit * left.norm
                + max(share, 4 * unit) * each[number].norm
            ):
                apart[number] = clauses
                if not judge.ledger.has(Stage.UPDATE):
                    start = widened(before.to(weight.device))
                    pairs.append((widened(now.to(weight.device)) - start, widened(weight) - start))
            elif clauses:
                judge.note_once(
                    "settings",
                    f"At step {judge.watcher.step}, {', and '.join(clauses.values())}, which "
                    "moved that update by no more than rounding.",
                )
        for number in changed:
            self._counterparts.reset(number)
        for number, own in settings.items():
            if (
                isinstance(
                    rate := update.settings.get(numbers.get(number, -1), {}).get("lr"), float
                )
                and "lr" in own
            ):
                judge.curve("learning rate", rate, own["lr"])
                break
        if no_update:
            judge.skip(Stage.UPDATE, no_update)
        elif not apart:
            judge.agree(
                Stage.UPDATE,
                max((min(d.relative, 1.0) for d in [total(each.values())]), default=0.0),
            )
        else:
            self._differ_in_update(apart, each, pairs, settings, update)

    def _differ_in_update(
        self,
        apart: dict[int, dict[str, str]],
        each: dict[int, Distance],
        pairs: list[tuple[Tensor, Tensor]],
        settings: Mapping[int, Settings],
        update: Update,
    ) -> None:
        judge, line = self._judge, [self._judge.watcher.lines.get("update")]
        names = [self._weights.names[number] for number in apart]
        size = total(each[number] for number in apart).relative
        place = names[0] if len(apart) < len(each) else None
        clauses = {name: text for own in reversed(apart.values()) for name, text in own.items()}
        new = {name: text for name, text in clauses.items() if name not in self._told}
        self._told |= clauses.keys()
        if new:
            theirs = {n: update.settings.get(self._counterparts.numbers[n], {}) for n in each}
            having = [n for n in each if words.other_settings(settings.get(n, {}), theirs[n])]
            whose = f" That is for {listed([self._weights.names[n] for n in having], 2)}."
            whose = whose if len(having) < len(each.keys() & settings.keys()) else ""
            cause = (
                f"{words.sentence(*new.values())}{whose} The updates differ {words.amount(size)}."
            )
            judge.differ(Stage.UPDATE, cause, place, size, " ".join(new), line)
            return
        if self._told or not pairs:  # the optimizer's state may still hold what was told
            known = next(kind for stage, kind in judge.ledger.found if stage is Stage.UPDATE)
            judge.differ(Stage.UPDATE, "", kind=known)
            return
        factor, rest = common_factor(pairs)
        how = (
            f"are {words.factor(factor)} times the baseline's"
            if rest < _PURE_FACTOR
            else f"differ {words.amount(size)}"
        )
        whose = f" of {listed(names, 2)}" if place else ""
        cause = f"With the same gradients, the updates{whose} {how}."
        if not any(norm(own) for _, own in pairs):
            cause = f"The variant does not update {listed(names, 2)}."
        numbers = self._counterparts.numbers
        first = next(iter(apart))
        if (first in settings) != (numbers[first] in update.settings):
            side = "variant" if first in settings else "baseline"
            cause += f" Only the {side} has {names[0]} in an optimizer that stepped."
        elif settings.get(first):
            cause += " The optimizers' settings agree."
        judge.differ(Stage.UPDATE, cause, place, size, "", line)


def _set_gradient(weight: Tensor, old: Tensor | None, scale: float, skipped: bool) -> None:
    """None is not zero to an optimizer, so it stays where the other arm has only zeros."""
    own = weight.grad
    if old is None:
        weight.grad = None if skipped or own is None or norm(own.to_dense()) else own
    elif own is None or own.is_sparse:
        if norm(old):
            given = (old * scale).to(weight)
            weight.grad = (
                given.to_sparse(own.sparse_dim())
                if own is not None
                else torch.empty_like(weight).copy_(given)
            )
    else:
        own.data.copy_(old if scale == 1 else old * scale)

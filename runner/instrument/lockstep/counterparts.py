"""The variant's weights and buffers, each held to its counterpart in the baseline."""

import math
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from runner.analysis.errors import listed
from runner.analysis.numerics.steps import Stage
from runner.analysis.report import step_wording as words
from runner.instrument.lockstep.judge import Judge
from runner.instrument.lockstep.measures import (
    EPSILONS,
    FINE,
    common_factor,
    distance,
    precision_of,
)
from runner.instrument.lockstep.passes import Findings
from runner.instrument.lockstep.records import NewWeight, Update
from runner.instrument.lockstep.repeating import set_values
from runner.instrument.lockstep.rounding import TIMES_THE_FLOOR, Errors, largest
from runner.instrument.lockstep.weights import match_weights


class Counterparts:
    def __init__(self, judge: Judge) -> None:
        self._judge, self._weights = judge, judge.watcher.weights
        self.numbers: dict[int, int] = {}
        """The baseline's number for each of the variant's."""
        self.known: dict[int, Tensor] = {}
        """The baseline's latest values, by the variant's number."""
        self._waiting: dict[int, NewWeight] = {}
        self._old_names: dict[int, str] = {}

    def offer(self, theirs: Mapping[int, NewWeight]) -> None:
        self._waiting |= theirs
        self._old_names |= {number: weight.name for number, weight in theirs.items()}

    def forget_old_offers(self) -> None:
        """Those of a model that the variant has not called at the same step."""
        self._waiting = {}
        for number in self.known.keys() - {number for number, _ in self._weights}:
            del self.known[number], self.numbers[number]

    def add(self, own: Mapping[int, NewWeight]) -> None:
        judge, apart, error = self._judge, {}, 0.0
        pairs = match_weights(own, self._waiting)
        for number, other in pairs.items():
            mine, theirs = own[number], self._waiting.pop(other)
            self.numbers[number], self.known[number] = other, theirs.value
            size = distance(theirs.value, mine.value).relative
            # A model that is first called late, such as an average, has had time to round.
            unit = EPSILONS[precision_of(mine.value, theirs.value)]
            if size > unit + 8 * FINE * math.sqrt(judge.watcher.step) + judge.noise(Stage.WEIGHTS):
                apart[number] = size
            else:
                error = max(error, size)
            if mine.name != theirs.name:
                judge.note_once(
                    "names",
                    "The weights have other names, such as "
                    f"{words.against(mine.name, theirs.name)}, and were matched by their values, "
                    "shapes and order.",
                )
        if apart:
            first = next(iter(apart))
            factor, rest = common_factor([(self.known[first], own[first].value)])
            how = (
                f"is {words.factor(factor)} times the baseline's"
                if rest < 1e-3
                else f"has values that differ {words.amount(apart[first])}"
            )
            whose = "a further model's" if first >= len(own) else "the model's"
            cause = f"At {whose} first call, {own[first].name} {how}."
            cause += (
                f" In all, {len(apart)} of its {len(own)} tensors differ." if len(apart) > 1 else ""
            )
            judge.differ(Stage.WEIGHTS, cause, own[first].name, apart[first], "values")
        elif pairs:
            judge.agree(Stage.WEIGHTS, error)
        for number in pairs:
            self.reset(number)

    def reset(self, number: int) -> None:
        tensor = self._weights.get(number)
        if tensor is not None and tensor.shape == self.known[number].shape:
            set_values(tensor, self.known[number])
            self._weights.mark_as_seen(number, tensor)
            torch.clear_autocast_cache()

    def changed(
        self, theirs: Mapping[int, Tensor], *, buffers_only: bool = False
    ) -> Iterator[tuple[int, Tensor, Tensor, Tensor]]:
        """Each that either arm has changed: its number and tensor, and the baseline's values
        before and now. It is reset afterwards.
        """
        own = self._weights.changed(buffers_only=buffers_only)
        for number, other in self.numbers.items():
            if (number in own or other in theirs) and (
                tensor := self._weights.get(number)
            ) is not None:
                before = self.known[number]
                now = self.known[number] = theirs.get(other, before)
                if tensor.shape == before.shape == now.shape:
                    yield number, tensor, before, now

    def without_counterparts(self, update: Update) -> str | None:
        """Why the arms cannot be given the same weights, if they cannot."""
        weights = self._weights
        if weights.unreadable:
            return f"{next(iter(weights.unreadable))} is sharded or quantized, and cannot be reset"
        taken = set(self.numbers.values())
        alone = {
            "variant": [
                weights.names[n]
                for n, x in weights
                if n not in self.numbers and x.is_leaf and x.grad is not None
            ],
            "baseline": [
                self._old_names[n]
                for n, g in update.gradients.items()
                if n not in taken and g is not None
            ],
        }
        if not any(alone.values()):
            return None
        cause = " ".join(
            f"Only the {side} has a weight of the shape of {listed(names, 3)}."
            for side, names in alone.items()
            if names
        )
        self._judge.differ(
            Stage.WEIGHTS, cause, (alone["variant"] or alone["baseline"])[0], None, "shapes"
        )
        return "the arms have different weights"

    def judge_buffers(self, theirs: Mapping[int, Tensor], found: Findings | None) -> None:
        """Without `found`, they are only reset."""
        judge, errors, changed = self._judge, Errors(), []
        for number, tensor, _, now in self.changed(theirs, buffers_only=True):
            changed.append(number)
            if found and not self._weights.names[number].endswith("num_batches_tracked"):
                errors["buffer", number] = distance(now, tensor).relative
        errors = largest(*judge.gather(errors))

        def beyond(floors: Errors) -> list[int]:
            least = 4 * FINE + judge.noise(Stage.FORWARD)
            return [
                n
                for n in self.numbers
                if errors.get(("buffer", n), 0)
                > TIMES_THE_FLOOR * floors.get(("buffer", n), 0) + least
            ]

        if found and beyond({}):
            floors = judge.rounding.floors(
                found.repeats,
                found.precision,
                lambda floors: not beyond(floors),
                kind="training",
                may_measure=not judge.ledger.has(Stage.FORWARD, "buffers"),
            )
            if apart := beyond(floors):
                self._differ_in_buffer(apart[0], errors["buffer", apart[0]], found)
        if found and any(errors.values()) and not judge.differs_at_this_step(Stage.FORWARD):
            judge.agree(
                Stage.FORWARD,
                min(max(errors.values()), judge.ledger.rounding.get(Stage.FORWARD) or FINE),
            )
        for number in changed:
            self.reset(number)

    def _differ_in_buffer(self, number: int, size: float, found: Findings) -> None:
        name = self._weights.names[number]
        module = name.rpartition(".")[0]
        holders = (
            (one, path)
            for one in found.calls
            for path in one.modules
            if path and f".{module}".endswith(f".{path}")
        )
        described = next((f" ({one.describe_module(path)})" for one, path in holders), "")
        cause = (
            f"The outputs agree, but the values of the buffer {name} differ "
            f"{words.amount(size)}{described}."
        )
        lines = found.calls[0].own.lines if found.calls else ()
        self._judge.differ(Stage.FORWARD, cause, module or name, size, "buffers", lines)

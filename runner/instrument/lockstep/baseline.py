"""The baseline's part: it runs as it would alone, and records each step for the variant."""

import torch
from torch import Tensor
from torch.optim import Optimizer

from runner.analysis.tensors.torch_internals import is_plain
from runner.cache.origins import package_versions
from runner.instrument.lockstep.channel import save, wait_for_other_arm
from runner.instrument.lockstep.measures import widened
from runner.instrument.lockstep.records import CallRecord, NewWeight, Settings, Update
from runner.instrument.lockstep.repeating import in_eval_mode
from runner.instrument.lockstep.step_watcher import LiveCall, StepWatcher, unscaled_by
from runner.instrument.lockstep.turns import hand_over
from runner.instrument.spec import RunSpec

EVALUATION_BYTES = 256 << 20
"""What is kept of the calls without gradients between two steps."""
_STEPS_AHEAD = 2


class Baseline(StepWatcher):
    @classmethod
    def is_wanted(cls, spec: RunSpec) -> bool:
        return spec.lockstep is not None and spec.lockstep.is_baseline

    def start(self) -> None:
        super().start()
        self._update, self._evaluation_bytes, self._has_evaluated = Update(), 0, False
        self._is_sent = False

    def add_weights(self, added: dict[int, NewWeight]) -> None:
        copies = {n: new._replace(value=new.value.to("cpu", copy=True)) for n, new in added.items()}
        (self._update if self._is_sent else self.passes).new_weights.update(copies)

    def run_call(self, live: LiveCall) -> object:
        record = live.record
        returned = self.compute(live)
        self.passes.calls.append(record)
        if live not in self.live:
            self.never_trains(record)
        return returned

    def never_trains(self, record: CallRecord) -> None:
        if self._evaluation_bytes > EVALUATION_BYTES:
            self.passes.calls.remove(record)
            self.passes.calls_left_out += 1
        self._evaluation_bytes += record.size_bytes

    def output_gradient(self, live: LiveCall, name: str, gradient: Tensor) -> None:
        if name in live.record.outputs and name not in live.inner_outputs:
            live.record.gradients.setdefault(name, []).append(widened(gradient) / self.factor)

    def after_roots(self) -> None:
        if not self.has_optimizer:  # the script may clear them before we next hear of it
            numbers = self.weights.numbers()
            self._keep_gradients({x: {} for x in numbers if x.requires_grad}, 1.0)
            self._update.by_hand = True

    def end_passes(self) -> None:
        passes, channel = self.passes, self.channel
        self._has_evaluated |= any(not (one.trained or one.training) for one in passes.calls)
        if passes.is_last and not self._has_evaluated:
            passes.calls += [again.record for again in in_eval_mode(self, self.live)]
        passes.seed = self.script_seed
        passes.buffers = self.weights.changed(buffers_only=True)
        passes.frozen = frozenset(n for n, tensor in self.weights if not tensor.requires_grad)
        if self.step == 1 or passes.is_last:
            passes.packages = package_versions()
        unread = channel.path("passes", self.step - _STEPS_AHEAD, channel.rank)
        wait_for_other_arm(self.settings, lambda: not unread.exists())
        save(passes, channel.path("passes", self.step, channel.rank))
        self._is_sent, self.is_over = True, passes.is_last
        if passes.is_last:
            hand_over(self.settings, self.step, waits=False)
        if passes.is_last and not passes.script_ended:  # other ranks may have more to send
            wait_for_other_arm(self.settings, bool)
        if self.settings.ended(baseline=False).exists() and not passes.script_ended:
            self.spec.end(tuple)

    def after_capture(self) -> None:
        self.spec.end(tuple)

    def take_gradients(
        self, groups: dict[Tensor, Settings], optimizer: Optimizer | None, *, skipped: bool
    ) -> None:
        self._keep_gradients(groups, unscaled_by(optimizer), skipped=skipped)

    def _keep_gradients(
        self, groups: dict[Tensor, Settings], scale: float, *, skipped: bool = False
    ) -> None:
        numbers, update = self.weights.numbers(), self._update
        for weight, settings in groups.items():
            number, gradient = numbers[weight], None if skipped else weight.grad
            if gradient is not None:
                gradient = gradient.detach() if is_plain(gradient) else gradient.to_dense()
                gradient = gradient.to("cpu", copy=True) if scale == 1 else (gradient / scale).cpu()
            update.gradients[number], update.settings[number] = gradient, settings
            update.skipped |= {number} if skipped else set()

    def end_step(self) -> None:
        update, self._update = self._update, Update()
        trained = (n for n, gradient in update.gradients.items() if gradient is not None)
        update.weights = self.weights.changed()
        update.weights |= {n: x for n in trained if (x := self.weights.get(n)) is not None}
        with torch.no_grad():
            save(update, self.channel.path("update", self.step, self.channel.rank))
        self._is_sent, self._evaluation_bytes = False, 0
        hand_over(self.settings, self.step)

"""Giving a plan's pairs their keys, by checking each arm where it will run."""

from collections.abc import Sequence
from dataclasses import dataclass

from runner.analysis.errors import InputError
from runner.config.plan import Pair, Plan, about, refuse_skips
from runner.config.schema import Arm
from runner.console import say
from runner.swapping.firing import never_fired
from runner.worker.orders import Answer, Check, Checked, Failure, KeyedArm


@dataclass(frozen=True)
class KeyedPair:
    """A planned pair whose arms are known to run."""

    planned: Pair
    baseline: KeyedArm
    variant: KeyedArm
    checked: Checked
    """What checking the baseline found."""
    gpu_workers: int | None

    @property
    def keyed_arms(self) -> tuple[KeyedArm, KeyedArm]:
        return self.baseline, self.variant

    @property
    def keys(self) -> tuple[str, str]:
        return self.baseline.key, self.variant.key


def checks(plan: Plan) -> list[Check]:
    arms = {_name(arm): arm for arm in plan.arms}
    return [Check(arm) for arm in arms.values()]


def with_keys(plan: Plan, answers: Sequence[Answer]) -> list[KeyedPair]:
    """`answers` are to `checks(plan)`. Refuses an arm that fails or never fires."""
    checked = {
        _name(order.arm): _passed(order.arm, answer)
        for order, answer in zip(checks(plan), answers, strict=True)
    }
    pairs, skips = [], list(plan.skips)
    for planned in plan.pairs:
        baseline, variant = checked[_name(planned.baseline)], checked[_name(planned.variant)]
        if reason := never_fired(baseline.fired, baseline.warnings):
            raise InputError(about(planned.baseline, reason))
        if reason := never_fired(variant.fired, variant.warnings):
            skips.append(planned.skip(reason))
            continue
        identity = variant.identity
        if planned.inference:
            identity = identity.evaluating(baseline.identity)
        arms = KeyedArm(planned.baseline, baseline.identity), KeyedArm(planned.variant, identity)
        limit = min(filter(None, (baseline.gpu_workers, variant.gpu_workers)), default=None)
        pairs.append(KeyedPair(planned, *arms, baseline, limit))
    refuse_skips(skips, [pair.planned for pair in pairs])
    data = [f"Data: {pair.checked.data}" for pair in pairs if pair.checked.data]
    for line in dict.fromkeys([*map(str, skips), *data]):
        say(line)
    return pairs


def _passed(arm: Arm, answer: Checked | Failure) -> Checked:
    if isinstance(answer, Checked):
        return answer
    if not answer.refused:
        raise ChildProcessError(about(arm, f"its first step failed.\n{answer.message}"))
    raise InputError(about(arm, answer.message) if arm.variant.rewrites else answer.message)


def _name(arm: Arm) -> str:
    return arm.model_dump_json()

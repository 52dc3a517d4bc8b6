"""Turning a plan's pairs into contests, by checking each arm where it will run."""

from collections.abc import Sequence
from dataclasses import dataclass

from runner.analysis.errors import InputError
from runner.config.plan import Pair, Plan, Skip, refuse_skips
from runner.config.schema import Arm, LoopArm
from runner.console import say
from runner.record.results import Result
from runner.swapping.firing import never_fired
from runner.worker.orders import Answer, Check, Checked, Failure, Subject


@dataclass(frozen=True)
class Contest:
    """A pair whose arms are known to run."""

    pair: Pair
    baseline: Subject
    variant: Subject
    checked: Checked
    """What checking the baseline found."""
    gpu_workers: int | None

    @property
    def subjects(self) -> tuple[Subject, Subject]:
        return self.baseline, self.variant

    @property
    def keys(self) -> tuple[str, str]:
        return self.baseline.key, self.variant.key


def checks(pairs: Sequence[Pair], *, probe: bool = True) -> list[Check]:
    arms = {_name(arm): arm for pair in pairs for arm in (pair.baseline, pair.variant)}
    return [Check(arm, probe) for arm in arms.values()]


def make_contests(plan: Plan, answers: Sequence[Answer]) -> list[Contest]:
    """`answers` are to `checks(plan.pairs)`. Refuses an arm that fails or never fires."""
    checked: dict[str, Checked] = {}
    for order, answer in zip(checks(plan.pairs), answers, strict=True):
        if isinstance(answer, Failure):
            where = f"variant={order.arm.variant.name} on task={order.arm.task.name}"
            if answer.refused:
                mine = bool(order.arm.variant.rewrites)
                raise InputError(f"{where}: {answer.message}" if mine else answer.message)
            raise ChildProcessError(f"The first step of {where} failed.\n{answer.message}")
        checked[_name(order.arm)] = answer

    contests, skips = [], list(plan.skips)
    for pair in plan.pairs:
        baseline, variant = checked[_name(pair.baseline)], checked[_name(pair.variant)]
        if isinstance(pair.variant, LoopArm):
            if reason := idle_rewrite(pair.baseline, baseline):
                raise InputError(reason)
            if reason := idle_rewrite(pair.variant, variant):
                arm = pair.variant
                skips.append(Skip(arm.variant.name, arm.task.name, reason, pair.optional))
                continue
        identity = variant.identity
        if pair.inference:
            identity = identity.evaluating(baseline.identity)
        subjects = Subject(pair.baseline, baseline.identity), Subject(pair.variant, identity)
        limit = min(filter(None, (baseline.gpu_workers, variant.gpu_workers)), default=None)
        contests.append(Contest(pair, *subjects, baseline, limit))
    refuse_skips(skips, [contest.pair for contest in contests])
    for variant_name, task in dict.fromkeys((skip.variant, skip.task) for skip in skips):
        say(f"Skipped {variant_name} on {task}, where it does not apply.")
    for description in dict.fromkeys(contest.checked.data for contest in contests):
        if description:
            say(f"Data: {description}")
    return contests


def idle_rewrite(arm: Arm, seen: Checked | Result) -> str | None:
    reason = never_fired(seen.fired, seen.warnings)
    return reason and f"variant={arm.variant.name} on task={arm.task.name}: {reason}"


def _name(arm: Arm) -> str:
    return arm.model_dump_json()

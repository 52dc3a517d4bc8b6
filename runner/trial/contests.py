"""Turning a plan's pairs into contests, by checking each arm where it will run."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from runner.analysis.errors import InputError
from runner.config.plan import Pair, Plan, Skip, refuse_skips
from runner.config.schema import Arm, LoopArm
from runner.console import say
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
    """`answers` are to `checks(plan.pairs)`. Refuses an arm that fails or would pass as harmless."""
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
            if reason := never_fired(pair.baseline, baseline.fired, baseline.warnings):
                raise InputError(reason)
            if reason := never_fired(pair.variant, variant.fired, variant.warnings):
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


def never_fired(
    arm: Arm, fired: Mapping[str, Mapping[str, int]], missed: Sequence[str]
) -> str | None:
    """Why the arm must be refused, if one of its rewrites was never used."""
    idle = [rewrite for rewrite, places in fired.items() if not places]
    if not idle:
        return None
    return " ".join(
        [
            f"variant={arm.variant.name}: the rewrite {idle[0]} never fires on "
            f"task={arm.task.name}, so it would be reported as harmless.",
            *missed,
            "Check that the model's forward uses that very function or module, and that where: "
            "matches the name of a module.",
        ]
    )


def _name(arm: Arm) -> str:
    return arm.model_dump_json()

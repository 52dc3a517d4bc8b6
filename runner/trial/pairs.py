"""Giving a plan's pairs their cache keys, by checking each arm where it will run."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from runner.analysis.errors import InputError
from runner.analysis.report.run_notes import word
from runner.config.plan import ArmPair, Plan, refuse_skips
from runner.execution.requests import Check, CheckedArm
from runner.instrument.run_failures import Failure
from runner.rewriting.rewrite import never_fired
from runner.tasks.interface import Arm, Preview


@dataclass(frozen=True)
class CheckedPair:
    planned: ArmPair
    baseline: CheckedArm
    variant: CheckedArm

    @property
    def arms(self) -> tuple[CheckedArm, CheckedArm]:
        return self.baseline, self.variant

    @property
    def keys(self) -> tuple[str, str]:
        return self.baseline.key, self.variant.key


def checks(plan: Plan) -> list[Check]:
    return list({repr(check): check for pair in plan.pairs for check in _checks(pair)}.values())


def _checks(pair: ArmPair) -> tuple[Check, Check]:
    evaluated_on = None if pair.mode.trains_variant else pair.baseline
    return Check(pair.baseline), Check(pair.variant, evaluated_on)


def checked_pairs(
    plan: Plan, answers: Sequence[CheckedArm | Failure], say: Callable[[str], None]
) -> tuple[list[CheckedPair], dict[str, str]]:
    """The pairs that can run; and why each variant that fails or never fires cannot, by its name.

    `answers` are to `checks(plan)`. Raises if a baseline cannot run, or no variant can.
    """
    checked = dict(zip(map(repr, checks(plan)), answers, strict=True))
    pairs, skips, errors = [], list(plan.skips), dict[str, Exception]()
    for planned in plan.pairs:
        old, new = (checked[repr(check)] for check in _checks(planned))
        baseline = _passed(planned.baseline, old)
        try:
            variant = _passed(planned.variant, new)
        except (InputError, ChildProcessError) as error:
            errors[str(planned.variant)] = error
            continue
        if reason := _never_fired(baseline.preview):
            raise InputError(planned.baseline.explain(reason))
        if reason := _never_fired(variant.preview):
            skips.append(planned.skip(reason))
            continue
        if not planned.mode.trains_variant:
            variant = replace(variant, identity=variant.identity.evaluated_on(baseline.identity))
        pairs.append(CheckedPair(planned, baseline, variant))
    for skip in list(skips):
        try:
            refuse_skips([skip], [pair.planned for pair in pairs])
        except InputError as error:
            errors[f"{skip.variant} on {skip.task}"] = error
            skips.remove(skip)
    if not pairs:
        raise next(iter(errors.values()))
    for name, why in errors.items():
        say(f"{name} gets no verdict, and the others go on. {why}")
    notes = [n for p in pairs for n in (p.baseline.preview.note, p.baseline.placement.note) if n]
    for line in dict.fromkeys([*map(str, skips), *notes]):
        say(line)
    return pairs, {name: str(why) for name, why in errors.items()}


def _never_fired(preview: Preview) -> str | None:
    return never_fired(preview.fired, list(map(word, preview.notes)))


def _passed(arm: Arm, answer: CheckedArm | Failure) -> CheckedArm:
    if isinstance(answer, CheckedArm):
        return answer
    if not answer.refused:
        raise ChildProcessError(arm.explain(f"its first step failed.\n{answer.message}"))
    raise InputError(arm.explain(answer.message) if arm.variant.rewrites else answer.message)

"""What `diff`, `ops`, `blame` and `port` ask of the workers on this machine, outside a trial."""

import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from runner.analysis.errors import InputError
from runner.config.plan import ArmPair, Plan, plan_for, refuse_skips
from runner.execution.context import Context
from runner.execution.launchers import Local
from runner.execution.pool import Pool, open_pool
from runner.execution.requests import Check, Request, TrainAndShare
from runner.instrument.run_failures import Cause, Failure
from runner.store.results import WEIGHTS, Results
from runner.store.trials import new_id
from runner.tasks.interface import Arm

T = TypeVar("T")


def inspect_pairs(
    plan: Plan,
    requests_for: Callable[[Arm, Arm, int], Sequence[Request[Any]]],
    say: Callable[[str], None],
    meanwhile: Callable[[], None] = lambda: None,
) -> tuple[list[tuple[ArmPair, Any]], bool]:
    """Each pair's last answer, and whether any has none. Raises only if no pair has one.

    `requests_for` is given a pair's baseline and variant, and a seed. `meanwhile` is called
    once the workers are busy.
    """
    context = Context.here(Path(plan.settings.results).absolute(), Path(tempfile.gettempdir()))
    requests = [requests_for(pair.baseline, pair.variant, plan.seeds[0]) for pair in plan.pairs]
    answers: list[Any] = [None] * len(requests)
    with open_pool(Local(), context) as pool:
        for turn in range(max(map(len, requests), default=0)):
            going = [
                n
                for n, own in enumerate(requests)
                if turn < len(own) and not isinstance(answers[n], Failure)
            ]
            wave = pool.start([requests[n][turn] for n in going]) if going else None
            meanwhile()
            for n, answer in zip(going, pool.answers(wave, say=say) if wave else (), strict=True):
                answers[n] = answer
    found, skips, errors = [], list(plan.skips), list[Exception]()
    for pair, answer in zip(plan.pairs, answers, strict=True):
        if not isinstance(answer, Failure):
            found.append((pair, answer))
        elif answer.cause is Cause.NOT_APPLICABLE:
            skips.append(pair.skip(answer.message))
        else:
            error = InputError if answer.refused else ChildProcessError
            alone = pair.variant == pair.baseline and len(plan.pairs) == 1
            errors.append(error(answer.message if alone else pair.variant.explain(answer.message)))
    for skip in skips:
        try:
            refuse_skips([skip], [pair for pair, _ in found])
            say(str(skip))
        except InputError as refusal:
            errors.append(refusal)
    if not found:
        raise errors[0]
    for failure in errors:
        say(f"Error: {failure}")
    return found, bool(errors)


def weights_to_port(arguments: Sequence[str], say: Callable[[str], None]) -> list[str]:
    """The setting that names them, if any is needed. It trains the baseline's first seed."""
    arm = plan_for(arguments, baseline_alone=True, evaluates=True).pairs[0].baseline
    if arm.mode.weights or not arm.task.can_evaluate:
        return []
    plan = plan_for([*arguments, "apply=inference"], baseline_alone=True)
    say(f"No weights= is given, so seed {plan.seeds[0]} of task={arm.task.name} is trained first.")
    folder = Path(plan.settings.results).absolute()
    with open_pool(Local(), Context.here(folder, folder / "scratch")) as pool:
        checked = _answer(pool, Check(plan.pairs[0].baseline))
        answer = _answer(pool, TrainAndShare(new_id(), checked, plan.seeds[:1]))
    results = Results(folder)
    if (result := results.load(answer)) and result.error:
        raise ChildProcessError(result.error)
    return [f"weights={results.attachments(answer) / WEIGHTS}"]


def _answer(pool: Pool, request: Request[T]) -> T:
    [answer] = pool.answers(pool.start([request]))
    if isinstance(answer, Failure):
        raise (InputError if answer.refused else ChildProcessError)(answer.message)
    return answer

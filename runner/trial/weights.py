"""Weights to port, where the task is our own loop and none are given."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

from runner.analysis.errors import InputError
from runner.config.plan import plan_for
from runner.execution.context import Context
from runner.execution.launchers import Local
from runner.execution.messages import Failure
from runner.execution.pool import Pool, open_pool
from runner.execution.requests import Check, Request, TrainAndShare
from runner.store.results import WEIGHTS, Results
from runner.store.trials import new_id

T = TypeVar("T")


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

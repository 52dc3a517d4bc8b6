"""Putting one question to the sample of each of a plan's pairs, on this machine."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from runner.analysis.errors import InputError
from runner.config.plan import ArmPair, Plan, refuse_skips
from runner.execution.context import Context
from runner.execution.launchers import Local
from runner.execution.messages import Cause, Failure
from runner.execution.pool import open_pool
from runner.execution.requests import Inspect
from runner.tasks.interface import Arm, Sample

T = TypeVar("T")


def inspect_pairs(
    plan: Plan, question: Callable[[Arm, Arm], Callable[[Sample], T]], say: Callable[[str], None]
) -> list[tuple[ArmPair, T]]:
    """`question` is given each pair's baseline and variant."""
    context = Context.here(Path(plan.settings.results).absolute(), Path(tempfile.gettempdir()))
    requests = [
        Inspect(*arms, plan.seeds[0], question(*arms), echo=True)
        for arms in ((pair.baseline, pair.variant) for pair in plan.pairs)
    ]
    with open_pool(Local(), context) as pool:
        answers = pool.answers(pool.start(requests))
    found, skips = [], list(plan.skips)
    for pair, answer in zip(plan.pairs, answers, strict=True):
        if not isinstance(answer, Failure):
            found.append((pair, answer))
        elif answer.cause is Cause.NOT_APPLICABLE:
            skips.append(pair.skip(answer.message))
        else:
            error = InputError if answer.refused else ChildProcessError
            raise error(pair.variant.explain(answer.message))
    refuse_skips(skips, [pair for pair, _ in found])
    for line in dict.fromkeys(map(str, skips)):
        say(line)
    return found

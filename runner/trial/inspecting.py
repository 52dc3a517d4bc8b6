"""Putting one question to the sample of each of a plan's pairs, on this machine."""

import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from runner.analysis.errors import InputError
from runner.config.plan import ArmPair, Plan, refuse_skips
from runner.execution.context import Context
from runner.execution.launchers import Local
from runner.execution.messages import Cause, Failure
from runner.execution.pool import open_pool
from runner.execution.requests import Request
from runner.tasks.interface import Arm


def inspect_pairs(
    plan: Plan,
    requests_for: Callable[[Arm, Arm, int], Sequence[Request[Any]]],
    say: Callable[[str], None],
) -> list[tuple[ArmPair, Any]]:
    """Each pair's last answer. `requests_for` is given its baseline and variant, and a seed."""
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
            for n, answer in zip(going, pool.answers(wave, say=say) if wave else (), strict=True):
                answers[n] = answer
    found, skips = [], list(plan.skips)
    for pair, answer in zip(plan.pairs, answers, strict=True):
        if not isinstance(answer, Failure):
            found.append((pair, answer))
        elif answer.cause is Cause.NOT_APPLICABLE:
            skips.append(pair.skip(answer.message))
        else:
            error = InputError if answer.refused else ChildProcessError
            alone = pair.variant == pair.baseline and len(plan.pairs) == 1
            raise error(answer.message if alone else pair.variant.explain(answer.message))
    refuse_skips(skips, [pair for pair, _ in found])
    for line in dict.fromkeys(map(str, skips)):
        say(line)
    return found

"""What `diff` and `ops` share: from settings to an answer for each variant, in this process."""

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

from runner.analysis.errors import InputError, NotApplicableError
from runner.config.plan import Pair, Plan, about, make_plan, refuse_skips
from runner.config.sweep import with_sweep
from runner.console import say
from runner.tracking.store import keep_private
from runner.worker.context import Context
from runner.worker.orders import Inspection


def plan_for(settings: Sequence[str], *, baseline_alone: bool = False) -> Plan:
    return with_sweep(settings, lambda sweep: make_plan(sweep, baseline_alone=baseline_alone))


def inspect_pairs(plan: Plan, kind: Literal["diff", "ops"], **asked: Any) -> list[dict[str, Any]]:
    """Each pair's answer, led by the names of its task and arms."""
    from runner.inspection.arms import inspect_arms
    from runner.worker.check import check_arm
    from runner.worker.failures import as_failure
    from runner.worker.warm import WarmWorker

    keep_private()
    results = Path(plan.settings.results).absolute()
    worker = WarmWorker(Context.here(results, attempt="inspection"))
    answers: list[tuple[Pair, dict[str, Any]]] = []
    skips = list(plan.skips)
    for pair in plan.pairs:
        try:
            with quiet_stdout():
                check_arm(pair.variant, worker)
                order = Inspection.of(pair, kind, plan.seeds[0], **asked)
                answers.append((pair, inspect_arms(order, worker)))
        except NotApplicableError as error:
            skips.append(pair.skip(str(error)))
        except InputError as error:
            raise InputError(about(pair.variant, str(error))) from None
        except ChildProcessError:
            raise
        except Exception as error:
            raise ChildProcessError(as_failure(error).message) from None
    refuse_skips(skips, [pair for pair, _ in answers])
    for line in dict.fromkeys(map(str, skips)):
        say(line)
    return [
        {
            "task": pair.variant.task.name,
            "baseline": pair.baseline.variant.name,
            "variant": pair.variant.variant.name,
            "settings": pair.swept,
            **answer,
        }
        for pair, answer in answers
    ]


def heading(answer: dict[str, Any]) -> str:
    swept = "".join(f", {key}={value}" for key, value in answer["settings"].items())
    against = f" against {answer['baseline']}" * (answer["baseline"] != answer["variant"])
    return f"{answer['variant']}{against} on {answer['task']}{swept}"


@contextmanager
def quiet_stdout() -> Iterator[None]:
    """What the user's code prints must not get into our JSON."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)

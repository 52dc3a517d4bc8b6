"""What `diff` and `ops` share: from settings to an answer for each variant, in this process."""

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

from runner.analysis.errors import InputError
from runner.config.plan import Pair, Plan, Skip, make_plan, refuse_skips
from runner.config.sweep import with_sweep
from runner.console import say
from runner.tracking.store import keep_private
from runner.worker.job import Context
from runner.worker.orders import Inspection


def plan_for(settings: Sequence[str], *, baseline_alone: bool = False) -> Plan:
    return with_sweep(settings, lambda sweep: make_plan(sweep, baseline_alone=baseline_alone))


def inspect_pairs(plan: Plan, kind: Literal["diff", "ops"], **asked: Any) -> list[dict[str, Any]]:
    """Each pair's answer, led by the names of its task and arms."""
    from runner.inspection.arms import inspect_arms
    from runner.worker.bench import Bench
    from runner.worker.check import identify
    from runner.worker.failures import describe

    keep_private()
    results = Path(plan.settings.results).absolute()
    bench = Bench(Context.here(results, attempt="inspection"))
    answers: list[tuple[Pair, dict[str, Any]]] = []
    skips = list(plan.skips)
    for pair in plan.pairs:
        arm = pair.variant
        try:
            with quiet_stdout():
                identify(arm, bench)
                answers.append(
                    (pair, inspect_arms(Inspection.of(pair, kind, plan.seeds[0], **asked), bench))
                )
        except InputError as error:
            reason = f"variant={arm.variant.name} on task={arm.task.name}: {error}"
            if "never fires" not in reason:
                raise InputError(reason) from None
            skips.append(Skip(arm.variant.name, arm.task.name, reason, pair.optional))
        except ChildProcessError:
            raise
        except Exception as error:
            raise ChildProcessError(describe(error).message) from None
    refuse_skips(skips, [pair for pair, _ in answers])
    for skip in skips:
        say(f"Skipped {skip.variant} on {skip.task}, where it does not apply.")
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

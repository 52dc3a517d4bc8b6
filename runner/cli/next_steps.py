"""The command to type after a verdict that finds fault."""

import shlex
from collections.abc import Iterator, Sequence

from runner.analysis.report.findings import Findings
from runner.config.inline import split_command
from runner.config.plan import Plan

_FAR_FROM_ROUNDING = 0.01
_ONLY_FOR_A_VERDICT = (
    "margin=", "require=", "max_changed=", "task.item", "out=", "seed=", "stop=", "budget=",
    "alpha=", "fresh=", "variant=",
)  # fmt: skip


def without_the_question(settings: Sequence[str]) -> list[str]:
    """Those that say what runs, and not which variant or how it is judged."""
    return [word for word in settings if not word.startswith(_ONLY_FOR_A_VERDICT)]


def next_steps(plan: Plan, findings: Findings, arguments: Sequence[str]) -> Iterator[str]:
    variants = {pair.variant.variant.name: pair.variant for pair in plan.pairs}
    for c in findings.comparisons:
        arm, error = variants[c.labels.variant], c.outputs and c.outputs.error
        at_fault = c.verdict == "worse" or (error and error.relative > _FAR_FROM_ROUNDING)
        if not at_fault or len(arm.variant.rewrites) < 1 + arm.mode.trains_variant:
            continue
        ours, command = split_command(arguments)
        named = [word for word in ours if word.startswith("variant=")]
        words = without_the_question(ours)
        words += named if plan.inline.rewrites else [f"variant={arm.variant.name}"]
        line = shlex.join(["seedtrial", "blame", *words, *(["--", *command] if command else [])])
        if arm.mode.trains_variant:
            yield f"To rank its rewrites, and get each alone as a variant for a trial: {line}"
        else:
            yield f"To find the rewrite and the layer at fault: {line}"
        return

"""The main job: train the arms over the seeds, and give a verdict."""

import shlex
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from typing import NoReturn

from tqdm import tqdm

from runner.analysis.report.findings import Findings
from runner.analysis.report.text import as_text
from runner.cli.console import Exit, answer, deferred_interrupts, say
from runner.config.inline import split_command
from runner.config.plan import Plan, plan_for
from runner.tasks.interface import CompilesOtherwiseError, TrainsNothingError
from runner.trial.engine import run_trial
from runner.trial.executor import Listener

_SECONDS_A_LINE = 15
_FAR_FROM_ROUNDING = 0.01
_ONLY_FOR_A_VERDICT = (
    "margin=", "require=", "max_changed=", "task.item", "out=", "seed=", "stop=", "budget=",
    "alpha=", "fresh=", "variant=",
)  # fmt: skip


def main(arguments: Sequence[str], *, evaluates: bool = False) -> Exit:
    plan = plan_for(arguments, evaluates=evaluates)
    try:
        findings, status = run(plan)
    except TrainsNothingError as reason:
        say(f"{reason} So it is evaluated once for each arm, as seedtrial evaluate would at once.")
        return main([a for a in arguments if a != "apply=training"], evaluates=True)
    except CompilesOtherwiseError as reason:
        say(f"{reason} So the runs are made again with it on, as task.compile=true would at once.")
        others = [a for a in arguments if a != "task.compile=false"]
        return main(["task.compile=true", *others], evaluates=evaluates)
    for line in _next_steps(plan, findings, arguments):
        say(line)
    return status


def run(plan: Plan) -> tuple[Findings, Exit]:
    with deferred_interrupts() as interrupted, closing(_Terminal(plan, interrupted)) as terminal:
        findings = run_trial(plan, terminal)
    if interrupted():
        say("Interrupted. Finished runs are kept: run the same command again to resume.")
        return findings, Exit.INTERRUPTED
    if findings.troubled:
        say("Runs are missing. Finished ones are kept, and the same command runs the rest.")
        return findings, Exit.FAILED
    if findings.refused:
        return findings, Exit.BAD_INPUT
    met = findings.meets(plan.settings.require, plan.settings.max_changed)
    return findings, Exit.DONE if met else Exit.NOT_MET


class _Terminal(Listener):
    """Shows progress as a bar on a terminal, and as plain lines elsewhere."""

    def __init__(self, plan: Plan, interrupted: Callable[[], bool]) -> None:
        self._settings, self._interrupted = plan.settings, interrupted
        self._bar: tqdm[NoReturn] | None = None
        self._done, self._started, self._last_line = 0, 0.0, 0.0

    def note(self, text: str) -> None:
        say(text)

    def progress(self, done: int, total: int) -> None:
        now = time.monotonic()
        if self._bar is None:
            self._bar = tqdm(total=total, unit="run", smoothing=0.05, disable=None, leave=False)
            self._started = self._last_line = now
        advanced, self._done, self._bar.total = done - self._done, done, total
        self._bar.update(advanced)
        due = done in (1, total) or now - self._last_line > _SECONDS_A_LINE
        if advanced and due and not sys.stderr.isatty():
            self._last_line, elapsed = now, now - self._started
            line = f"{done}/{total} runs in {tqdm.format_interval(elapsed)}"
            left = tqdm.format_interval(elapsed / done * (total - done))
            say(f"{line}, about {left} left" if 1 < done < total else line)

    def concluded(self, findings: Findings) -> None:
        self.close()
        answer(as_text(findings, self._settings.require, self._settings.max_changed))

    def interrupted(self) -> bool:
        return self._interrupted()

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()


def without_the_question(settings: Sequence[str]) -> list[str]:
    """Those that say what runs, and not which variant or how it is judged."""
    return [word for word in settings if not word.startswith(_ONLY_FOR_A_VERDICT)]


def _next_steps(plan: Plan, findings: Findings, arguments: Sequence[str]) -> Iterator[str]:
    """The command to type after a verdict that finds fault."""
    variants = {pair.variant.variant.name: pair.variant for pair in plan.pairs}
    for c in findings.comparisons:
        arm, error = variants[c.labels.variant], c.outputs and c.outputs.error
        at_fault = c.verdict == "worse" or (error and error.relative > _FAR_FROM_ROUNDING)
        deployed = c.outputs and c.outputs.deployed
        if deployed and deployed.is_in_the_file:
            own = [
                "variant=onnxruntime",
                f"variant.file={deployed.file}",
                "--",
                *plan.inline.command,
            ]
            yield from [f"To find the node at fault: seedtrial blame {shlex.join(own)}"] * bool(
                plan.inline.command
            )
        in_a_file = bool(c.outputs and c.outputs.inside and arm.mode.is_evaluation)
        if not at_fault or (
            len(arm.variant.rewrites) < 1 + arm.mode.trains_variant and not in_a_file
        ):
            continue
        ours, command = split_command(arguments)
        named = [word for word in ours if word.startswith("variant=")]
        words = without_the_question(ours)
        words += named if plan.inline.rewrites else [f"variant={arm.variant.name}"]
        if c.outputs and c.outputs.inside and not c.outputs.inside.is_beyond_rounding:
            moved = [int(one.item) + 1 for one in c.outputs.worst if one.item.isdecimal()]
            words += [f"--items={min(moved)}"] if moved else []  # the first batch showed nothing
        line = shlex.join(["seedtrial", "blame", *words, *(["--", *command] if command else [])])
        if arm.mode.trains_variant:
            yield f"To rank its rewrites, and get each alone as a variant for a trial: {line}"
        elif in_a_file:
            yield f"To rank the nodes at fault: {line}"
        else:
            yield f"To find the rewrite and the layer at fault: {line}"
        return

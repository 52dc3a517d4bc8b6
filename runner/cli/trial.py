"""The main job: train the arms over the seeds, and give a verdict."""

import sys
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from typing import NoReturn

from tqdm import tqdm

from runner.analysis.report.findings import Findings
from runner.analysis.report.text import as_text
from runner.cli.console import Exit, answer, answer_next_steps, deferred_interrupts, program, say
from runner.config.plan import Plan, plan_for
from runner.tasks.interface import CompilesOtherwiseError, TrainsNothingError
from runner.trial.engine import run_trial
from runner.trial.executor import Listener

_SECONDS_A_LINE = 15


def main(arguments: Sequence[str], *, evaluates: bool = False) -> Exit:
    plan = plan_for(arguments, evaluates=evaluates)
    try:
        findings, status = run(plan)
    except TrainsNothingError as reason:
        say(f"{reason} So each arm is evaluated once. Next time, use seedtrial evaluate.")
        return main([a for a in arguments if a != "apply=training"], evaluates=True)
    except CompilesOtherwiseError as reason:
        say(f"{reason} Starting again with it on. Next time, add task.compile=true.")
        others = [a for a in arguments if a != "task.compile=false"]
        return main(["task.compile=true", *others], evaluates=evaluates)
    answer_next_steps(findings.next_steps, after_a_gate=plan.line.has("require=", "max_changed="))
    return status


def run(plan: Plan) -> tuple[Findings, Exit]:
    with deferred_interrupts() as interrupted, closing(_Terminal(plan, interrupted)) as terminal:
        findings = run_trial(plan, terminal)
    say(f"Dashboard: {program()} ui")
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

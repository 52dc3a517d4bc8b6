"""The main job: train the arms over the seeds, and give a verdict."""

from collections.abc import Sequence
from contextlib import closing

from runner.analysis.report.findings import Findings
from runner.analysis.report.text import as_text
from runner.cli.console import answer, say
from runner.cli.exits import Exit
from runner.cli.interrupts import Interrupts
from runner.cli.next_steps import next_steps
from runner.cli.progress import Progress
from runner.config.plan import Plan, plan_for
from runner.tasks.interface import TrainsNothingError
from runner.trial.engine import run_trial
from runner.trial.listener import Listener


def main(arguments: Sequence[str], *, evaluates: bool = False) -> Exit:
    plan = plan_for(arguments, evaluates=evaluates)
    try:
        findings, status = run(plan)
    except TrainsNothingError as reason:
        say(f"{reason} So it is evaluated once for each arm, as seedtrial evaluate would at once.")
        return main([a for a in arguments if a != "apply=training"], evaluates=True)
    for line in next_steps(plan, findings, arguments):
        say(line)
    return status


def run(plan: Plan) -> tuple[Findings, Exit]:
    with Interrupts() as interrupts, closing(Progress()) as progress:
        findings = run_trial(plan, _Terminal(plan, interrupts, progress))
    if interrupts.requested:
        say("Interrupted. Finished runs are kept: run the same command again to resume.")
        return findings, Exit.INTERRUPTED
    if findings.troubled:
        say("Runs are missing. Finished ones are kept, and the same command runs the rest.")
        return findings, Exit.FAILED
    met = findings.meets(plan.settings.require, plan.settings.max_changed)
    return findings, Exit.DONE if met else Exit.NOT_MET


class _Terminal(Listener):
    def __init__(self, plan: Plan, interrupts: Interrupts, progress: Progress) -> None:
        self._plan, self._interrupts, self._progress = plan, interrupts, progress

    def note(self, text: str) -> None:
        say(text)

    def progress(self, done: int, total: int) -> None:
        self._progress.show(done, total)

    def concluded(self, findings: Findings) -> None:
        self._progress.close()
        answer(as_text(findings, self._plan.settings.require, self._plan.settings.max_changed))

    def interrupted(self) -> bool:
        return self._interrupts.requested

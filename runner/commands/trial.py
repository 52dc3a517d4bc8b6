"""The main job: train the arms over the seeds, and give a verdict."""

import shlex
from collections.abc import Sequence

from hydra_plugins.seedtrial_sweeper import Sweep
from runner.config.plan import make_plan
from runner.config.sweep import with_sweep
from runner.exits import Exit


def main(arguments: Sequence[str]) -> Exit:
    def run(sweep: Sweep) -> Exit:
        plan = make_plan(sweep)
        from runner.trial.driver import run_trial  # slow to import, and bad input needs none of it

        return run_trial(plan, sweep, shlex.join(["python", "-m", "runner", *arguments]))

    return with_sweep(arguments, run)

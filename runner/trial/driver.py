"""A trial from its plan to its exit status."""

import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hydra_plugins.seedtrial_sweeper import Sweep
from runner.analysis.errors import InputError, listed
from runner.config.plan import Plan
from runner.config.schema import ExternalArm, ScriptTask, Settings
from runner.console import answer, say
from runner.exits import Exit
from runner.record import outputs
from runner.record.results import Result, Results
from runner.record.trials import State, TrialRecord, Trials
from runner.tracking.delivery import Delivery
from runner.tracking.store import keep_private
from runner.trial.edits import edited_config, edited_inputs
from runner.trial.interrupts import Interrupts
from runner.trial.ledger import Ledger
from runner.trial.pairs import KeyedPair, checks, with_keys
from runner.trial.pool import Pool, open_pool
from runner.trial.resume import begin

if TYPE_CHECKING:
    from runner.trial.schedule import Schedule

Diffs = dict[tuple[str, str], dict[str, Any]]


def run_trial(plan: Plan, sweep: Sweep, command: str) -> Exit:
    settings = plan.settings
    folder = Path(settings.results).absolute()
    outputs.check(Path(settings.out or "outputs/new"))
    if settings.out:
        outputs.clear(Path(settings.out))
    trials, results = Trials(folder), Results(folder, on_damage=say)
    keep_private()  # the user's script may use MLflow too
    devices = {arm.device for arm in plan.arms}
    with Interrupts() as interrupts, ExitStack() as claim:
        with open_pool(sweep, folder, devices, interrupts) as pool:
            if pool.launcher.local:  # guess now, or joblib would start its workers twice
                pool.workers = _workers(plan, (), pool)
            else:
                say("Checking the arms on the launcher's first job.")
            checking = pool.launch(checks(plan), workers=1)
            # The slow imports are made while the worker imports torch.
            delivery = Delivery(settings.experiment, trials, results)
            from runner.trial.schedule import Schedule

            pairs = with_keys(plan, pool.wait(checking))
            pool.workers = _workers(plan, pairs, pool)
            record = claim.enter_context(
                begin(plan, pairs, command, delivery.place, trials, results)
            )
            pool.join_trial(record.id)
            outputs.clear(Path(record.out))  # a resumed trial has a partial verdict there
            ledger = Ledger(pairs, plan.seeds, results, record.id)
            for reason in ledger.recall(fresh=settings.fresh):
                say(reason)
            schedule = Schedule(ledger, settings)
            try:
                diffs, stopped = _train(
                    plan, sweep, pool, ledger, schedule, lambda: delivery.begin(record)
                )
            except InputError as error:
                _refuse(error, ledger, record, trials, delivery)
                raise
        met = _publish(ledger, schedule, settings, record, trials, diffs, delivery)
    if interrupts.requested:
        say("Interrupted. Finished runs are kept: run the same command again to go on.")
        return Exit.INTERRUPTED
    if stopped or ledger.crashes or ledger.changed:
        say("Runs are missing. Finished ones are kept, and the same command trains the rest.")
        return Exit.FAILED
    return Exit.DONE if met else Exit.NOT_MET


def _workers(plan: Plan, pairs: Sequence[KeyedPair], pool: Pool) -> int:
    if plan.settings.workers != "auto":
        return plan.settings.workers
    arms = [keyed.arm for pair in pairs for keyed in pair.keyed_arms]
    scripts = [a for a in arms if isinstance(a, ExternalArm) and isinstance(a.task, ScriptTask)]
    if not all("{run_dir}" in " ".join(arm.arguments) for arm in scripts):
        say(
            "Scripts may share a checkpoint folder, so they run one at a time. To use every core, "
            "pass {run_dir} in task.args, or set workers."
        )
        return 1
    limits = [limit for pair in pairs if (limit := pair.gpu_workers)]
    threads = max(pair.variant.threads for pair in plan.pairs)
    return pool.launcher.capacity(threads, min(limits, default=None))


def _train(
    plan: Plan,
    sweep: Sweep,
    pool: Pool,
    ledger: Ledger,
    schedule: "Schedule",
    opened: Callable[[], Callable[[Result], None]],
) -> tuple[Diffs, bool]:
    """Returns the diffs for the report, and whether training was cut short."""
    from runner.trial.diffs import diffs
    from runner.trial.waves import StoppedError, Waves

    waves, found, outdated, stopped = Waves(pool, ledger, schedule), {}, {}, False
    try:
        waves.train(opened)
        found = diffs(ledger, pool)
        outdated = edited_inputs(ledger, pool) if ledger.arrived else {}
    except (StoppedError, KeyboardInterrupt) as reason:
        stopped = True
        if str(reason):
            say(str(reason))
        waves.gather()
    ledger.drop_stale(outdated | edited_config(ledger, plan, sweep))
    if ledger.changed:
        changes = listed(sorted(ledger.changed), 6)
        say(f"Changed while the trial ran: {changes}. Runs from before that are left out.")
    return found, stopped


def _refuse(
    error: InputError, ledger: Ledger, record: TrialRecord, trials: Trials, delivery: Delivery
) -> None:
    from runner.trial.soundness import ContaminatedError

    if isinstance(error, ContaminatedError):
        ledger.stored.set_aside(r.id for r in ledger.results.values() if r.trial == record.id)
    record = record.model_copy(update={"state": State.REFUSED, "ended": time.time()})
    trials.save(record)
    delivery.withdraw(record)


def _publish(
    ledger: Ledger,
    schedule: "Schedule",
    settings: Settings,
    record: TrialRecord,
    trials: Trials,
    diffs: Diffs,
    delivery: Delivery,
) -> bool:
    """Give the verdict everywhere. Returns whether `require` is met."""
    from runner.analysis.report.files import render
    from runner.analysis.report.text import as_text
    from runner.trial.conclusion import conclude

    earlier = [trial for trial in trials.all() if trial.started < record.started]
    findings, used = conclude(ledger, schedule, settings, record, earlier, diffs)
    answer(as_text(findings, settings.require))
    rendered = render(findings)
    outputs.write(trials.outputs(record.id), rendered)
    outputs.write(Path(record.out), rendered)
    ending = {
        "state": State.PARTIAL if findings.partial else State.FINISHED,
        "ended": time.time(),
        "used": [result.id for result in used],
        "verdict": findings.to_dict(),
    }
    record = record.model_copy(update=ending)
    trials.save(record)
    verb = "Scored" if all(pair.planned.inference for pair in ledger.pairs) else "Trained"
    say(f"{verb} {findings.trained} runs and reused {findings.reused}.")
    say(f"Report: {Path(record.out, 'report.html')}")
    delivery.end(record)
    return findings.meets(settings.require)

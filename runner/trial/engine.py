"""A trial, as a function from a plan to its findings."""

import json
import time
from bisect import bisect
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

from runner.analysis.errors import InputError, counted, listed
from runner.analysis.report.charts import charts_of
from runner.analysis.report.files import render
from runner.analysis.report.findings import Findings
from runner.analysis.statistics.interval import MIN_SEEDS
from runner.config.plan import Plan, edited_arms, refuse_what_needs_fixed_weights
from runner.execution.context import Context
from runner.execution.launchers import launcher_for
from runner.execution.pool import Pool, open_pool
from runner.execution.worker import Host
from runner.store import outputs
from runner.store.results import Result, Results
from runner.store.tracking.logger import MlflowLogger
from runner.store.trials import State, TrialRecord, Trials
from runner.tasks.interface import ContaminatedError
from runner.trial.conclusion import conclude, same_runs
from runner.trial.executor import Executor, Listener, StoppedError
from runner.trial.final_checks import Diffs, final_checks
from runner.trial.next_steps import after_a_verdict
from runner.trial.pairs import CheckedPair, checked_pairs, checks
from runner.trial.procedures import procedure_for
from runner.trial.rereading import reread
from runner.trial.resume import begin
from runner.trial.runs import RunTable
from runner.trial.schedule import Schedule, duration, seconds_by_seed


def run_trial(plan: Plan, listener: Listener | None = None) -> Findings:
    """Run what the plan lacks, store the verdict and its report, and log them to MLflow.

    Raises `InputError` if no verdict could be trusted. A trial that is cut short gives partial
    findings, and the same plan resumes it.
    """
    settings, listener = plan.settings, listener or Listener()
    began = time.monotonic()
    refuse_what_needs_fixed_weights(plan)
    folder = Path(settings.results).absolute()
    outputs.check(Path(settings.out or "outputs/new"))
    if settings.out:
        outputs.clear(Path(settings.out))
    trials, results = Trials(folder), Results(folder, on_damage=listener.note)
    context = Context.here(folder, folder / "scratch")
    launcher = launcher_for(plan.sweep, context.scratch, {a.resources.device for a in plan.arms})
    diffs: Diffs = {}
    edits: dict[str, list[str]] = {}
    with ExitStack() as claim, ExitStack() as refusals:
        with open_pool(launcher, context, listener.interrupted) as pool:
            if not launcher.local:
                listener.note("Checking the arms on the launcher's first job.")
            checking = pool.start(checks(plan))
            # MLflow is slow to import, and so is torch in the workers meanwhile.
            logger = MlflowLogger(settings.experiment, trials, results, listener.note)
            pairs, refused = checked_pairs(plan, pool.answers(checking), listener.note)
            pool.workers = _workers(plan, pairs, pool, listener)
            hashes = Host.of(context).hashes
            record = claim.enter_context(
                begin(plan, pairs, logger.destination, trials, results, hashes, listener.note)
            )
            outputs.clear(Path(record.out))  # a resumed trial has a partial verdict there
            table = RunTable(pairs, plan.seeds, results, record.id, hashes)
            table.refused |= refused
            _reuse(table, context.attempt, listener, fresh=settings.fresh)
            schedule, stopped = Schedule(table, settings), False
            executor = Executor(pool, table, schedule, listener, lambda r: logger.add(r, record))
            refusals.enter_context(_recording_refusal(table, trials, logger))
            try:
                executor.run_first_seed(budgeted=settings.budget is not None)
                if settings.budget:
                    record = _fit_to_budget(settings.budget, began, record, table, pool, listener)
                    trials.save(record)
                    schedule.plan_looks()
                executor.run_opening_seeds()
                logger.begin(record)
                executor.run_the_rest(settings.margin)
                diffs, edits = final_checks(table, pool)
            except (StoppedError, KeyboardInterrupt) as reason:
                stopped = True
                if str(reason):
                    listener.note(str(reason))
            _discard_edited(plan, table, edits, listener)
        earlier = [trial for trial in trials.all() if trial.started < record.started]
        findings, used = conclude(table, schedule, settings, record, earlier, diffs)
        refusals.close()
        judged = {key for pair in table.pairs for key in pair.keys}
        crashed = any(key in judged or not one.refused for (key, _), one in table.crashes.items())
        findings = replace(findings, troubled=bool(stopped or crashed or table.edited))
        findings = replace(findings, next_steps=after_a_verdict(plan, findings))
        listener.concluded(findings)
        record = _store(findings, used, record, trials, earlier, plan.files)
        verb = "Trained" if any(p.planned.mode.trains_variant for p in pairs) else "Scored"
        listener.note(f"{verb} {counted(findings.trained, 'run')} and reused {findings.reused}.")
        listener.note(f"Report: {Path(record.out, 'report.html')}")
        logger.end(record)
        for mode in {pair.mode for pair in plan.pairs}:
            procedure_for(mode, table).clean_up(record, earlier)
    return findings


def _reuse(table: RunTable, attempt: str, listener: Listener, *, fresh: bool) -> None:
    """Enter the stored results that still hold, and say why others do not."""
    reasons = list(table.reuse(fresh=fresh))
    for count, result in enumerate(() if fresh else reread(table, attempt), 1):
        if result.score_line and count == 1:
            listener.note(f"Read {result.score} from: {result.score_line}")
        table.enter(result)
        reasons = [f"Read the scores of {counted(count, 'stored run')} again, and reran none."]
    for reason in reasons:
        listener.note(reason)


def _fit_to_budget(
    budget: float, began: float, record: TrialRecord, table: RunTable, pool: Pool, to: Listener
) -> TrialRecord:
    """Plan the seeds that fit. A resumed trial keeps those that it planned.

    Only times go into this, and no score, so the plan is as good as one made beforehand.
    """
    left = max(budget - (time.monotonic() - began), 0)
    count = record.budgeted_seeds or max(bisect(seconds_by_seed(table, pool.workers), left), 1)
    note = f"A budget of {duration(budget)} fits {counted(count, 'seed')}."
    if count < MIN_SEEDS:
        note += f" That is too few for any but a large gap: a verdict takes {MIN_SEEDS}."
    to.note(note)
    table.seeds = table.seeds[:count]
    return record.model_copy(update={"seeds": list(table.seeds), "budgeted_seeds": count})


def _workers(plan: Plan, pairs: Sequence[CheckedPair], pool: Pool, listener: Listener) -> int:
    arms, asked = [checked for pair in pairs for checked in pair.arms], plan.settings.workers
    if asked == "auto" and all(checked.arm.mode.is_evaluation for checked in arms):
        return 1  # each run has all the threads
    for needs in (checked.arm.needs for checked in arms):
        if needs.one_at_a_time and (asked == "auto" or (needs.never_overlap and asked > 1)):
            listener.note(needs.one_at_a_time)
            return 1
    if asked != "auto":
        return asked
    room = [c.placement.gpus * c.preview.workers_a_gpu for c in arms if c.placement.gpus]
    threads = max(checked.arm.resources.threads * (checked.arm.needs.gpus or 1) for checked in arms)
    return pool.launcher.capacity(threads, min(room, default=None))


def _discard_edited(
    plan: Plan, table: RunTable, edits: dict[str, list[str]], listener: Listener
) -> None:
    arms = edited_arms(plan)
    config = {key: [f"the config of {c}"] for key, c in table.arms.items() if c.arm in arms}
    table.discard_stale(edits | config)
    if table.edited:
        changes = listed(sorted(table.edited), 6)
        listener.note(f"Changed while the trial ran: {changes}. Runs from before are left out.")


@contextmanager
def _recording_refusal(table: RunTable, trials: Trials, logger: MlflowLogger) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        if isinstance(error, ContaminatedError):
            own = (name for key in table.arms for name in table.stored.ids(key, having=table.trial))
            table.stored.set_aside(own)
        if record := trials.load(table.trial):
            record = record.model_copy(update={"state": State.REFUSED, "ended": time.time()})
            trials.save(record)
            logger.refuse(record)
        raise


def _store(
    findings: Findings,
    used: Sequence[Result],
    record: TrialRecord,
    trials: Trials,
    earlier: Sequence[TrialRecord],
    files: Mapping[str, bytes],
) -> TrialRecord:
    names, verdict = [result.id for result in used], json.loads(json.dumps(findings.to_dict()))
    same, pictures = same_runs(earlier, record, names), None
    if same and same.verdict and same.verdict["comparisons"] == verdict["comparisons"]:
        pictures = outputs.pictures(trials.outputs(same.id))
    rendered = render(findings, pictures) | dict(files)
    outputs.write(trials.outputs(record.id), rendered)
    outputs.write(Path(record.out), rendered)
    ending = {
        "state": State.PARTIAL if findings.partial else State.FINISHED,
        "ended": time.time(),
        "used": names,
        "verdict": verdict,
    }
    record = record.model_copy(update=ending)
    trials.save_charts(record.id, charts_of(findings))
    trials.save(record)
    return record

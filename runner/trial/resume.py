"""Beginning a trial, or going on with the one that the same command left unfinished."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from runner.config.plan import Plan
from runner.console import say
from runner.record.files import digest
from runner.record.reads import Witness
from runner.record.results import Results
from runner.record.secrets import redact
from runner.record.trials import State, TrialRecord, Trials, new_id
from runner.trial.contests import Contest


@contextmanager
def begin(
    plan: Plan,
    contests: Sequence[Contest],
    command: str,
    store: str,
    trials: Trials,
    results: Results,
) -> Iterator[TrialRecord]:
    """The trial's saved record. No other command can take the trial until this ends."""
    settings, pairs = plan.settings, [contest.keys for contest in contests]
    planned = digest([pairs, plan.seeds, settings.stop, settings.fresh])

    def saved(trial: str, started: float) -> TrialRecord:
        record = TrialRecord(
            id=trial,
            title=_title(contests),
            command=redact(command),
            started=started,
            plan=planned,
            pairs=pairs,
            seeds=list(plan.seeds),
            settings={key: redact(str(value)) for key, value in settings if value is not None},
            store=store,
            out=settings.out or f"outputs/{trial}",
        )
        trials.save(record)
        return record

    for last in [record for record in trials.all() if record.plan == planned][-1:]:
        if last.state in (State.UNFINISHED, State.PARTIAL) and not _edited_since(last, results):
            with trials.claim(last.id) as mine:
                if mine:
                    say(f"Going on with the unfinished trial {last.id}.")
                    yield saved(last.id, last.started)
                    return
    trial = new_id()
    with trials.claim(trial):
        yield saved(trial, time.time())


def _edited_since(record: TrialRecord, results: Results) -> bool:
    witness = Witness()
    own = (result for key in record.keys for result in results.under(key, having=record.id))
    return any(witness.changed(result.reads) for result in own)


def _title(contests: Sequence[Contest]) -> str:
    variants = list(dict.fromkeys(contest.variant.identity.variant for contest in contests))
    tasks = dict.fromkeys(contest.variant.identity.task for contest in contests)
    names = ", ".join(variants) if len(variants) <= 3 else f"{len(variants)} variants"
    return f"{names} on {', '.join(tasks)}"

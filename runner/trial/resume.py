"""Beginning a trial, or going on with the one that the same command left unfinished."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from runner.config.plan import Plan
from runner.console import say
from runner.record.files import fingerprint
from runner.record.reads import Witness
from runner.record.results import Results
from runner.record.secrets import redact
from runner.record.trials import State, TrialRecord, Trials, new_id
from runner.trial.pairs import KeyedPair


@contextmanager
def begin(
    plan: Plan,
    pairs: Sequence[KeyedPair],
    command: str,
    store: str,
    trials: Trials,
    results: Results,
) -> Iterator[TrialRecord]:
    """The trial's saved record. No other command can take the trial until this ends."""
    settings, keys = plan.settings, [pair.keys for pair in pairs]
    planned = fingerprint([keys, plan.seeds, settings.stop, settings.fresh])

    def saved(trial: str, started: float) -> TrialRecord:
        record = TrialRecord(
            id=trial,
            title=_title(pairs),
            command=redact(command),
            started=started,
            plan=planned,
            pairs=keys,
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


def _title(pairs: Sequence[KeyedPair]) -> str:
    variants = list(dict.fromkeys(pair.variant.identity.variant for pair in pairs))
    tasks = dict.fromkeys(pair.variant.identity.task for pair in pairs)
    names = ", ".join(variants) if len(variants) <= 3 else f"{len(variants)} variants"
    return f"{names} on {', '.join(tasks)}"

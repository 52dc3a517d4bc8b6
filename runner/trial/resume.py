"""Beginning a trial, or resuming the one that the same command left unfinished."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from runner.cache.fingerprints import FileHashes, fingerprint
from runner.config.plan import Plan
from runner.secrets import redact
from runner.store.results import Results
from runner.store.trials import State, TrialRecord, Trials, new_id
from runner.trial.pairs import CheckedPair
from runner.trial.runs import EditDetector


@contextmanager
def begin(
    plan: Plan,
    pairs: Sequence[CheckedPair],
    store: str,
    trials: Trials,
    results: Results,
    hashes: FileHashes,
    say: Callable[[str], None],
) -> Iterator[TrialRecord]:
    """The trial's saved record. No other command can take the trial until this ends."""
    settings, keys = plan.settings, [pair.keys for pair in pairs]
    planned = fingerprint([keys, plan.seeds, settings.stop, settings.fresh, settings.budget])

    def saved(trial: str, started: float, budgeted_seeds: int | None = None) -> TrialRecord:
        record = TrialRecord(
            id=trial,
            title=_title(pairs),
            command=redact(plan.command),
            started=started,
            plan=planned,
            pairs=keys,
            seeds=list(plan.seeds),
            budgeted_seeds=budgeted_seeds,
            settings={key: redact(str(value)) for key, value in settings if value is not None},
            store=store,
            out=settings.out or f"outputs/{trial}",
        )
        trials.save(record)
        return record

    for last in [record for record in trials.all() if record.plan == planned][-1:]:
        unfinished = last.state in (State.UNFINISHED, State.PARTIAL)
        if unfinished and not _edited_since(last, results, EditDetector(hashes, results.root)):
            with trials.claim(last.id) as mine:
                if mine:
                    say(f"Resuming the unfinished trial {last.id}.")
                    yield saved(last.id, last.started, last.budgeted_seeds)
                    return
    trial = new_id()
    with trials.claim(trial):
        yield saved(trial, time.time())


def _edited_since(record: TrialRecord, results: Results, detector: EditDetector) -> bool:
    own = (result for key in record.keys for result in results.under(key, having=record.id))
    return any(map(detector.edits, own))


def _title(pairs: Sequence[CheckedPair]) -> str:
    variants = list(dict.fromkeys(pair.variant.identity.variant for pair in pairs))
    tasks = dict.fromkeys(pair.variant.arm.task.title for pair in pairs)
    names = ", ".join(variants) if len(variants) <= 3 else f"{len(variants)} variants"
    return f"{names} on {', '.join(tasks)}"

"""Scoring stored runs again, where a command differs from theirs only in how it reads the score."""

import os
import shutil
from collections.abc import Iterator
from contextlib import suppress

from runner.execution.requests import CheckedArm
from runner.store.files import storing
from runner.store.results import Result, Status, trial_of
from runner.trial.runs import RunTable


def reread(table: RunTable, attempt: str) -> Iterator[Result]:
    """Store a new result for each planned run whose score can be read from an older run."""
    for checked in table.arms.values():
        for old in _candidates(table, checked):
            if table.has_ended(checked, old.seed) or not table.is_current(old):
                continue
            own = {"identity": checked.identity, "trial": table.trial, "attempt": attempt}
            new = old.model_copy(update=own | {"reread": old.reread or old.id})
            source, folder = map(table.stored.attachments, (old.id, new.id))
            with storing(folder), suppress(FileNotFoundError):
                shutil.copytree(source, folder, symlinks=True, copy_function=_link_or_copy)
            if (outcome := checked.arm.task.reread(new, folder)) is None:
                shutil.rmtree(folder, ignore_errors=True)
                continue
            result = Result.model_validate(dict(new) | dict(outcome))
            table.stored.save(result)
            yield result


def _candidates(table: RunTable, checked: CheckedArm) -> list[Result]:
    """Newest first. Runs that another trial could not reuse serve only the very next one."""
    if not (reading := checked.arm.task.reading()):
        return []
    own = checked.identity
    keys = [own.key] + [
        other.identity.key
        for other in table.stored.relatives(own)
        if other.identity.environment == own.environment
        and {key for key, _ in other.identity.config.items() ^ own.config.items()} <= reading.keys()
    ]
    names = [
        name for key in keys for name in table.stored.ids(key) if trial_of(name) != table.trial
    ]
    names.sort(key=lambda name: table.stored.path(name).stat().st_mtime_ns, reverse=True)
    last = dict.fromkeys(name for name in names if trial_of(name) == trial_of(names[0]))
    found = list(
        filter(None, map(table.stored.load, last if checked.arm.needs.no_reuse else names))
    )
    corrects_it = all(result.reading != reading for result in found if result.id in last)

    def serves(result: Result) -> bool:
        reusable = not checked.arm.needs.no_reuse and result.reads and result.reads.complete
        return bool(reusable) or (corrects_it and result.id in last)

    return [
        result
        for result in filter(serves, found)
        if result.seed in table.seeds
        and not result.source  # it holds a comparison with one very run
        and result.reading not in ({}, reading)
        and (result.unread or result.status is not Status.CRASHED)
        and not (result.reads and result.reads.from_other_runs)
    ]


def _link_or_copy(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copy2(source, target)

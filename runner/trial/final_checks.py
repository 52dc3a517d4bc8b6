"""A trial's last wave: each pair's `diff` for the report, and a search for edited inputs."""

import importlib
from typing import Any

from runner.analysis.numerics.difference import Difference
from runner.cache.code import PACKAGE
from runner.cache.fingerprints import file_fingerprint, fingerprint
from runner.execution.inspecting import Inspect
from runner.execution.lockstep import Compared, InLockstep
from runner.execution.pool import Pool
from runner.execution.requests import FindEdits, Request
from runner.inspection.questions import DiffOptions, DiffQuestion
from runner.instrument.run_failures import Cause, Failure
from runner.store import files
from runner.tasks.interface import Arm
from runner.trial.executor import StoppedError
from runner.trial.runs import RunTable


class StoredDiff(files.Stored):
    """A pair's `diff`, kept so that a repeated trial runs nothing."""

    difference: Difference | None = None
    why_not: str | None = None


Diffs = dict[tuple[str, str], StoredDiff]
"""By the keys of each pair."""
_DIFF_CODE = (
    "analysis/numerics/*",
    "analysis/tensors/*",
    "analysis/report/run_notes",
    "analysis/report/step_wording",
    "inspection/*",
    "instrument/lockstep/*",
)
"""A diff is stored in words, so even a reworded message makes it anew."""


def final_checks(table: RunTable, pool: Pool) -> tuple[Diffs, dict[str, list[str]]]:
    """The diffs, and by each arm's key what has been edited since it was checked."""
    code = [file_fingerprint(p) for part in _DIFF_CODE for p in sorted(PACKAGE.glob(f"{part}.py"))]
    diffs: Diffs = {}
    lacking = {}
    for pair in (pair for pair in table.pairs if pair.planned.mode.apply != "evaluation"):
        runs, _ = table.paired(pair, table.seeds)
        for old, new in zip(runs.baseline[:1], runs.variant, strict=False):
            # It is as fresh as the results that it is filed under.
            ran = [result.reread or result.id for result in (old, new)]
            path = pool.context.results / "diffs" / f"{fingerprint([*ran, code])}.json"
            try:
                diffs[pair.keys] = files.load(path, StoredDiff)
            except files.DamagedFileError:
                lacking[pair.keys] = path, _request(*runs.arms, new.seed)
    arms = table.arms if table.new else {}
    requests: list[Request[Any]] = [request for _, request in lacking.values()]
    requests += map(FindEdits, arms.values())
    if not requests:
        return diffs, {}
    wave = pool.start(requests)
    for slow in ("scipy.stats", "runner.analysis.report.plots") if table.new else ():
        importlib.import_module(slow)  # while the workers are busy
    answers, edits = iter(pool.answers(wave)), {}
    for (keys, (path, _)), answer in zip(lacking.items(), answers, strict=False):
        if isinstance(answer, Failure):
            diffs[keys] = StoredDiff(why_not=answer.message)
        else:
            diffs[keys] = StoredDiff(
                difference=answer.difference if isinstance(answer, Compared) else answer
            )
        if not isinstance(answer, Failure) or answer.refused:
            files.save(path, diffs[keys])
    for key, answer in zip(arms, answers, strict=True):
        if isinstance(answer, Failure) and answer.cause is Cause.STOPPED:
            raise StoppedError(f"The inputs could not be checked for edits. {answer.message}")
        edits[key] = [answer.message] if isinstance(answer, Failure) else answer
    return diffs, edits


def _request(baseline: Arm, variant: Arm, seed: int) -> Request[Any]:
    if not variant.task.shares_a_process_with(baseline.task):
        return InLockstep(baseline, variant, seed)
    question = DiffQuestion.of(baseline, variant, DiffOptions(brief=True))
    return Inspect(baseline, variant, seed, question, follow=True)

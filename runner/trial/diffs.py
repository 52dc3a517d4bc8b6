"""Each pair's `diff`, for the report. It is kept, so that a repeated trial runs nothing."""

from pathlib import Path
from typing import Any

from runner.record import files
from runner.record.files import Stored
from runner.trial.ledger import Ledger
from runner.trial.pool import Pool
from runner.trial.scores import Scores
from runner.worker.code import PACKAGE
from runner.worker.orders import Failure, Inspection


class _Kept(Stored):
    diff: dict[str, Any]


def diffs(ledger: Ledger, pool: Pool) -> dict[tuple[str, str], dict[str, Any]]:
    sources = (
        path
        for part in ("analysis/numerics", "inspection")
        for path in (PACKAGE / part).glob("*.py")
    )
    code = [files.file_fingerprint(path) for path in sorted(sources)]
    found = {}
    wanted: dict[tuple[str, str], tuple[Inspection, Path]] = {}
    for pair in ledger.pairs:
        scores = Scores.of(pair, ledger, ledger.seeds)
        if not scores.variant:
            continue
        # It is as fresh as the results that it is filed under.
        name = files.fingerprint([scores.baseline[0].id, scores.variant[0].id, code])
        path = pool.context.results / "diffs" / f"{name}.json"
        try:
            found[pair.keys] = files.load(path, _Kept).diff
        except files.DamagedFileError:
            wanted[pair.keys] = Inspection.of(pair.planned, "diff", scores.variant[0].seed), path
    answers = pool.wait(pool.launch([order for order, _ in wanted.values()])) if wanted else []
    for (keys, (_, path)), answer in zip(wanted.items(), answers, strict=True):
        failed = isinstance(answer, Failure)
        found[keys] = {"unavailable": answer.message} if failed else answer
        if not failed or answer.refused:
            files.save(path, _Kept(diff=found[keys]))
    return found

"""A trial's last wave: each pair's `diff` for the report, and a search for edited inputs."""

from pathlib import Path
from typing import Any

from runner.analysis.numerics.difference import Difference
from runner.cache.code import PACKAGE
from runner.cache.fingerprints import file_fingerprint, fingerprint
from runner.execution.inspecting import Inspect
from runner.execution.messages import Cause, Failure
from runner.execution.pool import Pool, Wave
from runner.execution.requests import FindEdits, Request
from runner.inspection.questions import DiffOptions, DiffQuestion
from runner.store import files
from runner.trial.runs import RunTable
from runner.trial.training import StoppedError


class StoredDiff(files.Stored):
    """It is kept, so that a repeated trial runs nothing."""

    difference: Difference | None = None
    why_not: str | None = None


class Closing:
    def __init__(self) -> None:
        self.diffs: dict[tuple[str, str], StoredDiff] = {}
        self.edits: dict[str, list[str]] = {}
        """By the key of each arm that they affect."""
        self._paths: dict[tuple[str, str], Path] = {}
        self._keys: list[str] = []
        self._wave: Wave[Any] | None = None

    def start(self, table: RunTable, pool: Pool) -> None:
        parts = ("analysis/numerics", "analysis/tensors", "inspection")
        code = [file_fingerprint(p) for part in parts for p in sorted(PACKAGE.glob(f"{part}/*.py"))]
        code.append(file_fingerprint(PACKAGE / "analysis/report/run_notes.py"))
        requests: dict[object, Request[Any]] = {}
        for pair in (pair for pair in table.pairs if pair.planned.mode.apply != "evaluation"):
            runs, _ = table.paired(pair, table.seeds)
            for old, new in zip(runs.baseline[:1], runs.variant, strict=False):
                # It is as fresh as the results that it is filed under.
                ran = [result.reread or result.id for result in (old, new)]
                path = pool.context.results / "diffs" / f"{fingerprint([*ran, code])}.json"
                try:
                    self.diffs[pair.keys] = files.load(path, StoredDiff)
                except files.DamagedFileError:
                    self._paths[pair.keys] = path
                    question = DiffQuestion.of(*runs.arms, DiffOptions(brief=True))
                    requests[pair.keys] = Inspect(*runs.arms, new.seed, question, follow=True)
        if table.new:
            self._keys = list(table.arms)
            requests |= {key: FindEdits(checked) for key, checked in table.arms.items()}
        self._wave = pool.start(list(requests.values())) if requests else None

    def wait(self, pool: Pool) -> None:
        answers = iter(pool.answers(self._wave) if self._wave else ())
        for (keys, path), answer in zip(self._paths.items(), answers, strict=False):
            if isinstance(answer, Failure):
                self.diffs[keys] = StoredDiff(why_not=answer.message)
            else:
                self.diffs[keys] = StoredDiff(difference=answer)
            if not isinstance(answer, Failure) or answer.refused:
                files.save(path, self.diffs[keys])
        for key, answer in zip(self._keys, answers, strict=True):
            if isinstance(answer, Failure) and answer.cause is Cause.STOPPED:
                raise StoppedError(f"The inputs could not be checked for edits. {answer.message}")
            self.edits[key] = [answer.message] if isinstance(answer, Failure) else answer

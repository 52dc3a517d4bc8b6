"""Trial files: what each trial planned, used and concluded."""

import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from enum import Enum
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from pydantic import Field

from runner.analysis.outputs.changes import OutputError
from runner.analysis.report.charts import Charts
from runner.analysis.statistics.comparison import ArmSummary, Support
from runner.store import files
from runner.store.files import Stored


class State(str, Enum):
    UNFINISHED = "unfinished"
    """Running, or killed."""
    PARTIAL = "partial"
    """It ended with runs missing. The same command resumes it."""
    FINISHED = "finished"
    REFUSED = "refused"
    """Its first runs showed that it was set up wrongly."""


class StoredComparison(Stored):
    """The fields of a comparison in `verdict.json` that are read back."""

    task: str
    baseline: str
    variant: str
    verdict: str
    gap: float | None
    interval: tuple[float, float] | None
    seeds: int
    unit: str
    sentence: str
    pvalue: float | None
    margin: float | None
    support: Support
    predictions_changed: float | None = None
    output_error: OutputError | None = None
    metric: str = "score"
    title: str | None = None
    pvalue_threshold: float | None = None
    baseline_scores: ArmSummary | None = None
    variant_scores: ArmSummary | None = None


class _StoredCharts(Stored):
    comparisons: list[Charts]


class TrialRecord(Stored):
    id: str
    title: str
    command: str
    started: float
    plan: str
    """A fingerprint of the planned runs, by which the same command finds it again."""
    pairs: list[tuple[str, str]]
    """The keys of each comparison's baseline and variant."""
    seeds: list[int]
    budgeted_seeds: int | None = None
    """How many were found to fit in the budget."""
    settings: dict[str, str]
    store: str
    """A fingerprint of the MLflow store and experiment that it is logged to."""
    out: str
    state: State = State.UNFINISHED
    ended: float | None = None
    used: list[str] = Field(default_factory=list)
    """The results behind the verdict."""
    verdict: dict[str, Any] | None = None
    """What `verdict.json` holds."""

    @property
    def comparisons(self) -> list[StoredComparison]:
        found = self.verdict["comparisons"] if self.verdict else []
        return [StoredComparison.model_validate(comparison) for comparison in found]

    @property
    def keys(self) -> list[str]:
        return list(dict.fromkeys(key for pair in self.pairs for key in pair))


def new_id() -> str:
    return f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}"


class Trials:
    """The trial files in a results folder."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder / "trials"

    def outputs(self, trial: str) -> Path:
        """Where a copy of the trial's report and tables is kept, whatever happens to `out`."""
        return self._folder / trial / "outputs"

    def save(self, record: TrialRecord) -> None:
        files.save(self._folder / record.id / "trial.json", record)

    def load(self, trial: str) -> TrialRecord | None:
        try:
            return files.load(self._folder / trial / "trial.json", TrialRecord)
        except files.DamagedFileError:
            return None

    def save_charts(self, trial: str, charts: list[Charts]) -> None:
        files.save(self._folder / trial / "charts.json", _StoredCharts(comparisons=charts))

    def charts(self, trial: str) -> list[Charts]:
        """The series that the dashboard draws for each comparison."""
        try:
            return files.load(self._folder / trial / "charts.json", _StoredCharts).comparisons
        except files.DamagedFileError:
            return []

    def all(self) -> list[TrialRecord]:
        """Oldest first."""
        records = (self.load(path.parent.name) for path in self._folder.glob("*/trial.json"))
        return sorted(filter(None, records), key=lambda record: record.started)

    def is_damaged(self, trial: str) -> bool:
        return (self._folder / trial / "trial.json").exists() and not self.load(trial)

    @contextmanager
    def claim(self, trial: str) -> Iterator[bool]:
        """Hold a trial against other commands. Gives False if one of them holds it."""
        lock = FileLock(self._folder / trial / "lock")
        try:
            with files.storing(self._folder / trial):
                (self._folder / trial).mkdir(parents=True, exist_ok=True)
                with suppress(Timeout):
                    lock.acquire(blocking=False)
            yield lock.is_locked
        finally:
            lock.release()

"""The report of `diff`: a run in MLflow, and for two runs in lockstep also a folder."""

import importlib
import json
import tempfile
import time
from pathlib import Path

from runner.analysis.errors import InputError
from runner.analysis.numerics.difference import FORMAT, Difference
from runner.analysis.numerics.steps import Ledger
from runner.analysis.report.files import render_diff
from runner.analysis.report.next_step import NextStep
from runner.analysis.report.text import diff_as_markdown
from runner.cli.console import say
from runner.cli.inspection import heading, names
from runner.config.plan import ArmPair, Plan
from runner.execution.lockstep import Compared
from runner.secrets import redact
from runner.store.files import StorageError, storing, write_whole
from runner.store.results import Results
from runner.store.tracking.entries import Entry, diff_entry
from runner.store.tracking.logger import MlflowLogger
from runner.store.trials import Trials, new_id
from runner.tasks.interface import Arm
from runner.telemetry import turn_off_telemetry

_MARK = "diff.json"
_LOGS = ("baseline.log", "variant.log")
_FILES = (_MARK, "report.html", "steps.png", "items.png", *_LOGS)
"""Those of a report's folder."""


class DiffReports:
    def __init__(self, plan: Plan, command: str) -> None:
        self._plan, self._command, self._began = plan, redact(command), time.time()
        self._root = Path(plan.settings.out or f"outputs/{new_id()}")

    def folder_for(self, variant: Arm) -> Path:
        """Emptied of an earlier report, which must not be taken for this one."""
        folder = self._folder(variant)
        with storing(folder):
            taken = [folder / name for name in _FILES if (folder / name).exists()]
            if taken and not _is_ours(folder / _MARK):
                raise InputError(
                    f"{taken[0]} would be replaced, and diff did not write it. Choose another out."
                )
            for path in taken:
                path.unlink()
        write_whole(folder / _MARK, json.dumps({"format": FORMAT, "steps_compared": None}).encode())
        return folder.absolute()

    def prepare(self) -> None:
        """Does the slow imports, which is best done while the arms run."""
        turn_off_telemetry()
        for name in ("mlflow", "runner.analysis.report.plots"):
            importlib.import_module(name)

    def write(self, pair: ArmPair, answer: Difference | Compared, steps: list[NextStep]) -> None:
        in_lockstep = isinstance(answer, Compared)
        compared = answer if isinstance(answer, Compared) else Compared(answer, Ledger())
        found, title = compared.difference, heading(pair)
        files = render_diff(found, compared.ledger, title, self._command, steps)
        files[_MARK] = json.dumps(names(pair) | found.to_dict(), indent=2).encode()
        summary = diff_as_markdown(found, self._command, steps)
        entry = diff_entry(title, self._command, summary, found, compared.ledger, self._began)
        with tempfile.TemporaryDirectory() as scratch:
            folder = self._folder(pair.variant) if in_lockstep else Path(scratch)
            for name, content in files.items():
                write_whole(folder / name, content)
            if in_lockstep:
                say(f"Report: {folder / 'report.html'}, beside each arm's log.")
            self._log(
                entry, [folder / name for name in (*files, *_LOGS) if (folder / name).exists()]
            )

    def _log(self, entry: Entry, files: list[Path]) -> None:
        settings = self._plan.settings
        results = Path(settings.results).absolute()
        try:
            logger = MlflowLogger(settings.experiment, Trials(results), Results(results), say)
            logger.add_report(entry, files)
        except (StorageError, InputError) as error:
            say(f"The report is not in MLflow. {error}")

    def _folder(self, variant: Arm) -> Path:
        variants = [pair.variant for pair in self._plan.pairs]
        return self._root / str(variants.index(variant) + 1) if len(variants) > 1 else self._root


def _is_ours(path: Path) -> bool:
    try:
        return "steps_compared" in json.loads(path.read_bytes())
    except (OSError, ValueError, TypeError):
        return False

"""The folder, and the MLflow run, that hold the report on two runs in lockstep."""

import json
import time
from pathlib import Path

from runner.analysis.errors import InputError
from runner.analysis.numerics.difference import FORMAT
from runner.analysis.report.files import render_steps
from runner.cli.console import say
from runner.cli.inspection import heading, names
from runner.config.plan import ArmPair, Plan
from runner.execution.lockstep import Compared
from runner.secrets import redact
from runner.store.files import StorageError, storing, write_whole
from runner.store.results import Results
from runner.store.tracking.entries import diff_entry
from runner.store.tracking.logger import MlflowLogger
from runner.store.trials import Trials, new_id
from runner.tasks.interface import Arm

_MARK = "diff.json"
_FILES = (_MARK, "report.html", "steps.png", "items.png", "baseline.log", "variant.log")


class StepReports:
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
                    f"{taken[0]} would be replaced, and is not diff's. Choose another out."
                )
            for path in taken:
                path.unlink()
        write_whole(folder / _MARK, json.dumps({"format": FORMAT, "steps_compared": None}).encode())
        return folder.absolute()

    def write(self, pair: ArmPair, compared: Compared) -> None:
        found, folder = compared.difference, self._folder(pair.variant)
        if compared.failure:
            say(f"Error: {compared.failure}")
        files = render_steps(found, compared.ledger, heading(pair), self._command)
        files[_MARK] = json.dumps(names(pair) | found.to_dict(), indent=2).encode()
        for name, content in files.items():
            write_whole(folder / name, content)
        say(f"Report: {folder / 'report.html'}, beside each arm's log.")
        settings = self._plan.settings
        results = Path(settings.results).absolute()
        entry = diff_entry(heading(pair), self._command, found, compared.ledger, self._began)
        try:
            logger = MlflowLogger(settings.experiment, Trials(results), Results(results), say)
            logger.add_report(entry, [folder / n for n in _FILES if (folder / n).exists()])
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

"""Removing the recorded outputs that no later evaluation can use."""

from collections.abc import Sequence

from runner.store.results import MODEL_OUTPUTS
from runner.store.trials import State, TrialRecord
from runner.trial.runs import RunTable


def drop_old_outputs(table: RunTable, record: TrialRecord, earlier: Sequence[TrialRecord]) -> None:
    """Recorded outputs are large. Those of earlier evaluations stay only if they can be reused."""
    if not any(checked.arm.mode.is_evaluation for checked in table.arms.values()):
        return
    for trial in (t for t in earlier if t.state in (State.FINISHED, State.REFUSED)):
        for name in (n for key, _ in trial.pairs for n in table.stored.ids(key, having=trial.id)):
            if (
                name not in record.used
                and (table.stored.attachments(name) / MODEL_OUTPUTS).exists()
            ):
                result = table.stored.load(name)
                if not (result and result.reusable and table.is_current(result)):
                    table.stored.drop_outputs(name)

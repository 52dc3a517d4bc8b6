"""The saved view of MLflow's table of runs that has a row for each trial, evaluation and diff."""

import json

from runner.store.tracking.entries import KIND

NAME = "seedtrial"
TAG = f"mlflow.sharedViewState.{NAME}"
"""The experiment's tag in which MLflow keeps a saved view."""
ANSWERS = f"tags.`{KIND}` != 'run'"
"""A search filter for the entries that hold an answer."""
_METRICS = (
    "gap", "interval_low", "interval_high", "margin", "seeds", "baseline_score", "variant_score",
)  # fmt: skip


def saved_view() -> str:
    columns = [f"tags.`{name}`" for name in ("kind", "metric")]
    columns += [f"metrics.`{name}`" for name in _METRICS]
    widths = {"attributes.`Run Name`": 360} | dict.fromkeys(columns, 110)
    state = {
        "searchFilter": ANSWERS,
        "selectedColumns": columns,
        "columnOrder": list(widths),
        "columnWidths": widths,
    }
    return json.dumps(
        {"name": "seedtrial: all answers", "createdAt": 0, "state": json.dumps(state)}
    )

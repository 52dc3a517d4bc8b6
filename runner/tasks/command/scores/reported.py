"""A reported score as a run's outcome, and the score in what a function returned."""

import math
from collections.abc import Mapping

from runner.analysis.errors import InputError, suggest
from runner.analysis.logs.choosing import COUNTERS, ReportedScore
from runner.secrets import redact
from runner.store.results import Outcome, Status
from runner.tasks.command.details import observed, with_observed

_MOST_POINTS = 200


def scored(outcome: Outcome, score: ReportedScore) -> Outcome:
    finite = {name: value for name, value in score.metrics.items() if math.isfinite(value)}
    line, label = (text and redact(text)[-500:] for text in (score.line, score.label))
    how = observed(outcome).diverged
    ended_well = score.metric in finite and not how
    curve = [value for value in score.curve if math.isfinite(value)]
    reading = {
        "status": Status.FINISHED if ended_well else Status.DIVERGED,
        "metric": score.metric,
        "score": finite[score.metric] if ended_well else None,
        "score_precision": score.precision,
        "score_line": line if not how else None,
        "metrics": {} if how else finite,
        "score_curve": curve[:: -(len(curve) // _MOST_POINTS + 1)][::-1] if len(curve) > 1 else [],
        "error": how,
        "refused": False,
        "unread": False,
    }
    seen = {"precision": score.precision, "label": label, "out_of": score.out_of}
    return with_observed(outcome.model_copy(update=reading), **seen)


def returned_score(returned: Mapping[str, float] | float, metric: str | None) -> ReportedScore:
    if not isinstance(returned, Mapping):
        return ReportedScore(metric or "score", {metric or "score": returned})
    names = [name for name in returned if name.lower() not in COUNTERS]
    if metric is None and len(names) != 1:
        raise InputError(
            f"The returned dict has {len(names)} possible scores ({', '.join(names)}). Name one "
            "with task.metric."
        )
    if metric is not None and metric not in returned:
        raise InputError(
            f"The returned dict has no number under task.metric={metric}. "
            + suggest(metric, returned)
        )
    return ReportedScore(metric or names[0], dict(returned))

"""Numbers that a run reported, and the score among them."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from decimal import Decimal

from runner.secrets import redact
from runner.store.results import Outcome, Status
from runner.tasks.command.details import observed, with_observed

NOT_FINITE = r"[-+]?\b(?:nan|inf(?:inity)?)\b"
NUMBER = re.compile(rf"[-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?|{NOT_FINITE}", re.I)
_MOST_POINTS = 200


@dataclass(frozen=True)
class NamedNumber:
    name: str
    value: Decimal
    record: int
    """The same for the numbers of one line, dict or row, and larger for later ones."""
    line: str
    is_key: bool = False
    """The name is a key or a column, and so is spelt exactly."""
    about: str | None = None
    """In a phrase such as "accuracy on the test set", the word that names the metric."""
    out_of: int | None = None


@dataclass(frozen=True)
class ReportedScore:
    metric: str
    metrics: dict[str, float]
    """The score is the one under `metric`."""
    line: str | None = None
    precision: float = 0.0
    label: str | None = None
    out_of: int | None = None
    curve: Sequence[float] = field(default_factory=list)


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


def last_digit(value: Decimal) -> float:
    exponent = value.as_tuple().exponent
    return float(Decimal(1).scaleb(min(exponent, 300))) if isinstance(exponent, int) else 0.0

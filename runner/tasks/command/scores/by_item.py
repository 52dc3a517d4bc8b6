"""What only an evaluation reports: scores by item, or no score at all."""

import math
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

from runner.analysis.errors import InputError
from runner.store.results import Outcome, Result, Status
from runner.tasks.command.details import observed
from runner.tasks.command.scores.printed import named_numbers
from runner.tasks.command.scores.reported import SPLITS, words_of
from runner.tasks.interface import Top1

if TYPE_CHECKING:
    from runner.analysis.items.one_run import RunItems

_ACCURACY = re.compile(r"acc|top.?1", re.I)


def with_items(outcome: Outcome, items: "RunItems | None") -> Outcome:
    scores = items and [s if math.isfinite(s) else None for s in items.scores.tolist()]
    weights = None if not items or items.weights is None else items.weights.tolist()
    if not all(map(math.isfinite, weights or ())):
        raise InputError("An item has no weight. Give each one a number.")
    found = {
        "item_scores": scores,
        "item_metric": items and items.name,
        "item_ids": items and items.ids,
        "item_weights": weights,
    }
    return outcome.model_copy(update=found)


def without_a_score(outcome: Outcome) -> Outcome:
    how = observed(outcome).diverged
    status = Status.DIVERGED if how else Status.FINISHED
    return outcome.model_copy(
        update={"status": status, "score": None, "error": how, "refused": False, "unread": False}
    )


def top1_of(results: Sequence[Result]) -> Top1:
    """How these runs, which all have a score, printed it."""
    return Top1(
        out_of=observed(results[0]).out_of,
        is_percentage=any(
            re.search(rf"(?<![\d.]){r.score:g}\.?0*\s*%", r.score_line or "") for r in results
        ),
        may_be_exact=all("{" in (result.score_line or "") for result in results),
    )


def refuse_several_sets(output: str) -> None:
    """The model's inputs would be counted together, and the interval be too narrow."""
    lines = [line for line in output.splitlines() if _ACCURACY.search(line)][-1000:]
    names = (number.name for number in named_numbers(lines) if _ACCURACY.search(number.name))
    if len(sets := {word for name in names for word in words_of(name)} & SPLITS - {"eval"}) > 1:
        raise InputError(
            "task.items=top1 will not work: the code scores several sets "
            f"({', '.join(sorted(sets))}), so it is not known which inputs the score is of. "
            "Evaluate one of them, print the score as RIGHT/ALL, or name a file of scores by item "
            "with task.items."
        )

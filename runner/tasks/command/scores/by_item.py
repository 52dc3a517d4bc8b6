"""What only an evaluation reports: scores by item, or no score at all."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from runner.analysis.errors import InputError
from runner.analysis.logs.choosing import SPLITS, words_of
from runner.analysis.logs.printed import named_numbers
from runner.store.results import ITEM_FILES, Outcome, Result, Status
from runner.tasks.command.details import observed
from runner.tasks.interface import Top1

if TYPE_CHECKING:
    from runner.analysis.items.one_run import RunItems
    from runner.analysis.items.reading import ItemSet

TOP1 = "top1"
_ACCURACY = re.compile(r"acc|top.?1", re.I)


@dataclass(frozen=True)
class ItemFiles:
    """The settings that say how a run's items are read. pandas is imported only to read some."""

    pattern: str | None
    metric: str | None
    statistic: str | None
    score: str | None
    id: str | None
    weight: str | None
    label: str | None

    def read(self, attachments: Path) -> "RunItems | None":
        files = _files_in(attachments)
        if not files and self.pattern not in (None, TOP1):
            raise InputError(f"The run wrote no file at task.items={self.pattern}.")
        if not files or self.pattern == TOP1:
            return None
        from runner.analysis.items.one_run import RunItems, items_in
        from runner.analysis.items.reading import ItemColumns

        if found := self.for_statistic({"the run": attachments}):
            assert found.statistic
            return RunItems(found.metric, found.statistic(found.arms["the run"].scores))
        columns = ItemColumns(self.id, self.weight, self.label)
        return items_in(files, self._source, columns, self.score, self.metric)

    def for_statistic(self, attachments: Mapping[str, Path]) -> "ItemSet | None":
        """For the statistic that is set, or else the one that the metric's name stands for."""
        arms = {arm: _files_in(folder) for arm, folder in attachments.items()}
        if not all(arms.values()) or self.pattern == TOP1:
            return None
        from runner.analysis.items.one_run import items_for_statistic
        from runner.analysis.items.reading import ItemColumns
        from runner.analysis.items.whole_set import built_in_for, statistic_named

        if not (name := self.statistic or built_in_for(self.metric or "")):
            return None
        columns = ItemColumns(self.id, self.weight, self.label, statistic=statistic_named(name))
        try:
            return items_for_statistic(arms, self._source, columns, self.score)
        except InputError:
            if self.statistic:
                raise
        return None  # the file may have each item's own F1 or error rate

    @property
    def _source(self) -> str:
        return self.pattern or "what the function returned"


def _files_in(attachments: Path) -> list[Path]:
    return sorted((attachments / ITEM_FILES).glob("*"))


def is_named_for(metric: str, of_items: str) -> bool:
    """Whether the score of the items may stand for a metric that the code does not report."""
    from runner.analysis.items.whole_set import built_in_for, is_of_a_whole_set

    return of_items in (metric, built_in_for(metric)) or not is_of_a_whole_set(metric)


def with_items(outcome: Outcome, items: "RunItems | None") -> Outcome:
    own = None if not items or items.scores is None else items.scores.tolist()
    scores = own and [s if math.isfinite(s) else None for s in own]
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

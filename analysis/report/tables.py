"""CSV files in which text stays text."""

import csv
import io
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .findings import Evidence, ScoreRow

LEADING = ("task", "variant", "seed", "status", "score")
ABOUT = ("metric", "direction", "max_seeds")
"""These follow the swept keys in `scores.csv`, and the other metrics follow them."""
_FORMULA = re.compile(r"'*[=+\-@\t\r]")


def as_csv(rows: Iterable[Sequence[Any]]) -> bytes:
    """A spreadsheet would run text such as =1+1, so that gets a leading apostrophe."""
    buffer = io.StringIO()
    csv.writer(buffer, lineterminator="\n").writerows(
        [f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell for cell in row]
        for row in rows
    )
    return buffer.getvalue().encode(errors="backslashreplace")


def unescaped(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell


def scores_csv(rows: Sequence["ScoreRow"]) -> bytes:
    swept = list(dict.fromkeys(key for row in rows for key in row.swept))
    metrics = list(dict.fromkeys(name for row in rows for name in row.metrics if name != "score"))
    taken = {*LEADING, *ABOUT, *swept}
    header = [*LEADING, *swept, *ABOUT, *(f"{m} (metric)" if m in taken else m for m in metrics)]
    lines = [
        [
            *(row.task, row.variant, row.seed, row.status, row.score),
            *(row.swept.get(key) for key in swept),
            *(row.metric, "min" if row.lower_is_better else "max", row.max_seeds),
            *(row.metrics.get(name) for name in metrics),
        ]
        for row in rows
    ]
    return as_csv([header, *lines])


def items_csv(evidence: Sequence["Evidence"]) -> bytes:
    """A row for each item of each arm. A score of the whole set has several numbers an item."""
    swept = list(dict.fromkeys(key for found in evidence for key in found.comparison.labels.swept))

    def lines() -> Iterator[Sequence[Any]]:
        yield ["task", *swept, "arm", "id", "metric", "score", "weight"]
        written = set()
        for found in evidence:
            labels, weights = found.comparison.labels, found.design.weights
            group = labels.task, *map(labels.settings.get, swept)
            for arm, scores in (labels.baseline, found.baseline), (labels.variant, found.variant):
                if (group, arm) not in written:
                    written.add((group, arm))
                    shares = [1] * len(scores) if weights is None else weights.tolist()
                    for item, *rest in zip(found.seeds, scores.tolist(), shares, strict=True):
                        yield [*group, arm, item, labels.metric, *rest]

    return as_csv(lines())

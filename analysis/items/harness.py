"""The samples that lm-evaluation-harness writes with --log_samples."""

import json
import re
from pathlib import Path

import numpy as np

from ..errors import InputError
from ..statistics.rows import Floats, Statistic
from ..tables.table import Table
from .whole_set import binary_f1, matthews, ratio

_FILE = re.compile(r"samples_(.+?)(_\d{4}-\d\d-\d\dT[\d.:-]+)?\.jsonl?")


def is_samples(table: Table) -> bool:
    return {"doc_id", "filtered_resps"} <= set(table.header)


def task_of(path: Path) -> str | None:
    found = _FILE.fullmatch(path.name)
    return found[1] if found else None


def metrics_of(table: Table) -> list[str]:
    """Those that the first row has. Older versions do not list them."""
    row = dict(zip(table.header, table.cells.iloc[0], strict=True))
    if row.get("metrics"):
        return list(json.loads(row["metrics"]))
    after = table.header[table.header.index("filtered_resps") + 1 :]
    return [
        name for name in after if row[name] and not re.search(r"hash$|^filter$|^task$|[ (.]", name)
    ]


def whole_set_score(table: Table, column: int) -> tuple[Floats, Statistic] | None:
    """A row for each item and the score of such rows, where the metric is no mean of items."""
    metric, cells = table.header[column], list(table.cells[column])
    if metric == "perplexity":  # each item has its log-likelihood
        return np.array([[float(cell), 1] for cell in cells]), _perplexity
    if not cells[0].startswith("["):
        return None
    rows = [json.loads(cell) for cell in cells]
    if metric.startswith("inst_level"):  # whether each of a prompt's instructions was followed
        return np.array([[sum(row), len(row)] for row in rows], float), ratio
    if metric not in _STATISTICS:
        raise InputError(
            f"{metric} has no number for each item, and is not one of {', '.join(_STATISTICS)}. "
            f"Choose another with {table.flag('--metric')}, or give a function with --statistic."
        )
    return np.array(rows, float), _STATISTICS[metric]


def _perplexity(rows: Floats) -> float:
    """Each row is a log-likelihood, and the words or bytes that it is of."""
    return float(np.exp(-ratio(rows)))


_STATISTICS: dict[str, Statistic] = {
    "word_perplexity": _perplexity,
    "byte_perplexity": _perplexity,
    "bits_per_byte": lambda rows: -ratio(rows) / float(np.log(2)),
    "f1": binary_f1,
    "mcc": matthews,
}

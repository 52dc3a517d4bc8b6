"""The right classes of test items, from a table or a plain list."""

from pathlib import Path

from ..errors import InputError
from ..statistics.rows import Floats
from ..tables.formats import read_table

_NAMES = ("label", "labels", "target", "class", "gold", "y", "y_true", "ground_truth", "score")


def read_labels(path: Path) -> Floats:
    """In the order of the rows."""
    table = read_table(path)
    column = 0 if len(table.header) == 1 else table.find(_NAMES)
    if column is None:
        raise InputError(
            f"--labels {path} has no column named label. It has {', '.join(table.header)}."
        )
    [values], _ = table.numbers([column])
    labels: Floats = values
    return labels

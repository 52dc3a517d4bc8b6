"""Sizes that torch takes either once, or once for each axis."""

from collections.abc import Sequence
from typing import Any


def two(value: Any) -> tuple[Any, Any]:
    """For the rows and the columns."""
    return (value[0], value[-1]) if isinstance(value, Sequence) else (value, value)

"""seedtrial: is it the rewrite, or seed noise?

The names in `__all__` are the whole public API. Each is imported when first used, so that
`compare` needs no torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from runner.analysis.numerics.diff import assert_same, diff
    from runner.analysis.numerics.difference import Difference
    from runner.analysis.statistics.compare import compare
    from runner.analysis.statistics.comparison import Comparison, Verdict

__all__ = ["Comparison", "Difference", "Verdict", "assert_same", "compare", "diff"]
__version__ = "0.1.0"

_HOMES = {
    "Comparison": "statistics.comparison",
    "Difference": "numerics.difference",
    "Verdict": "statistics.comparison",
    "assert_same": "numerics.diff",
    "compare": "statistics.compare",
    "diff": "numerics.diff",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'runner' has no attribute {name!r}")
    return getattr(importlib.import_module(f"runner.analysis.{_HOMES[name]}"), name)

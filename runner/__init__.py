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
    from runner.rewriting.applying import apply
    from runner.runtimes.program_files import load_program

__all__ = [
    "Comparison",
    "Difference",
    "Verdict",
    "apply",
    "assert_same",
    "compare",
    "diff",
    "load_program",
]
__version__ = "0.1.0"

_HOMES = {
    "Comparison": "analysis.statistics.comparison",
    "Difference": "analysis.numerics.difference",
    "Verdict": "analysis.statistics.comparison",
    "assert_same": "analysis.numerics.diff",
    "compare": "analysis.statistics.compare",
    "diff": "analysis.numerics.diff",
    "apply": "rewriting.applying",
    "load_program": "runtimes.program_files",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'runner' has no attribute {name!r}")
    return getattr(importlib.import_module(f"runner.{_HOMES[name]}"), name)

"""What both arms of a lockstep are told, and the files by which the driver follows them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from runner.analysis.numerics.steps import Stage

LEDGER = ".ledger"


@dataclass(frozen=True)
class Lockstep:
    folder: Path
    """Both arms have it."""
    steps: int | None
    """None is all."""
    is_baseline: bool = True
    stops_at_a_difference: bool = False
    dropout_off: bool = False
    compiles: bool = False
    takes_turns: bool = False
    """Only one arm at a time has its tensors on the GPU."""
    noise: Mapping[Stage, float] = field(default_factory=dict)
    """The relative error by which the baseline has been seen to differ from itself."""

    def ended(self, *, baseline: bool) -> Path:
        """The driver makes it once all that arm's processes have ended."""
        return self.folder / f"ended-{baseline}"

    def waiting(self, *, baseline: bool) -> Path:
        """That arm touches it for as long as it waits for the other."""
        return self.folder / f"waiting-{baseline}"


USES_A_RUNTIME, ONLY_EVALUATES = "uses-a-runtime", "only-evaluates"
"""Files by which an arm says that it calls another runtime itself, and has no optimizer."""

"""What `port` asks of a task's sample. Imports torch only when asked, in a run process."""

from dataclasses import dataclass
from pathlib import Path

from runner.analysis.numerics.target import Target
from runner.instrument.model_calls import Sample
from runner.porting.report import Ported
from runner.rewriting.rewrite import Rewrite


@dataclass(frozen=True)
class PortQuestion:
    target: Target
    own: tuple[Rewrite, ...]
    """The user's, which take precedence."""
    path: Path
    """Where to write the model."""

    def __call__(self, sample: Sample) -> Ported:
        from runner.porting.rounds import port

        return port(sample, self)

"""What every process of a run is told."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from runner.analysis.errors import InputError
from runner.cache.run_folder import RunFolder
from runner.changes import RuntimeChange
from runner.instrument.model_calls import Sample, Wanted
from runner.rewriting.rewrite import Rewrite

if TYPE_CHECKING:
    from runner.rewriting.swaps import Swaps


SAMPLES = "it samples"
"""One way in which an evaluation draws random numbers. Its outputs need not show it."""


Ending = Callable[[Callable[[], object]], NoReturn]


@dataclass(frozen=True)
class Restart:
    """A long run's early answer: try the first steps of another seed, and then start me again."""

    seed: int
    start: str
    """A fingerprint of this run's first steps."""


@dataclass(frozen=True)
class Sources:
    """The two copies of a repository that a trial against a revision has."""

    own: str
    other: str | None
    changed: tuple[str, ...]
    untracked: tuple[str, ...] = ()
    """Files of settings that the checkout has from the working tree."""


@dataclass(frozen=True)
class RunSpec:
    rewrites: tuple[Rewrite, ...]
    seed: int
    folder: RunFolder
    end: Ending
    cwd: str
    override_seed: bool
    is_first: bool
    compare_with: str | None
    fixed_seed: str
    """The refusal for a seed that changes nothing."""
    sources: Sources | None = None
    receive: Callable[[Sample], NoReturn] | None = None
    """If given, it gets the model's first calls, and nothing is trained."""
    follow: bool = False
    wanted: Wanted | None = None
    shadow: "Callable[..., Swaps] | None" = None
    runtime: RuntimeChange | None = None
    outputs_to: Path | None = None
    """If given, the run is an evaluation."""
    class_axis: int | str | None = None
    is_repeat: bool = False
    label: str = ""

    def refuse(self, error: InputError | str) -> NoReturn:
        """Ends the whole run. An exception might be caught, or be lost in another process."""

        def refusal() -> NoReturn:
            raise error if isinstance(error, InputError) else InputError(error)

        self.end(refusal)

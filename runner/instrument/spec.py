"""What every process of a run is told."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from runner.analysis.errors import InputError
from runner.cache.run_folder import RunFolder
from runner.instrument.lockstep.settings import Lockstep
from runner.instrument.model_calls import Sample, Wanted
from runner.rewriting.rewrite import Rewrite
from runner.runtimes.spec import RuntimeSpec

if TYPE_CHECKING:
    from runner.rewriting.swaps import Swaps

FIRST_STEPS = 3
"""The steps by which two runs are told apart."""
ITEMS_KEPT = 128
"""The hashes of test items that a run reports."""
NO_MODEL = "rank {} ended without calling a model"
"""A mark in the run's folder."""
SAMPLES = "draws_samples"
"""The code of one way to draw random numbers, which an evaluation's outputs need not show."""
Ending = Callable[[Callable[[], object]], NoReturn]
"""Ends the whole run, from any of its processes, with what a function returns or raises."""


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
class SeedCheck:
    """For finding out, in a run's first steps, whether the code ignores its seed."""

    is_overridden: bool
    compare_with: str | None
    """Another seed's `Restart.start`. The run then ends after its first steps."""
    refusal: str


@dataclass(frozen=True)
class Sampling:
    """Hand over the model's first calls, and train nothing."""

    receive: Callable[[Sample], NoReturn]
    follow: bool = False
    """Also those that follow the first."""
    wanted: Wanted | None = None
    methods: bool = False
    """A method such as `decode` is one call, and not the calls of its layers."""


@dataclass(frozen=True)
class Evaluation:
    """Record the models' outputs."""

    outputs_to: Path
    label: str
    class_axis: int | str | None = None
    is_repeat: bool = False
    """It is the baseline again, on another seed."""


@dataclass(frozen=True)
class RunSpec:
    """The run, and the settings of each observer that only some runs have."""

    seed: int
    folder: RunFolder
    cwd: str
    end: Ending
    rewrites: tuple[Rewrite, ...] = ()
    runtime: RuntimeSpec | None = None
    shadow: "Callable[..., Swaps] | None" = None
    """Makes swaps that only look on, to use in place of the rewrites."""
    sources: Sources | None = None
    seed_check: SeedCheck | None = None
    sampling: Sampling | None = None
    evaluation: Evaluation | None = None
    survey: Callable[[], object] | None = None
    """The run ends with what this returns, as soon as the script has imported torch."""
    lockstep: Lockstep | None = None
    compiles: bool = False
    """`torch.compile` stays on."""

    @property
    def methods_are_calls(self) -> bool:
        return bool(self.lockstep or (self.sampling and self.sampling.methods))

    def refuse(self, error: InputError | str) -> NoReturn:
        """Ends the whole run. An exception might be caught, or be lost in another process."""

        def refusal() -> NoReturn:
            raise error if isinstance(error, InputError) else InputError(error)

        self.end(refusal)


def trains_its_model() -> InputError:
    """The refusal of an evaluation."""
    return InputError(
        "The code trains its model, so the arms would be evaluated on other weights, and their gap "
        "may be seed noise. Load trained weights, or run a trial: the same command without "
        "evaluate."
    )

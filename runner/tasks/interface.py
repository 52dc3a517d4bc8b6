"""The Task interface, and the values that pass through it. Imports no torch."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, NoReturn

from pydantic import Field

from runner.analysis.coverage import Coverage
from runner.analysis.errors import InputError
from runner.analysis.logs.history import ScoreQuery
from runner.analysis.notes import Note
from runner.analysis.report.example import Example
from runner.cache.fingerprints import FileHashes
from runner.cache.run_folder import RunFolder
from runner.changes import Variant
from runner.instrument.lockstep.settings import Lockstep
from runner.instrument.model_calls import Sample, Wanted
from runner.instrument.spec import Ending
from runner.modes import Mode
from runner.settings import Count, Positive, Section, Text, flatten
from runner.store.results import Outcome, Result

if TYPE_CHECKING:
    from runner.analysis.items.reading import ItemSet
    from runner.rewriting.swaps import Swaps


class Task(Section):
    """A kind of task. Its fields are the settings under `task.`, and those of its `sections`.

    Only `run` must be written. `run`, `check` and `sample` are called in a run process, which has
    torch and one device. The rest are called where torch must not be imported.
    """

    description: ClassVar[str]
    sections: ClassVar[tuple[str, ...]] = ()
    """The top-level config keys that it reads."""
    imports: ClassVar[tuple[str, ...]] = ("torch._dynamo",)  # every optimizer imports it
    """Slow modules that its runs need, to be imported once for all of them."""
    can_evaluate: ClassVar[bool] = False
    """Whether `run` follows the mode: it loads `Run.weights`, and saves to `Run.weights_to`."""

    name: str
    inputs: Text | tuple[Text, ...] | None = None
    """Globs for data files, whose content is in the cache key."""

    @property
    def input_globs(self) -> tuple[str, ...]:
        return (self.inputs,) if isinstance(self.inputs, str) else self.inputs or ()

    @property
    def title(self) -> str:
        """What messages call it, such as unet or train.py."""
        return self.name

    @abstractmethod
    def run(self, run: "Run") -> list[Outcome]:
        """Train and score, with the variant's rewrites in force. One outcome for each seed."""

    def check(self, run: "Run") -> "Preview":
        """A brief try, to find mistakes before any seed is spent."""
        return Preview()

    def sample(self, run: "Run", receive: Callable[["Sample"], NoReturn]) -> None:
        """Hand over the model and a real batch, for `diff` and `ops`."""
        raise InputError(f"task={self.name} cannot show its model.")

    def shares_a_process_with(self, other: "Task") -> bool:
        """Whether one `sample` can hold the models of both."""
        return True

    def with_command(self, words: Sequence[str]) -> "Task":
        """For a task that is a command: the same with another."""
        raise NotImplementedError

    def other_python(self) -> str | None:
        """Where its code may not run in our Python: a name, equal for tasks that share theirs."""
        return None

    def check_mode(self, mode: Mode) -> None:
        """Raise if it cannot be run in this one."""
        if mode.is_evaluation and not mode.weights:
            raise InputError(
                "Name the trained model: your own evaluation after --, as in -- python eval.py, or "
                "a checkpoint for our loop with weights=FILE."
            )

    @property
    def axis_of_classes(self) -> int | str | None:
        """In the model's output, or "none", if the user has said."""
        return None

    @property
    def score_query(self) -> ScoreQuery:
        """Tells which lines of a very long output `finish` must be given."""
        return ScoreQuery()

    def needs(self, variant: Variant) -> "Needs":
        return Needs()

    def cache_key(self, files: "KeySources") -> dict[str, str]:
        """Whatever could change a score, besides the settings, `inputs` and the code that runs."""
        return {}

    def finish(self, run: "Run", outcome: Outcome, output: str) -> Outcome:
        """Complete an outcome from all that the run printed, once its processes have ended."""
        return outcome

    def explain_crash(self, run: "Run", output: str) -> Outcome | None:
        """The outcome of a run that failed, if it has one all the same: it had diverged."""
        return None

    def reading(self) -> dict[str, str]:
        """The settings that say only how the score is read from a run's output, by their keys."""
        return {}

    def reread(self, outcome: Outcome, attachments: Path) -> Outcome | None:
        """A stored outcome under this task's `reading`, or None if that needs a new run."""
        return None

    def review(self, runs: "PairedRuns") -> "Review":
        """How a pair's scores must be read, and what is wrong with them."""
        return Review()

    def describe(self, shown: Mapping[str, str]) -> tuple[str, dict[str, Any]]:
        """What completes "On ...", and the settings that a verdict names, from those `shown`."""
        return f"the task {self.name}", {}

    @classmethod
    def config_key(cls, field: str) -> str:
        return field if field.partition(".")[0] in cls.sections else f"task.{field}"


class Resources(Section):
    device: Annotated[str, Field(pattern=r"^(auto|cpu|cuda(:\d+)?)$")]
    threads: Annotated[Count, Field(le=1024)]
    timeout: Annotated[Positive, Field(le=1e8)]


@dataclass(frozen=True)
class Arm:
    """One task under one variant: all that a worker needs to run any seed of it."""

    task: Task
    variant: Variant
    mode: Mode
    resources: Resources
    masked: dict[str, str] = field(default_factory=dict)
    """What to show for each key whose value may be a secret: from the environment, or a URI."""

    @property
    def needs(self) -> "Needs":
        needs, runtime = self.task.needs(self.variant), self.variant.runtime
        if runtime and runtime.calibration and not needs.no_reuse:
            return replace(needs, no_reuse="what variant.calibration reads is not recorded")
        return needs

    def settings(self) -> dict[str, str]:
        """Those that can change a score, by their dotted keys."""
        own = {self.task.config_key(key): text for key, text in flatten(self.task.model_dump())}
        has_modes = self.task.can_evaluate or self.mode.is_evaluation
        mode = dict(flatten(self.mode.model_dump())) if has_modes else {}
        return self.variant.settings() | {"threads": str(self.resources.threads)} | own | mode

    def shown(self) -> dict[str, str]:
        return {key: self.masked.get(key, text) for key, text in self.settings().items()}

    def __str__(self) -> str:
        return f"{self.variant.name} on {self.task.title}"

    def explain(self, problem: str) -> str:
        return f"{self}: {problem}"


@dataclass(frozen=True)
class Needs:
    """How an arm's runs must be scheduled."""

    own_process: bool = True
    """Each run gets a new process, whose reads and output are recorded: it runs the user's code."""
    whole_program: bool = False
    """That process ends as a program does, once its threads and exit handlers have."""
    stack: int = 1
    opening_seeds: int = 1
    """Seeds that run, and are reviewed, before the rest, for faults that `check` cannot find."""
    one_at_a_time: str | None = None
    """Why runs should not overlap unless the user asks for that."""
    never_overlap: bool = False
    """Runs must not overlap, even if the user sets `workers`."""
    no_reuse: str | None = None
    """Why one trial's runs cannot serve another."""
    gpus: int = 1
    """For each run, where there are any. 0 is all of them."""
    compiles: bool = False
    """The code's own calls of `torch.compile` stay on."""
    source: str = ""
    """Which form of the user's code runs, where the arms have different ones."""


@dataclass(frozen=True)
class KeySources:
    hashes: FileHashes
    results: Path
    earlier: Mapping[str, str]
    """Around a run: the entries from when the trial began, for those too slow to work out again."""


@dataclass(frozen=True)
class Run:
    """One call of a task: an arm on one seed, or on one stack of them."""

    arm: Arm
    seeds: tuple[int, ...]
    device: str
    """cpu or cuda. No other GPU is visible."""
    results: Path
    folders: tuple[Path, ...]
    """For each seed, where its files may be kept."""
    cache_key: Mapping[str, str]
    stack: tuple[int, ...] = ()
    """All the seeds to train together, where `Needs.stack` asks for that."""
    weights: Path | None = None
    """Evaluate these, and train nothing."""
    weights_to: tuple[Path, ...] = ()
    """Where to save each seed's trained weights, if anywhere."""
    outputs_to: Path | None = None
    """In an evaluation, the folder in which to record the model's outputs."""
    baseline_outputs: Path | None = None
    """That of the baseline's run, where this one has other code."""
    is_repeat: bool = False
    """It is the baseline again, to see what another seed does to an evaluation."""
    baseline: Arm | None = None
    """The arm that `weights` or a sample belongs to, if it is not this one."""
    shared: RunFolder | None = None
    """Where the run has its own process: the folder that it shares with those that it starts."""
    end: Ending | None = None
    """Lets any process of such a run end it, with what a function returns or raises."""
    first: bool = False
    """It is the arm's first, and may end with a `Restart`."""
    compare_with: str | None = None
    """A `Restart.start`. The run ends after its first steps, and is refused if they are alike."""
    follow: bool = False
    """A sample should also have the calls that follow the model's first."""
    wanted: Wanted | None = None
    """If given, a sample should have this much real data, whatever its shapes."""
    methods: bool = False
    """In a sample, a method such as `decode` is one call."""
    shadow: "Callable[..., Swaps] | None" = None
    """Makes swaps that only look on, to use in place of the arm's own. It takes `look_up`."""
    lockstep: Lockstep | None = None
    """It goes on beside the other arm's, in a copy of the user's folder, and gives no score."""
    survey: Callable[[], object] | None = None
    """The run only calls this, in the first of its Pythons to import torch, and ends with that."""


@dataclass(frozen=True)
class Preview:
    """What `check` found."""

    fired: dict[str, dict[str, int]] = field(default_factory=dict)
    note: str | None = None
    workers_a_gpu: int = 1
    notes: list[Note] = field(default_factory=list)


@dataclass(frozen=True)
class PairedRuns:
    """The results of the seeds on which both arms have one."""

    arms: tuple[Arm, Arm]
    baseline: list[Result]
    variant: list[Result]
    preview: Preview
    """What the baseline's check found."""


@dataclass(frozen=True)
class Top1:
    """The score is the share of items whose largest output is the right class."""

    out_of: int | None
    """How many items, if the code said."""
    is_percentage: bool
    may_be_exact: bool
    """It was printed as Python prints a float, which drops the zeros at the end."""


@dataclass(frozen=True)
class Review:
    metric: str = "score"
    """The metric's name, for when no run has given one."""
    lower_is_better: bool = False
    step: float | None = None
    """The least by which a score can move."""
    precision: float = 0.0
    """The unit to which scores were rounded."""
    test_items: int | None = None
    item_metric: str | None = None
    top1: Top1 | None = None
    draws: str | None = None
    """How an evaluation draws random numbers, if it does."""
    samples: bool = False
    """It samples from the model's outputs, which need not show that."""
    same_start: bool = True
    """Both arms are meant to begin each seed from the same weights."""
    refusal: InputError | None = None
    """Why a verdict would look confident and mean nothing."""
    doubt: str | None = None
    """Why the variant must not be called harmless, though a gap would be real."""
    guessed_direction: str | None = None
    """The grounds, where `lower_is_better` is only a guess."""
    caveats: Sequence[str] = ()
    """Sentences that the verdict must never be read without."""
    warnings: Sequence[str] = ()
    examples: Sequence[Example] = ()
    coverage: Coverage = field(default_factory=Coverage)
    same_items: bool | None = None
    """Whether the arms are meant to be scored on the same items. None if they cannot differ."""
    trains_alike: bool = False
    """Changed code or packages ran, and two seeds gave the same weights and scores, bit for bit."""
    packages: Mapping[str, tuple[str, str]] = field(default_factory=dict)
    """Each arm's version of the loaded packages in which they differ."""
    whole_set: "Callable[[Mapping[str, Path]], ItemSet | None] | None" = None
    """Reads each arm's attachments, if the score is a statistic of the whole set of items."""


class ContaminatedError(InputError):
    """Runs have affected one another through their files, so none of them may be used."""


class TrainsNothingError(InputError):
    """Seeds are no evidence, since the code only evaluates a fixed model."""


class CompilesOtherwiseError(InputError):
    """The arms differ in their calls of `torch.compile`, which was turned off."""

"""What only the user's own command or function reports."""

from pydantic import ConfigDict, Field

from runner.analysis.notes import Note
from runner.cache.run_folder import REPORT, RunFolder
from runner.store.files import Stored
from runner.store.results import Outcome, Usage


class Observed(Stored):
    """What was seen of a run from outside. It has a field for all that an observer reports."""

    model_config = ConfigDict(extra="allow")

    torch: str | None = None
    """The version that ran the model."""
    random_state: str | None = None
    """A fingerprint of torch's generator at the first forward pass."""
    start: str | None = None
    """A fingerprint of that, the weights and the batches of the first steps."""
    ops: str | None = None
    """A fingerprint of the ops of the first steps, sampled batches and the optimizers' settings."""
    early_weights: str | None = None
    """A fingerprint of the weights after those steps."""
    final_weights: str | None = None
    trained: bool | None = None
    """Whether any model's weights changed after its first forward pass."""
    steps: int = 0
    """Backward passes."""
    items: list[int] = Field(default_factory=list)
    """The least hashes of the items that were evaluated, whatever their order."""
    diverged: str | None = None
    """How, in words."""
    classes: int | None = None
    """The width of the model's last output in eval mode, if that is a row for each item."""
    rewrite_may_score: bool = False
    is_evaluation: bool = False
    draws: str | None = None
    """How an evaluation drew random numbers."""
    samples: bool = False
    """One way was sampling, which its outputs need not show."""
    changed_files_loaded: list[str] = Field(default_factory=list)
    changed_python_files: dict[str, str] = Field(default_factory=dict)
    """Under --against, by their names in the repository: their paths from the current folder."""
    lines_run: dict[str, bool] = Field(default_factory=dict)
    """The user's, by a fingerprint of the text: whether it does work, as an `if` does not. Only an
    arm's first run has them."""
    lines_skipped: dict[str, str | None] = Field(default_factory=dict)
    """The other lines of the functions that ran: the place of each that does work."""
    packages: dict[str, str] = Field(default_factory=dict)
    """The version of each that was loaded."""
    compile_calls: list[str] = Field(default_factory=list)
    label: str | None = None
    """The words printed before the score, which may tell its direction."""
    precision: float = 0.0
    """The unit of the score's last printed digit."""
    out_of: int | None = None
    """The denominator of a score that is a fraction."""


class CommandDetails(Stored):
    observed: Observed = Observed()


class ProcessReport(Observed):
    """One process's part, as `Tap.report` gives it. It is written again as the process goes on."""

    pid: int
    rank: int
    world: int
    calls: int
    """Forward passes."""
    first_call: float
    ended: bool
    fired: dict[str, dict[str, int]]
    notes: list[Note]
    initial_weights: str | None = None
    usage: Usage = Usage()
    loss_curve: list[tuple[int, float]] = Field(default_factory=list)
    error: str | None
    """The last line of the exception that ended it."""


def observed(outcome: Outcome) -> Observed:
    return outcome.details(CommandDetails).observed


def with_observed(outcome: Outcome, **changes: object) -> Outcome:
    return outcome.with_details(
        CommandDetails(observed=observed(outcome).model_copy(update=changes))
    )


def reports_in(folder: RunFolder) -> list[ProcessReport]:
    return [ProcessReport.model_validate_json(path.read_bytes()) for path in folder.files(REPORT)]

"""Result files: one for each run that ended, never overwritten."""

import functools
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from enum import Enum
from pathlib import Path

from pydantic import Field

from runner.record import files
from runner.record.files import Stored
from runner.record.reads import Reads

OUTPUT, WEIGHTS = "output.txt", "weights.pt"
"""A run's attachments: what a script printed, and the weights kept for `apply=inference`."""
_FINGERPRINT = re.compile(r"[0-9a-f]{24}")
_SOURCE = "the baseline's training"


class Status(str, Enum):
    FINISHED = "finished"
    DIVERGED = "diverged"
    """A loss or score was not finite. That is a result, and is kept."""
    CRASHED = "crashed"
    """Not a result: the run is trained again next time."""


class Identity(Stored):
    """All that could change a score, apart from the seed."""

    task: str
    variant: str
    config: dict[str, str]
    environment: dict[str, str]
    """Versions, the kind of device, and fingerprints of our code and of the data."""

    @functools.cached_property
    def key(self) -> str:
        """Equal keys mean that a seed's result can be reused. It is also the results' folder."""
        label = re.sub(r"[^A-Za-z0-9_-]+", "_", f"{self.task}-{self.variant}")[:60]
        return f"{label}/{files.fingerprint(self.model_dump())}"

    @property
    def versions(self) -> dict[str, str]:
        """The part of the environment that means something to a person."""
        return {k: v for k, v in self.environment.items() if not _FINGERPRINT.fullmatch(v)}

    def evaluating(self, baseline: "Identity") -> "Identity":
        """This arm's identity when it is scored on the weights that `baseline` trains."""
        environment = self.environment | {_SOURCE: files.fingerprint(baseline.key)}
        return Identity.model_validate(self.model_dump() | {"environment": environment})

    def without_source(self) -> "Identity":
        environment = {name: text for name, text in self.environment.items() if name != _SOURCE}
        return Identity.model_validate(self.model_dump() | {"environment": environment})

    def changes_since(self, old: "Identity") -> list[str]:
        before, after = old.config | old.environment, self.config | self.environment
        changes = []
        for name in sorted(before.keys() | after.keys()):
            values = before.get(name, "unset"), after.get(name, "unset")
            if values[0] != values[1]:
                opaque = any(len(v) > 60 or _FINGERPRINT.fullmatch(v) for v in values)
                changes.append(name if opaque else f"{name} ({values[0]} -> {values[1]})")
        return changes


class Observed(Stored):
    """What was seen of a script or function from outside."""

    random_state: str | None = None
    """A fingerprint of torch's generator at the first forward pass."""
    ops: str | None = None
    final_weights: str | None = None
    trained: bool | None = None
    """Whether any model's weights changed after its first forward pass."""
    label: str | None = None
    """The words printed before the score, which may tell its direction."""
    line: str | None = None
    """The printed line that the score was read from."""
    precision: float = 0.0
    """The unit of the score's last printed digit."""
    output: str = ""
    """The end of what it printed. All of it is kept beside the result."""


class Outcome(Stored):
    """What training gives."""

    status: Status
    metric: str = "score"
    score: float | None = None
    metrics: dict[str, float] = Field(default_factory=dict)
    curve: list[tuple[int, float]] = Field(default_factory=list)
    """The mean training loss over each stretch of steps, by its last step."""
    fired: dict[str, dict[str, int]] = Field(default_factory=dict)
    """For each rewrite, its calls in each module."""
    warnings: list[str] = Field(default_factory=list)
    initial_weights: str | None = None
    test_items: int | None = None
    step: float | None = None
    predictions: str | None = None
    """Packed class maps for the first few held-out images."""
    error: str | None = None
    refused: bool = False
    """The error is bad input, which no other seed would escape."""
    outdated: bool = False
    """The error is that the run's key no longer describes what would be run."""
    reads: Reads | None = None
    """What the user's code depended on."""
    observed: Observed | None = None
    item_scores: list[float] | None = None
    """A score for each held-out item, where a checkpoint was evaluated."""
    saved_weights: str | None = None
    """The fingerprint of the weights kept for `apply=inference`."""
    source: str | None = None
    """The result whose weights this run evaluated."""


class Result(Outcome):
    identity: Identity
    seed: int
    stack: list[int] = Field(default_factory=list)
    """The seeds trained together with this one, padding included."""
    trial: str
    attempt: str
    """One command's id. A trial that was resumed has several."""
    started: float
    wall_seconds: float

    @property
    def id(self) -> str:
        return result_id(self.identity.key, self.seed, self.trial, self.attempt)


def result_id(key: str, seed: int, trial: str, attempt: str) -> str:
    return f"{key}/{seed}.{trial}.{attempt}"


def trial_of(result_id: str) -> str:
    return result_id.split(".")[1]


class Results:
    """The result files in a results folder."""

    def __init__(self, folder: Path, on_damage: Callable[[str], None] = lambda _: None) -> None:
        self._folder = folder / "results"
        self._on_damage = on_damage

    def path(self, result_id: str) -> Path:
        return self._folder / f"{result_id}.json"

    def attachments(self, result_id: str) -> Path:
        """The folder for a run's output and weights."""
        return self._folder / f"{result_id}.files"

    def save(self, result: Result) -> None:
        files.save(self.path(result.id), result)

    def load(self, result_id: str) -> Result | None:
        path = self.path(result_id)
        try:
            result = files.load(path, Result)
            if result.id == result_id:
                return result
        except files.DamagedFileError:
            pass
        if path.exists():
            self._on_damage(f"{path} is damaged, so it is set aside and not used.")
            self.set_aside([result_id])
        return None

    def set_aside(self, result_ids: Iterable[str]) -> None:
        """Keep the files, and never use them again."""
        for path in map(self.path, result_ids):
            with files.storing(path), suppress(FileNotFoundError):
                path.replace(path.with_suffix(".unused"))

    def ids(self, key: str, *, having: str = "") -> list[str]:
        """The results stored under a key, optionally only those of one trial or attempt."""
        try:
            names = os.listdir(self._folder / key)
        except (FileNotFoundError, NotADirectoryError):
            return []
        return [f"{key}/{n[:-5]}" for n in sorted(names) if n.endswith(".json") and having in n]

    def under(self, key: str, *, having: str = "") -> Iterator[Result]:
        return filter(None, map(self.load, self.ids(key, having=having)))

    def nearest(self, identity: Identity) -> Identity | None:
        """The most similar other identity under which this task and variant were trained."""
        others = []
        for folder in (self._folder / identity.key).parent.glob("*"):
            key = folder.relative_to(self._folder).as_posix()
            if key != identity.key and (result := next(self.under(key), None)):
                distance = len(identity.changes_since(result.identity))
                others.append((distance, -result.started, result.identity))
        return min(others, key=lambda other: other[:2])[2] if others else None

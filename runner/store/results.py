"""Result files: one for each run that ended, never overwritten."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from enum import Enum
from pathlib import Path
from typing import TypeVar

from pydantic import ConfigDict, Field

from runner.analysis.notes import Note
from runner.analysis.outputs.changes import OutputChanges
from runner.cache.fingerprints import file_fingerprint, fingerprint
from runner.cache.keys import Identity
from runner.cache.reads import Reads
from runner.store import files
from runner.store.files import Stored

OUTPUT, SCORE_FILES, WEIGHTS = "output.txt", "score_files", "weights.pt"
"""A run's attachments: what it printed, what `task.score_file` named, and its trained weights."""
SCORED_ITEMS = "scored_items.npz"
"""And a sketch of the items that the user's code evaluated."""
ITEM_FILES, MODEL_OUTPUTS = "item_files", "model_outputs"
"""And in an evaluation: what `task.items` named, and what its models gave."""


class Status(str, Enum):
    FINISHED = "finished"
    DIVERGED = "diverged"
    """A loss or score was not finite. That is a result, and is kept."""
    CRASHED = "crashed"
    """Not a result: the run is trained again next time."""


DetailsT = TypeVar("DetailsT", bound=Stored)


class Usage(Stored):
    processes: int = 1
    """How many processes ran a model."""
    peak_bytes: int = 0
    """The sum of their peaks of resident memory."""
    peak_gpu_bytes: int = 0
    overhead_seconds: float = 0.0
    """An estimate of the time that watching and swapping took."""


class Outcome(Stored):
    """What one run gave. A kind of task may store more fields, and read them back as `details`."""

    model_config = ConfigDict(extra="allow")

    status: Status
    metric: str = "score"
    score: float | None = None
    score_line: str | None = None
    """The printed line that the score was read from, if any."""
    metrics: dict[str, float] = Field(default_factory=dict)
    score_precision: float = 0.0
    """The unit of its last printed digit."""
    item_scores: list[float | None] | None = None
    """A score for each held-out item, where the mode compares items. None is not finite."""
    item_metric: str | None = None
    item_ids: list[str] | None = None
    item_weights: list[float] | None = None
    curve: list[tuple[int, float]] = Field(default_factory=list)
    """The training loss by step. In our loop it is the mean of the stretch that ends there."""
    fired: dict[str, dict[str, int]] = Field(default_factory=dict)
    """For each rewrite, its calls in each module."""
    warnings: list[str] = Field(default_factory=list)
    """Sentences, as older results have them in place of `notes`."""
    notes: list[Note] = Field(default_factory=list)
    initial_weights: str | None = None
    """A fingerprint, which shows whether the arms are paired."""
    score_curve: list[float] = Field(default_factory=list)
    """The metric each time that the run reported it, thinned if that was often."""
    usage: Usage | None = None
    reading: dict[str, str] = Field(default_factory=dict)
    """The settings by which the score was read from the run's output."""
    unread: bool = False
    """The run ended well, but those settings found no score. Others may."""
    error: str | None = None
    refused: bool = False
    """The error is bad input, which no other seed would escape."""

    def with_details(self, details: Stored) -> "Outcome":
        return Outcome.model_validate(dict(self) | details.model_dump(mode="json"))

    def details(self, kind: type[DetailsT]) -> DetailsT:
        return kind.model_validate(self.model_extra)


class Result(Outcome):
    """An outcome, with the run that it belongs to and all that it depended on."""

    identity: Identity
    seed: int
    stack: list[int] = Field(default_factory=list)
    """The seeds trained together with this one, padding included."""
    trial: str
    attempt: str
    """One command's id. A trial that was resumed has several."""
    started: float
    wall_seconds: float
    reads: Reads | None = None
    """What the user's code depended on."""
    saved_weights: str | None = None
    """The fingerprint of the weights kept for `apply=inference`."""
    saved_outputs: str | None = None
    """The fingerprint of the outputs kept for the variants of an evaluation."""
    reusable: bool = True
    """Its data is declared, so that another trial may use it."""
    source: str | None = None
    """The result whose weights this run evaluated."""
    outputs: OutputChanges | None = None
    """How its outputs differ from those of its source."""
    reread: str | None = None
    """The result whose stored output this one's score was read from."""
    outdated: bool = False
    """The error is that the run's key no longer describes what would be run."""

    @property
    def id(self) -> str:
        return result_id(self.identity.key, self.seed, self.trial, self.attempt)


def result_id(key: str, seed: int, trial: str, attempt: str) -> str:
    return f"{key}/{seed}.{trial}.{attempt}"


def trial_of(result_id: str) -> str:
    return result_id.split(".")[1]


def outputs_fingerprint(attachments: Path) -> str:
    return fingerprint(list(map(file_fingerprint, sorted(attachments.glob(f"{MODEL_OUTPUTS}/*")))))


class Results:
    """The result files in a results folder."""

    def __init__(self, folder: Path, on_damage: Callable[[str], None] = lambda _: None) -> None:
        self.root, self._folder = folder, folder / "results"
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

    def files_of(self, attempt: str) -> list[Path]:
        """One command's result files, and the output kept beside them."""
        results = f"*/*/*.{attempt}"
        return [
            *self._folder.glob(f"{results}.files/{OUTPUT}"),
            *self._folder.glob(f"{results}.files/{SCORE_FILES}/*"),
            *self._folder.glob(f"{results}.files/{ITEM_FILES}/*"),
            *self._folder.glob(f"{results}.files/{SCORED_ITEMS}"),
            *self._folder.glob(f"{results}.json"),
        ]

    def relatives(self, identity: Identity) -> Iterator[Result]:
        """One result from each other key under which this task and variant were trained."""
        for folder in (self._folder / identity.key).parent.glob("*"):
            key = folder.relative_to(self._folder).as_posix()
            if key != identity.key and (result := next(self.under(key), None)):
                yield result

    def nearest(self, identity: Identity) -> Identity | None:
        def distance(result: Result) -> tuple[int, float]:
            return len(identity.changes_since(result.identity)), -result.started

        nearest = min(self.relatives(identity), key=distance, default=None)
        return nearest.identity if nearest else None

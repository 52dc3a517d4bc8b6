"""What passes between a job and its run process."""

from dataclasses import dataclass
from typing import Generic, TypeVar

from runner.cache.reads import Reads
from runner.cache.run_folder import RunFolder
from runner.execution.context import Context
from runner.instrument.run_failures import Failure

T = TypeVar("T")


@dataclass(frozen=True)
class Setup:
    """The first message to a run process."""

    context: Context
    threads: int
    gpus: str | None
    """Its CUDA_VISIBLE_DEVICES."""
    folder: RunFolder | None = None
    """If given, it takes one call, records its reads and its output there, and ends."""
    whole_program: bool = False


@dataclass(frozen=True)
class Reply(Generic[T]):
    value: T | Failure
    reads: Reads | None = None
    output: str = ""


@dataclass(frozen=True)
class Note:
    """A line for the user from a run that is still going."""

    text: str

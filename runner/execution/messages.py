"""What passes between a job and its run process."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import Generic, TypeVar

from runner.analysis.errors import InputError, NotApplicableError
from runner.cache.reads import Reads
from runner.cache.run_folder import RunFolder
from runner.execution.context import Context
from runner.secrets import redact

T = TypeVar("T")


class Cause(Enum):
    CRASH = auto()
    BAD_INPUT = auto()
    NOT_APPLICABLE = auto()
    OUTDATED = auto()
    """The cache key no longer describes what would be run."""
    KILLED = auto()
    """A signal was sent to the run alone, as when memory runs out."""
    STOPPED = auto()
    """The whole job was told to end, as by a pre-emption. That says nothing about the run."""


@dataclass(frozen=True)
class Failure:
    cause: Cause
    message: str

    @classmethod
    def refusal(cls, error: InputError) -> "Failure":
        cause = Cause.NOT_APPLICABLE if isinstance(error, NotApplicableError) else Cause.BAD_INPUT
        return cls(cause, redact(str(error)))

    @property
    def refused(self) -> bool:
        return self.cause in (Cause.BAD_INPUT, Cause.NOT_APPLICABLE)

    @property
    def from_outside(self) -> bool:
        return self.cause in (Cause.KILLED, Cause.STOPPED)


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

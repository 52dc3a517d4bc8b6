"""What a job is told about the command that it works for."""

import os
import uuid
from dataclasses import dataclass
from pathlib import Path

from runner import secrets
from runner.cache.reads import variable
from runner.telemetry import turn_off_telemetry


@dataclass(frozen=True)
class Context:
    results: Path
    scratch: Path
    cwd: Path
    attempt: str
    """The command's id."""
    variables: dict[str, str | None]
    """Fingerprints of the driver's environment. A job's own is changed by its launcher."""
    hidden: frozenset[str]

    @classmethod
    def here(cls, results: Path, scratch_in: Path) -> "Context":
        turn_off_telemetry()  # now, or code that reads those variables would see them change
        attempt = uuid.uuid4().hex[:8]
        return cls(
            results=results,
            scratch=scratch_in / attempt,
            cwd=Path.cwd(),
            attempt=attempt,
            variables={name: variable(name) for name in os.environ},
            hidden=frozenset(secrets.hidden),
        )

"""What a worker is told about the command that it works for."""

import os
from dataclasses import dataclass
from pathlib import Path

from runner.record import secrets
from runner.record.reads import variable


@dataclass(frozen=True)
class Context:
    """What all of one command's jobs share."""

    results: Path
    scratch: Path
    cwd: Path
    home: Path
    attempt: str
    driver: int
    variables: dict[str, str | None]
    """Fingerprints of the driver's environment. A worker's own is changed by its launcher."""
    hidden: frozenset[str]
    trial: str = ""

    @classmethod
    def here(cls, results: Path, attempt: str) -> "Context":
        return cls(
            results=results,
            scratch=results / "scratch" / attempt,
            cwd=Path.cwd(),
            home=Path.home(),
            attempt=attempt,
            driver=os.getpid(),
            variables={name: variable(name) for name in os.environ},
            hidden=frozenset(secrets.hidden),
        )

"""The cache key of an arm."""

import functools
import re

from pydantic import BaseModel, ConfigDict

from runner.cache.fingerprints import LENGTH, fingerprint

_FINGERPRINT = re.compile(rf"[0-9a-f]{{{LENGTH}}}")
BASELINE = "the baseline's training"


class Identity(BaseModel):
    """All that could change an arm's score, apart from the seed."""

    model_config = ConfigDict(frozen=True)

    task: str
    variant: str
    config: dict[str, str]
    environment: dict[str, str]
    """Versions, the kind of device, and fingerprints of our code and of the data."""

    @functools.cached_property
    def key(self) -> str:
        """Equal keys mean that a seed's result can be reused. It is also the results' folder."""
        label = re.sub(r"[^A-Za-z0-9_-]+", "_", f"{self.task}-{self.variant}")[:60]
        return f"{label}/{fingerprint(self.model_dump())}"

    @property
    def versions(self) -> dict[str, str]:
        """The part of the environment that means something to a person."""
        return {k: v for k, v in self.environment.items() if not _FINGERPRINT.fullmatch(v)}

    def evaluated_on(self, baseline: "Identity") -> "Identity":
        """This arm's identity when it is evaluated on the weights of `baseline`."""
        environment = self.environment | {BASELINE: fingerprint(baseline.key)}
        return Identity.model_validate(self.model_dump() | {"environment": environment})

    def changes_since(self, old: "Identity") -> list[str]:
        return differences(old.config | old.environment, self.config | self.environment)


def differences(before: dict[str, str], after: dict[str, str]) -> list[str]:
    """The entries that differ, each with both values where they are readable."""
    found = []
    for name in sorted(before.keys() | after.keys()):
        values = before.get(name, "unset"), after.get(name, "unset")
        if values[0] != values[1]:
            opaque = any(len(v) > 60 or _FINGERPRINT.fullmatch(v) for v in values)
            found.append(name if opaque else f"{name} ({values[0]} -> {values[1]})")
    return found

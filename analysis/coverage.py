"""The record of what an answer compared, from which its headline and its gates follow."""

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Coverage:
    """Each entry is a phrase, such as "rank 1"."""

    covered: tuple[str, ...] = ()
    left_out: tuple[str, ...] = ()
    """What the answer says that it is not about. A gate may pass."""
    unseen: tuple[str, ...] = ()
    """What it would have to be about, and never saw. No gate passes."""

    @property
    def not_covered(self) -> tuple[str, ...]:
        return (*self.unseen, *self.left_out)

    def to_dict(self) -> dict[str, tuple[str, ...]]:
        return {"covered": self.covered, "not_covered": self.not_covered, "unseen": self.unseen}

    def __add__(self, other: "Coverage") -> "Coverage":
        both = zip(vars(self).values(), vars(other).values(), strict=True)
        return Coverage(*(tuple(dict.fromkeys((*own, *more))) for own, more in both))


def other_packages(versions: Mapping[str, tuple[str, str]]) -> str | None:
    """A sentence on the loaded packages that differ, from the baseline's and variant's versions."""
    each = [f"{name} {new} against {old}" for name, (old, new) in sorted(versions.items())]
    return f"Loaded packages that differ, the variant's first: {', '.join(each)}." if each else None

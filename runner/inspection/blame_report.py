"""What `blame` finds. Imports no torch."""

from dataclasses import dataclass

from runner.rewriting.rewrite import Rewrite


@dataclass(frozen=True)
class SiteEffect:
    place: str
    rewrite: str
    effect: float | None
    """The outputs' relative error with this site alone. None if they break, or are not finite."""
    calls: int


@dataclass(frozen=True)
class RewriteEffect:
    rewrite: str
    effect: float | None


@dataclass(frozen=True)
class Remaining:
    """On all the captured items."""

    error: float | None
    predictions_changed: float | None


@dataclass(frozen=True)
class Blame:
    finding: str
    items: int
    tolerance: float
    sites: list[SiteEffect]
    rewrites: list[RewriteEffect]
    remove: list[SiteEffect]
    together: list[SiteEffect]
    """Sites that do little alone, and any one of which is enough to remove."""
    before: Remaining
    after: Remaining
    repaired: tuple[Rewrite, ...]
    trains: bool
    notes: list[str]

"""What `port` did to a model. Imports no torch."""

from dataclasses import dataclass

from runner.rewriting.rewrite import Rewrite


@dataclass(frozen=True)
class Replacement:
    op: str
    variants: list[str]
    """One of the catalogue, and those that it needs in turn."""
    kind: str
    """The worst of their classes."""
    exact: bool
    places: list[str]
    error: float | None
    """The relative error that it adds to the model's outputs, on a few captured items."""


@dataclass(frozen=True)
class Leftover:
    op: str
    places: list[str]
    why: str


@dataclass(frozen=True)
class Ported:
    replaced: list[Replacement]
    left: list[Leftover]
    """If there are any, no file was written."""
    rewrites: tuple[Rewrite, ...]
    inputs: dict[str, list[int | str | None]]
    """Their shapes in the file. None is a size that may vary, and text gives its limits."""
    notes: list[str]

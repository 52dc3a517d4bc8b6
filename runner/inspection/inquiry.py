"""What is asked about a variant. Imports no torch."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

from runner.analysis.numerics.target import Target
from runner.config.schema import Rewrite


class Inquiry(BaseModel):
    model_config = ConfigDict(frozen=True)

    kind: Literal["diff", "ops"]
    baseline: tuple[Rewrite, ...]
    variant: tuple[Rewrite, ...]
    modes: tuple[str, ...] = ("train", "eval")
    target: Target | None = None
    remedies: dict[str, tuple[Rewrite, ...]] = Field(default_factory=dict)
    """The variants to try against ops that the target lacks."""

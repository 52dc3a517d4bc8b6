"""The replacements that `port` chooses from. Each is an ordinary variant file. Imports no torch."""

import functools
from pathlib import Path
from typing import Literal

import yaml
from pydantic import Field

import runner.conf
from runner.rewriting.rewrite import Rewrite
from runner.settings import Section

EXTRA_VARIANTS = Path(runner.conf.__file__).parent / "extra" / "variant"
KEYS = ("class", "removes", "needs", "fallback", "finite_only")
"""Those of a variant file that only the catalogue reads."""


class CatalogueEntry(Section):
    name: str
    description: str
    kind: Literal["identical", "rounding", "edge", "different"] = Field(alias="class")
    """As `diff` finds it."""
    removes: tuple[str, ...]
    needs: tuple[str, ...]
    """Core ATen ops, besides those that only reshape."""
    fallback: bool = False
    """Another entry is better where the target has what that needs."""
    finite_only: bool = False
    """It multiplies by zero what the op would not read, and zero times infinity is NaN."""
    rewrites: tuple[Rewrite, ...]
    """The last one takes the op away. Any others prepare for it."""

    @property
    def is_exact(self) -> bool:
        return self.kind in ("identical", "rounding")


@functools.cache
def catalogue() -> dict[str, CatalogueEntry]:
    files = {p.stem: yaml.safe_load(p.read_bytes()) for p in sorted(EXTRA_VARIANTS.glob("*.yaml"))}
    return {
        name: CatalogueEntry.model_validate(content | {"name": name})
        for name, content in files.items()
        if "removes" in content
    }

"""The replacements that `port` chooses from. Each is an ordinary variant file. Imports no torch."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import runner.conf
from runner.rewriting.rewrite import Rewrite

EXTRA_VARIANTS = Path(runner.conf.__file__).parent / "extra" / "variant"
KEYS = ("class", "removes", "needs", "fallback", "finite_only")
"""Those of a variant file that only the catalogue reads."""


@dataclass(frozen=True, kw_only=True)
class CatalogueEntry:
    name: str
    description: str
    kind: Literal["identical", "rounding", "edge", "different"]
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


Catalogue = Mapping[str, CatalogueEntry]


@functools.cache
def catalogue() -> Catalogue:
    """The user's Python is sent the result, since it may lack these packages."""
    import yaml
    from pydantic import TypeAdapter

    files = {p.stem: yaml.safe_load(p.read_bytes()) for p in sorted(EXTRA_VARIANTS.glob("*.yaml"))}
    entry = TypeAdapter(CatalogueEntry).validate_python
    return {
        name: entry(content | {"name": name, "kind": content["class"]})
        for name, content in files.items()
        if "removes" in content
    }

"""One op or module, and what replaces it. It needs only the standard library."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from runner.analysis.errors import InputError, listed

_SWAP = re.compile(r"\s*([\w.:]+)\s*=\s*([\w.:]+)\s*(?:@(.+))?")


@dataclass(frozen=True)
class Rewrite:
    """`rewrite_settings.py` reads one from a variant's file, and writes it back."""

    replacement: str
    function: str | None = None
    module: str | None = None
    either: str | None = None
    """A function or a module, whichever it turns out to be."""
    where: str | tuple[str, ...] | None = None
    excepting: str | tuple[str, ...] | None = None
    """Places that it leaves alone. Unlike `where`, one does not stand for the modules inside it."""
    when: Literal["always", "grad", "no_grad"] | None = None
    """By default `grad` for a loss, and otherwise `always`."""
    in_replacements: bool = False
    """It also acts inside the replacements of other torch functions."""

    @classmethod
    def __get_pydantic_core_schema__(cls, _: Any, handler: Any) -> Any:
        from runner.rewriting.rewrite_settings import rewrite_schema

        return rewrite_schema(handler)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """In models that older releases saved, the fields lie one level down."""
        vars(self).update(state.get("__dict__", state))

    @property
    def limited_to(self) -> tuple[str, ...]:
        return (self.where,) if isinstance(self.where, str) else self.where or ()

    @property
    def left_out(self) -> tuple[str, ...]:
        return (self.excepting,) if isinstance(self.excepting, str) else self.excepting or ()

    @property
    def target(self) -> str:
        return self.function or self.module or self.either or ""

    @property
    def label(self) -> str:
        where = f" in {self.where}" if self.where else ""
        where += f" except in {listed(self.left_out, 3)}" if self.left_out else ""
        return f"{self}{where} when {self.when}" if self.when else f"{self}{where}"

    def __str__(self) -> str:
        return f"{self.target} -> {self.replacement}"


def rewrite_from_text(text: str) -> dict[str, Any]:
    """From OLD=NEW or OLD=NEW@WHERE, as a variant file would have it."""
    if not (match := _SWAP.fullmatch(text)):
        raise InputError(
            f"--swap {text} will not work: write OLD=NEW or OLD=NEW@WHERE with dotted names, as "
            "in --swap torch.nn.ReLU=torch.nn.SiLU"
        )
    old, new, where = match.groups()
    if old == new:
        raise InputError(f"--swap {text} changes nothing: both names are the same.")
    patterns = where.split(",") if where and "," in where else where
    return {"replace": old, "with": new, "where": patterns}


def never_fired(fired: Mapping[str, Mapping[str, int]], missed: Sequence[str]) -> str | None:
    """The reason to refuse, given each rewrite's calls and what the rewrites could not reach."""
    idle = [rewrite for rewrite, places in fired.items() if not places]
    if not idle:
        return None
    return " ".join(
        [
            f"The rewrite {idle[0]} never fires: the model did not call it.",
            *missed,
            "Check that the model's forward uses that very function or module, and that any "
            "where: matches the name of a module.",
        ]
    )

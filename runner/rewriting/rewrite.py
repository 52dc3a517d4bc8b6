"""One op or module, and what replaces it. Imports no torch."""

from collections.abc import Mapping, Sequence

from pydantic import Field, model_validator

from runner.settings import Section, Text


class Rewrite(Section):
    function: Text | None = None
    module: Text | None = None
    replacement: Text = Field(alias="with")
    where: Text | tuple[Text, ...] | None = None

    @model_validator(mode="after")
    def _names_one_target(self) -> "Rewrite":
        if (self.function is None) == (self.module is None):
            raise ValueError("a rewrite names exactly one of function and module")
        return self

    @property
    def target(self) -> str:
        return self.function or self.module or ""

    @property
    def label(self) -> str:
        return f"{self} in {self.where}" if self.where else str(self)

    def __str__(self) -> str:
        return f"{self.target} -> {self.replacement}"


def never_fired(fired: Mapping[str, Mapping[str, int]], missed: Sequence[str]) -> str | None:
    """The reason to refuse, given each rewrite's calls and what the rewrites could not reach."""
    idle = [rewrite for rewrite, places in fired.items() if not places]
    if not idle:
        return None
    return " ".join(
        [
            f"The rewrite {idle[0]} never fires, so it would be reported as harmless.",
            *missed,
            "Check that the model's forward uses that very function or module, and that any "
            "where: matches the name of a module.",
        ]
    )

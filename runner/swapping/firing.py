"""Refusing a rewrite that was never used. Imports no torch."""

from collections.abc import Mapping, Sequence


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

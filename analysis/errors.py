"""Bad input, which reaches a user as one message and no traceback."""

import difflib
from collections.abc import Iterable, Sequence


class InputError(ValueError):
    """Something that the user must change. The message names it, and what would work."""


class NotApplicableError(InputError):
    """A variant means nothing on a task. A wide sweep passes over it; otherwise it is refused."""


def listed(names: Sequence[str], most: int) -> str:
    """The first few names, and how many more there are."""
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def counted(count: int, noun: str) -> str:
    """Such as "1 run", "2,000 runs" or "2 passes"."""
    return f"{count:,} {noun}{'' if count == 1 else 'es' if noun.endswith('s') else 's'}"


def percent(share: float) -> str:
    return f"{100 * share:.3g}%" if share < 9.99 else f"{share:.3g} times their size"


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known name, or else lists them."""
    choices = sorted(known)
    longer = [choice for choice in choices if len(name) > 2 and choice.startswith(name)]
    if nearest := longer if len(longer) == 1 else difflib.get_close_matches(name, choices, n=1):
        return f"Did you mean {nearest[0]}?"
    return f"Choose from: {', '.join(choices[:30])}."


class RunFailedError(Exception):
    """A run failed in a way that the message and its output explain, with no traceback of ours."""


def one_line(error: BaseException) -> str:
    """An exception's type and the start of its message."""
    return (
        f"{type(error).__name__}: {(str(error).strip().splitlines() or [''])[0][:200].rstrip('.')}"
    )

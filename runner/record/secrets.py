"""Keeping passwords out of all that is printed, logged or reported."""

import re
from collections.abc import Iterable

_IN_A_URI = re.compile(r"(\w://[^\s/:@]*:)\S+(?=@)|([?&;](?:password|pwd|token)=)[^\s&;'\"]+", re.I)
hidden: set[str] = set()
"""Values from the environment that the config uses."""


def hide(values: Iterable[str]) -> None:
    """Short values and plain numbers are left: blanking each "8" would garble every message."""
    hidden.update(v for v in values if len(v) >= 4 and not re.fullmatch(r"[\d.e+-]{,5}", v))


def redact(text: str) -> str:
    for secret in sorted(hidden, key=len, reverse=True):
        text = text.replace(secret, "***")
    return _IN_A_URI.sub(r"\1\2***", text)

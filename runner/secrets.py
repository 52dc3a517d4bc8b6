"""Keeping passwords out of all that is printed, logged or reported."""

import json
import os
import re
from collections.abc import Iterable
from urllib.parse import quote

_IN_A_URI = re.compile(
    r"(\w://[^\s/:@]*:)(?:(?!://)\S)+(?=@)|([?&;](?:password|pwd|token)=)[^\s&;'\"]+", re.I
)
hidden: set[str] = set()
"""Values from the environment that the config uses."""


def hide(values: Iterable[str]) -> None:
    """Short values and plain numbers are left: blanking each "8" would garble every message."""
    for value in values:
        if len(value) >= 4 and not re.fullmatch(r"[\d.e+-]{,5}", value):
            escaped = repr(value)[1:-1], json.dumps(value)[1:-1], quote(os.fsencode(value), safe="")
            hidden.update((value, *escaped))


def redact(text: str) -> str:
    for secret in sorted(hidden, key=len, reverse=True):
        text = text.replace(secret, "***")
    return without_passwords(text)


def without_passwords(text: str) -> str:
    lower = text.lower()  # the pattern is too slow for all of a long log
    if not any(sign in lower for sign in ("://", "password=", "pwd=", "token=")):
        return text
    return _IN_A_URI.sub(r"\1\2***", text)

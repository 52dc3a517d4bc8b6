"""The program's exit statuses."""

from enum import IntEnum


class Exit(IntEnum):
    DONE = 0
    NOT_MET = 1
    BAD_INPUT = 2
    FAILED = 3
    INTERRUPTED = 130

"""The terminal: answers on standard output, all else on standard error, exit statuses, Ctrl-C."""

import json
import os
import shlex
import shutil
import signal
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from enum import IntEnum
from typing import Any

from tqdm import tqdm

from runner.analysis.report.next_step import NextStep
from runner.secrets import redact


class Exit(IntEnum):
    """The program's exit statuses."""

    DONE = 0
    NOT_MET = 1
    BAD_INPUT = 2
    FAILED = 3
    INTERRUPTED = 130


def say(text: str) -> None:
    with suppress(OSError):  # a closed terminal must not end a trial
        tqdm.write(redact(text), file=sys.stderr)
        sys.stderr.flush()


def answer(text: str) -> None:
    with suppress(BrokenPipeError):
        print(text, flush=True)


def program() -> str:
    """How to start seedtrial from the user's shell."""
    return (
        "seedtrial" if shutil.which("seedtrial") else shlex.join([sys.executable, "-m", "runner"])
    )


def next_steps_text(steps: Iterable[NextStep]) -> str:
    return "".join(f"\n\nNext, {step.purpose}:\n  {program()} {step.arguments}" for step in steps)


def answer_next_steps(steps: Iterable[NextStep], *, after_a_gate: bool = False) -> None:
    """A gate's outcome stays the last line of standard output, where scripts look for it."""
    if text := next_steps_text(steps):
        (say if after_a_gate else answer)(text[1:])


def answer_json(value: Any) -> None:
    answer(json.dumps(value, indent=2, allow_nan=False))


@contextmanager
def deferred_interrupts() -> Iterator[Callable[[], bool]]:
    """Gives a function that tells whether one has come. A third ends the process on the spot."""
    received: list[int] = []

    def receive(number: int, _: object) -> None:
        received.append(number)
        if len(received) > 2:  # timeout(1) sends two for one request
            os._exit(Exit.INTERRUPTED)

    before = {number: signal.signal(number, receive) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield lambda: bool(received)
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)

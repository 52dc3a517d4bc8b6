"""Answers go to standard output; everything else goes to standard error."""

import json
import sys
from contextlib import suppress
from typing import Any

from tqdm import tqdm

from runner.secrets import redact


def say(text: str) -> None:
    with suppress(OSError):  # a closed terminal must not end a trial
        tqdm.write(redact(text), file=sys.stderr)
        sys.stderr.flush()


def answer(text: str) -> None:
    with suppress(BrokenPipeError):
        print(text, flush=True)


def answer_json(value: Any) -> None:
    answer(json.dumps(value, indent=2, allow_nan=False))

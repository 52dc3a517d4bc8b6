"""Finding, in a long run's first steps, the faults that would otherwise show only at its end."""

import inspect
import os
import re
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import torch
from torch import nn

from runner.cache.origins import local_modules
from runner.cache.recording import unrecorded
from runner.cache.run_folder import append_line
from runner.instrument import seeding
from runner.instrument.ranks import rank_and_world
from runner.instrument.spec import Restart, RunSpec
from runner.instrument.watching import Watch
from runner.rewriting.resolved import Swap
from runner.rewriting.rewrite import never_fired
from runner.rewriting.swaps import Swaps
from runner.tasks.command.details import reports_in

LONG_RUN_SECONDS = 5.0
"""A run that ends sooner is checked as a whole, which is surer and costs nothing more."""


class FirstSteps:
    def __init__(self, spec: RunSpec, swaps: Swaps, watch: Watch) -> None:
        self._spec, self._swaps, self._watch = spec, swaps, watch
        self.timer: threading.Timer | None = None

    def taken(self, models: Sequence[nn.Module]) -> None:
        """Call this once, after the first steps."""
        spec, start = self._spec, str(self._watch.start)
        if rank_and_world()[0] or not (spec.is_first or spec.compare_with):
            return
        if start == spec.compare_with:
            spec.refuse(spec.fixed_seed)
        if spec.compare_with:
            spec.end(list)
        reseeded = torch.initial_seed() not in (seeding.given.get("torch"), spec.seed)
        restart = reseeded and not spec.override_seed
        kinds = {type(part) for model in models for part in model.modules()}
        wait = self._watch.first_call + LONG_RUN_SECONDS - time.time()
        self.timer = threading.Timer(wait, self._check, (kinds, start if restart else None))
        self.timer.daemon = True
        self.timer.start()

    def _check(self, kinds: set[type], start: str | None) -> None:
        with unrecorded():
            self._report_idle(kinds)
        if start:
            self._spec.end(lambda: Restart((self._spec.seed + 1) % 2**32, start))

    def _report_idle(self, kinds: set[type]) -> None:
        fired = [self._swaps.fired, *(report.fired for report in reports_in(self._spec.folder))]
        for swap in self._swaps.all:
            label = swap.rewrite.label
            if swap.rewrite.when == "no_grad" or any(counts.get(label) for counts in fired):
                continue
            if not (swap.fired or _is_named(swap, kinds)):
                self._spec.refuse(str(never_fired({label: {}}, self._swaps.missed)))
            append_line(
                self._spec.folder.notes,
                f"The rewrite {label} has not fired in {self._watch.steps} steps. Unless it is "
                "used later, as in evaluation, stop now: the trial would be refused.",
            )


def _is_named(swap: Swap, kinds: set[type]) -> bool:
    """Whether the code that has been loaded mentions the target, and so may yet call it."""
    leaf = re.split("[.:]", swap.rewrite.target)[-1].strip("_")
    word = re.compile(rf"(?<!def )(?<!class )\b{leaf.replace('_', '_?')}(\dd)?_?\b", re.I)
    own = getattr(inspect.getmodule(swap.replacement), "__file__", None)
    for path in set(_source_files(kinds)) - {own}:
        with suppress(OSError):
            if word.search(Path(path).read_text(errors="replace")):
                return True
    return False


def _source_files(kinds: set[type]) -> Iterator[str]:
    modules = [*local_modules().values(), sys.modules["__main__"]]
    modules += filter(None, map(inspect.getmodule, kinds))
    for module in modules:
        path = getattr(module, "__file__", None)
        if path and os.path.dirname(torch.__file__) not in path:
            yield path

"""Finding, in a long run's first steps, the faults that would otherwise show only at its end."""

import inspect
import json
import os
import re
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import torch

from runner.analysis.report.run_notes import worded
from runner.cache.origins import local_modules
from runner.cache.recording import unrecorded
from runner.cache.run_folder import REPORT, append_line
from runner.instrument import seeding
from runner.instrument.events import Observer
from runner.instrument.ranks import rank_and_world
from runner.instrument.spec import FIRST_STEPS, Restart, RunSpec
from runner.rewriting.resolved import Swap
from runner.rewriting.rewrite import never_fired

LONG_RUN_SECONDS = 5.0
"""A run that ends sooner is checked as a whole, which is surer and costs nothing more."""


class FirstSteps(Observer):
    @classmethod
    def is_wanted(cls, spec: RunSpec) -> bool:
        return spec.seed_check is not None and not spec.sampling

    def start(self) -> None:
        self._timer: threading.Timer | None = None

    def before_backward(self, roots: Sequence[torch.Tensor], *, keeps_graph: bool) -> None:
        tap, spec, check = self.tap, self.spec, self.spec.seed_check
        if not (check and tap.steps == FIRST_STEPS and tap.calls) or rank_and_world()[0]:
            return
        start = tap.report()["start"]
        if start == check.compare_with:
            spec.refuse(check.refusal)
        if check.compare_with:
            spec.end(list)
        reseeded = torch.initial_seed() not in (seeding.given.get("torch"), spec.seed)
        restart = reseeded and not check.is_overridden
        kinds = {type(part) for model in tap.in_use for part in model.modules()}
        wait = tap.first_call + LONG_RUN_SECONDS - time.time()
        self._timer = threading.Timer(wait, self._check, (kinds, start if restart else None))
        self._timer.daemon = True
        self._timer.start()

    def at_exit(self) -> None:
        if self._timer:
            self._timer.cancel()

    def _check(self, kinds: set[type], start: str | None) -> None:
        with unrecorded():
            self._report_idle(kinds)
        if start:
            self.spec.end(lambda: Restart((self.spec.seed + 1) % 2**32, start))

    def _report_idle(self, kinds: set[type]) -> None:
        swaps, folder = self.tap.swaps, self.spec.folder
        reports = (json.loads(path.read_bytes()) for path in folder.files(REPORT))
        fired = [swaps.fired, *(report["fired"] for report in reports)]
        for swap in swaps.all:
            label = swap.rewrite.label
            if swap.rewrite.when == "no_grad" or any(counts.get(label) for counts in fired):
                continue
            if not (swap.fired or _is_named(swap, kinds)):
                self.spec.refuse(str(never_fired({label: {}}, swaps.missed)))
            append_line(folder.notes, worded("not_fired_yet", label, self.tap.steps))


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

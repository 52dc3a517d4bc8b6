"""Finding, in a long run's first steps, the faults that would otherwise show only at its end."""

import inspect
import os
import re
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import torch
from torch import nn

from runner.cache.origins import local_modules
from runner.cache.recording import unrecorded
from runner.cache.run_folder import append_line
from runner.rewriting.resolved import Swap
from runner.rewriting.rewrite import never_fired
from runner.rewriting.swaps import Swaps
from runner.tasks.command.details import reports_in
from runner.tasks.command.inside import seeding
from runner.tasks.command.inside.orders import Orders
from runner.tasks.command.inside.ranks import rank_and_world
from runner.tasks.command.inside.watching import FIRST_STEPS, Watch
from runner.tasks.interface import Restart

LONG_RUN_SECONDS = 5.0
"""A run that ends sooner is checked as a whole, which is surer and costs nothing more."""


class FirstSteps:
    def __init__(self, orders: Orders, swaps: Swaps, watch: Watch) -> None:
        self._orders, self._swaps, self._watch = orders, swaps, watch
        self._done = not (orders.is_first or orders.compare_with)

    def check(self, model: nn.Module) -> None:
        """Call this after each forward pass."""
        orders, watch = self._orders, self._watch
        if self._done or watch.steps < FIRST_STEPS:
            return
        if not orders.compare_with and time.time() - watch.first_call < LONG_RUN_SECONDS:
            return
        self._done, start = True, str(watch.start)
        if rank_and_world()[0]:
            return
        if start == orders.compare_with:
            orders.refuse(orders.fixed_seed)
        if orders.compare_with:
            orders.end(list)
        with unrecorded():
            self._report_idle(model)
        reseeded = torch.initial_seed() not in (seeding.given.get("torch"), orders.seed)
        if reseeded and not orders.override_seed:
            orders.end(lambda: Restart((orders.seed + 1) % 2**32, start))

    def _report_idle(self, model: nn.Module) -> None:
        fired = [self._swaps.fired, *(report.fired for report in reports_in(self._orders.folder))]
        for swap in self._swaps.all:
            label = swap.rewrite.label
            if swap.rewrite.when == "no_grad" or any(counts.get(label) for counts in fired):
                continue
            if not (swap.fired or _is_named(swap, model)):
                self._orders.refuse(str(never_fired({label: {}}, self._swaps.missed)))
            append_line(
                self._orders.folder.notes,
                f"The rewrite {label} has not fired in {self._watch.steps} steps. Unless it is "
                "used later, as in evaluation, stop now: the trial would be refused.",
            )


def _is_named(swap: Swap, model: nn.Module) -> bool:
    """Whether the code that has been loaded mentions the target, and so may yet call it."""
    leaf = re.split("[.:]", swap.rewrite.target)[-1].strip("_")
    word = re.compile(rf"(?<!def )(?<!class )\b{leaf.replace('_', '_?')}(\dd)?_?\b", re.I)
    own = getattr(inspect.getmodule(swap.replacement), "__file__", None)
    for path in set(_source_files(model)) - {own}:
        with suppress(OSError):
            if word.search(Path(path).read_text(errors="replace")):
                return True
    return False


def _source_files(model: nn.Module) -> Iterator[str]:
    modules = [*local_modules().values(), __import__("__main__")]
    modules += filter(None, {inspect.getmodule(type(part)) for part in model.modules()})
    for module in modules:
        path = getattr(module, "__file__", None)
        if path and os.path.dirname(torch.__file__) not in path:
            yield path

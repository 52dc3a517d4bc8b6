"""What a worker keeps between runs: its device, its data and its helpers."""

import functools
import itertools
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import torch
from filelock import FileLock, Timeout

from runner.config.schema import Arm, LoopArm
from runner.data import cache
from runner.external.client import Server
from runner.record.files import fingerprint
from runner.record.reads import Reads
from runner.record.results import Identity
from runner.training.batches import Batches
from runner.training.device import choose_device, configure, keep_freed_memory
from runner.worker.context import Context
from runner.worker.identity import identify
from runner.worker.reloading import Reloader

T = TypeVar("T")
_DATA_SETS_KEPT = 2


class WarmWorker:
    def __init__(self, context: Context) -> None:
        self.context = context
        self.server = Server()
        self._reloader = Reloader()
        self._batches: dict[str, Batches] = {}
        self._data: dict[str, dict[str, str]] = {}
        keep_freed_memory()
        if os.getcwd() not in sys.path:
            sys.path.insert(0, os.getcwd())

    def device(self, arm: Arm) -> torch.device:
        spread = arm.device in ("auto", "cuda") and torch.cuda.device_count() > 1
        device = choose_device(arm.device, self._slot if spread else 0)
        if device.type == "cuda":
            torch.cuda.set_device(device)  # where a bare "cuda" in the user's code leads
        return device

    def identify(self, arm: Arm, *, afresh: bool = False) -> Identity:
        """Data files are read once, unless `afresh`: from then on runs use the decoded copy."""
        data = self._fingerprint(arm, afresh=afresh) if isinstance(arm, LoopArm) else {}
        return identify(arm, self.device(arm), data, self.context.results)

    def batches(self, arm: LoopArm) -> Batches:
        device, found = self.device(arm), self._fingerprint(arm)
        key = fingerprint(
            [arm.task.name, arm.data.model_dump(), arm.train.crop, found, str(device)]
        )
        if key not in self._batches:
            if len(self._batches) == _DATA_SETS_KEPT:
                del self._batches[next(iter(self._batches))]
            dataset = cache.prepare(arm, found, self.context.results / "data")
            self._batches[key] = Batches(dataset, device)
        return self._batches[key]

    def call(self, arm: LoopArm, run: Callable[[], T]) -> tuple[T, Reads | None]:
        """Call `run` with torch set up for `arm`, and see what the user's code in it reads."""
        configure(threads=arm.threads, tf32=arm.train.tf32, deterministic=arm.train.deterministic)
        if not arm.users_code:
            return run(), None
        answer, watch = self._reloader.call(run, [self.context.results])
        return answer, watch.reads(self.context.variables)

    def _fingerprint(self, arm: LoopArm, *, afresh: bool = False) -> dict[str, str]:
        key = fingerprint([arm.task.name, arm.data.model_dump()])
        if afresh or key not in self._data:
            self._data[key] = cache.data_fingerprint(arm)
        return self._data[key]

    @functools.cached_property
    def _slot(self) -> int:
        """The lowest number that no other live worker holds."""
        for slot in itertools.count():
            self._slot_lock = FileLock(Path(self.context.scratch, f"{slot}.slot"))
            try:
                self._slot_lock.acquire(blocking=False)
            except Timeout:
                continue
            break
        return slot

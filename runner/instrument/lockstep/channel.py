"""The files through which the processes of both arms pass tensors. Each is deleted once read."""

import io
import itertools
import mmap
import pickle
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor

from runner.analysis.tensors.values import dtype_name
from runner.instrument.joining import our_modules
from runner.instrument.lockstep.settings import Lockstep

T = TypeVar("T")
_ALIGNMENT, _LENGTH_BYTES = 64, 8
_LONGEST_SLEEP = 0.02


class Channel:
    """Of one process. A command's second program to call a model meets the other's second."""

    def __init__(self, settings: Lockstep, rank: int, world: int) -> None:
        self._settings, self.rank, self.world, self._gathered = settings, rank, world, 0
        self.only_tells = False
        """This rank is ending, and rank 0 may be waiting for that before it gathers."""
        for self.program in itertools.count():
            with suppress(FileExistsError):
                self.path("claim", int(settings.is_baseline), rank).touch(exist_ok=False)
                break

    def path(self, kind: str, number: int, rank: int) -> Path:
        return self._settings.folder / f"{self.program}-{kind}-{number}-{rank}"

    def receive(self, kind: str, step: int, rank: int) -> Any:
        """What that rank of the baseline has sent. None if it never will."""
        path, absent = self.path(kind, step, rank), absence(self._settings, True, rank)
        wait_for_other_arm(self._settings, lambda: path.exists() or absent.exists())
        return load(path) if path.exists() else None

    def gather(self, value: T) -> list[T]:
        """The values of all this arm's ranks. The script's own process group is left alone."""
        if self.world == 1:
            return [value]
        self._gathered += 1
        save(value, self.path("gathered", self._gathered, self.rank))
        if self.only_tells:
            return [value]
        found = []
        for rank in range(self.world):
            path = self.path("gathered", self._gathered, rank)
            _wait(path.exists, absence(self._settings, False, rank).exists)
            found += [load(path)] if path.exists() else []
        self.path("gathered", self._gathered - 1, self.rank).unlink(missing_ok=True)
        return found


def absence(settings: Lockstep, baseline: bool, rank: int) -> Path:
    """A mark that the rank has ended without calling a model."""
    return settings.folder / f"absent-{baseline}-{rank}"


def wait_for_other_arm(settings: Lockstep, is_ready: Callable[[], bool]) -> None:
    """Or until it has ended."""
    ended = settings.ended(baseline=not settings.is_baseline)
    _wait(is_ready, ended.exists, settings.waiting(baseline=settings.is_baseline))


def _wait(
    is_ready: Callable[[], bool], never: Callable[[], bool], sign: Path | None = None
) -> None:
    for tries in itertools.count(1):
        if is_ready() or never():
            return
        time.sleep(min(1e-4 * tries, _LONGEST_SLEEP))
        if sign and not tries % 20:
            sign.touch()


def save(value: object, path: Path) -> None:
    """Tensors go as their bytes, which any version of torch can map without a copy."""
    draft = path.with_name(f"{path.name}.draft")
    with draft.open("wb") as file, our_modules():

        class Pickler(pickle.Pickler):
            def persistent_id(self, part: object) -> object:
                if not isinstance(part, Tensor):
                    return None
                start = file.tell()
                if part.numel():
                    flat = torch.empty(part.numel(), dtype=part.dtype, device="cpu")
                    flat.view(part.shape).copy_(part.detach())
                    file.write(flat.view(torch.uint8).numpy().data)
                    file.write(bytes(-file.tell() % _ALIGNMENT))
                return dtype_name(part.dtype), tuple(part.shape), start

        Pickler(rest := io.BytesIO()).dump(value)
        file.write(rest.getvalue() + rest.tell().to_bytes(_LENGTH_BYTES, "little"))
    draft.replace(path)


def load(path: Path) -> Any:
    with path.open("rb") as file:
        memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, stored: Any) -> Tensor:
            name, shape, start = stored
            dtype, count = getattr(torch, name), torch.Size(shape).numel()
            if not count:
                return torch.empty(shape, dtype=dtype, device="cpu")
            return torch.frombuffer(memory, dtype=dtype, count=count, offset=start).view(shape)

    length = int.from_bytes(memory[-_LENGTH_BYTES:], "little")
    with our_modules():
        return Unpickler(io.BytesIO(memory[-_LENGTH_BYTES - length : -_LENGTH_BYTES])).load()

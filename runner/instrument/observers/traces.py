"""Fingerprints of what a process does, which tell whether two runs did the same."""

import hashlib
import heapq
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from runner.tasks.command.merging import ITEMS_KEPT

_MOST_OPS = 200_000
_MOST_NUMBERS = 1 << 16


class Digest:
    def __init__(self) -> None:
        self._hash = hashlib.sha256()

    def add(self, value: object) -> None:
        self._hash.update(value if isinstance(value, bytes) else repr(value).encode())

    def add_tensors(self, tensors: Iterable[Tensor]) -> None:
        for tensor in filter(is_plain, tensors):
            flat = tensor.detach().flatten()
            sampled = flat[:: len(flat) // _MOST_NUMBERS | 1].cpu().contiguous()
            self.add(sampled.clone().view(torch.uint8).numpy().tobytes())

    def __str__(self) -> str:
        return self._hash.hexdigest()[:24]


class OpTrace(TorchFunctionMode):
    """Adds each op to a digest, with those of its arguments that are not tensors."""

    def __init__(self, digest: Digest, digits: int, see: Callable[..., None] | None = None) -> None:
        """Give few `digits` where a number may have been computed, and so hold rounding noise."""
        super().__init__()
        self._digest, self._digits, self._see, self.ops = digest, digits, see, 0

    @property
    def is_full(self) -> bool:
        return self.ops >= _MOST_OPS

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if not self.is_full:
            self.ops += 1
            values = (*args, *(kwargs or {}).values())
            plain = [
                f"{value:.{self._digits}g}" if isinstance(value, float) else value
                for value in values
                if isinstance(value, int | float | str | torch.dtype)
            ]
            self._digest.add(f"{getattr(func, '__name__', '')}{plain}")
            if self._see:
                self._see(func, values)
        return func(*args, **kwargs or {})


class ItemHashes:
    """The least hashes of the rows that a model is given: a sample that ignores their order."""

    def __init__(self) -> None:
        self.least: list[int] = []
        self._batches: list[Tensor] = []

    def add(self, inputs: Sequence[Tensor]) -> None:
        for batch in [tensor for tensor in inputs if is_plain(tensor) and tensor.ndim][:1]:
            if batch.numel() and not batch.is_complex():
                rows = batch.detach().reshape(len(batch), -1)
                if rows.is_floating_point():
                    numbers = rows[:, :: rows.shape[1] // 256 | 1].float().contiguous()
                    self._batches.append(numbers.view(torch.int32).sum(1))
                else:  # each token once, since the padding depends on the batch
                    tokens = rows.long().sort(1).values
                    new = tokens.diff(dim=1, prepend=tokens[:, :1] - 1) != 0
                    self._batches.append((tokens * tokens * new).sum(1))
        if len(self._batches) > 256:
            self.settle()

    def settle(self) -> list[int]:
        sums = [total for batch in self._batches for total in batch.tolist()]
        hashes = {total * 0x9E3779B97F4A7C15 % (1 << 61) >> 13 for total in sums}
        self.least, self._batches = heapq.nsmallest(ITEMS_KEPT, hashes.union(self.least)), []
        return self.least


def is_plain(tensor: Tensor) -> bool:
    odd = (
        tensor.is_meta or tensor.is_nested or tensor.is_quantized or tensor.layout != torch.strided
    )
    wrapped = torch._C._functorch.is_functorch_wrapped_tensor(tensor)
    return type(tensor) in (Tensor, torch.nn.Parameter) and not (odd or wrapped)

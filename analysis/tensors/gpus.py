"""The state of the GPUs: which are in use, whether a graph is captured, and TF32."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch


def gpus_in_use() -> range:
    """Those whose generators can be read: none in a forked process, or during a graph's capture."""
    is_usable = torch.cuda.is_initialized() and not is_capturing()
    return range(torch.cuda.device_count() if is_usable else 0)


def is_capturing() -> bool:
    """A CUDA graph is being recorded, so nothing is computed and nothing may wait for the GPU."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def allows_tf32(kind: str) -> bool:
    """For "matmul", "conv" or "rnn". From torch 2.9 on, reading the older switches may raise."""
    backend: Any = torch.backends.cuda.matmul if kind == "matmul" else torch.backends.cudnn
    if not hasattr(torch.backends, "fp32_precision"):
        return bool(backend.allow_tf32)
    return bool((backend if kind == "matmul" else getattr(backend, kind)).fp32_precision == "tf32")


@contextmanager
def without_default_tf32() -> Iterator[None]:
    """cuDNN has it on unless told otherwise. The older switch would clash with a newer one."""
    is_default = getattr(torch.backends, "fp32_precision", "none") == "none"
    is_on = is_default and allows_tf32("conv") and allows_tf32("rnn")
    if is_on:
        torch.backends.cudnn.allow_tf32 = False
    try:
        yield
    finally:
        if is_on:
            torch.backends.cudnn.allow_tf32 = True

"""Settings of the user's code that round more coarsely than many a rewrite differs."""

import os
from collections.abc import Iterator
from typing import Any

import torch


def precision_warnings() -> Iterator[str]:
    if torch.is_autocast_enabled("cuda") or torch.is_autocast_enabled("cpu"):
        yield "The code asks for mixed precision, which may drown the rewrite."
    backends: Any = torch.backends
    convolutions = torch.cuda.is_initialized() and backends.cudnn.conv.fp32_precision == "tf32"
    tf32 = convolutions or backends.cuda.matmul.fp32_precision == "tf32"
    if tf32 and os.environ.get("NVIDIA_TF32_OVERRIDE") != "0":
        yield (
            "The code runs with TF32, which on a GPU may drown the rewrite. "
            "NVIDIA_TF32_OVERRIDE=0 turns it off."
        )

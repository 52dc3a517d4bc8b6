"""Setting torch up so that nothing alters the op under test."""

import os

import torch


def configure(*, tf32: bool = False, deterministic: bool = False) -> None:
    # The older switches: torch.export and cudnn.flags read them, which raises after the newer.
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = tf32
    # Off by default, since on CUDA it replaces bilinear resizing by other ops.
    # The first call of the switch takes seconds.
    if deterministic != torch.are_deterministic_algorithms_enabled():
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(deterministic)

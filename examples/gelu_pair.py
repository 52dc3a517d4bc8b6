"""A pair file for `diff`: two functions or modules, and their inputs."""

import torch
import torch.nn.functional as F
from torch import Tensor


def reference(x: Tensor) -> Tensor:
    return F.gelu(x)


def candidate(x: Tensor) -> Tensor:
    return x * torch.sigmoid(1.702 * x)


def inputs() -> tuple[Tensor]:
    return (torch.randn(16, 64),)

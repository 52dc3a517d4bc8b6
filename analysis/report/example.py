"""A test item to show in the report."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Example:
    """A held-out image (C, H, W), with its true and predicted classes (H, W) for one seed."""

    seed: int
    image: NDArray[np.uint8]
    truth: NDArray[np.uint8]
    baseline: NDArray[np.uint8]
    variant: NDArray[np.uint8]

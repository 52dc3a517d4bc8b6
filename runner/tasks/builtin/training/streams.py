"""A seed's separate random streams, so that swapping an op changes nothing else."""

from enum import IntEnum

import numpy as np


class Stream(IntEnum):
    WEIGHTS = 0
    BATCHES = 1
    DROPOUT = 2
    ULP_NOISE = 3
    EVALUATION = 4


def stream_seed(seed: int, stream: Stream, family: int) -> int:
    """`family` is `train.stream`, which the reseed control changes."""
    return int(np.random.SeedSequence(seed, spawn_key=(family, stream)).generate_state(1)[0])

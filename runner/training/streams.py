"""A seed's separate random streams, so that swapping an op changes nothing else."""

import random
from enum import IntEnum

import numpy as np
import torch


class Stream(IntEnum):
    WEIGHTS = 0
    BATCHES = 1
    DROPOUT = 2
    ULP_NOISE = 3
    EVALUATION = 4


def stream_seed(seed: int, stream: Stream, family: int) -> int:
    """`family` is `train.stream`, which the reseed control changes."""
    return int(np.random.SeedSequence(seed, spawn_key=(family, stream)).generate_state(1)[0])


def seed_everything(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)

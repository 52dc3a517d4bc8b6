"""What each pair of scores belongs to."""

from enum import Enum


class Unit(Enum):
    SEED = "seed"
    TEST_ITEM = "test item"
    TEST_SET = "test set"

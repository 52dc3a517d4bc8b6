"""Which of the variant's models stands for which of the baseline's, by their names and inputs."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..tensors.distances import Array
from .record import RecordReader


@dataclass(frozen=True)
class ModelPair:
    baseline: str
    variant: str
    surplus: int
    """How many more items the variant's was given, apart from any that calibrated it first."""
    same_count: bool


def shown(model: str) -> str:
    """Without the number that tells it from others of its class."""
    return model.partition(" ")[2]


def pair_models(
    baseline: Sequence[RecordReader], variant: Sequence[RecordReader]
) -> tuple[list[ModelPair], list[str]]:
    """The pairs, and a phrase for each model that has no partner.

    A model that runs before all the others, on inputs of its own, only prepares them.
    """
    old, new = _items_by_model(baseline), _items_by_model(variant)
    shares = {(a, b) for a in old for b in new if np.isin(old[a], new[b]).any()}
    found = [(a, a) for a in old if a in new and ((a, a) in shares or not _has(shares, 0, a))]

    def alone(side: int) -> list[str]:
        return [name for name in reversed((old, new)[side]) if not _has(found, side, name)]

    for a in alone(0):
        fitting = sorted(alone(1), key=lambda b: ((a, b) not in shares, shown(a) != shown(b)))
        found += [(a, b) for b in fitting[:1]]
    for b in alone(1):  # such as a converted copy, which is scored after the original
        found += [(a, b) for a in reversed(old) if (a, b) in shares and shown(a) == shown(b)][:1]
    unpaired = []
    for side, (arm, models) in enumerate((("baseline", old), ("variant", new))):
        prepares = True
        for name in models:
            prepares &= name in alone(side) and not _has(shares, side, name)
            if name in alone(side) and not prepares:
                unpaired.append(f"{shown(name)}, which only the {arm} calls")
    return [_pair(a, b, old[a], new[b]) for a, b in found], unpaired


def _has(pairs: Sequence[tuple[str, str]] | set[tuple[str, str]], side: int, name: str) -> bool:
    return any(pair[side] == name for pair in pairs)


def _items_by_model(records: Sequence[RecordReader]) -> dict[str, Array]:
    keys: dict[str, list[int]] = {}
    for call in (call for record in records for call in record.calls() if not call.continues):
        keys.setdefault(call.model, []).extend(call.keys)
    return {model: np.array(own) for model, own in keys.items() if own}


def _pair(baseline: str, variant: str, old: Array, new: Array) -> ModelPair:
    surplus = max(len(new) - len(old), 0)
    calibrated = np.isin(old, new[surplus:]).all() and not np.isin(new[:surplus], old).any()
    return ModelPair(baseline, variant, 0 if calibrated else surplus, len(old) == len(new))

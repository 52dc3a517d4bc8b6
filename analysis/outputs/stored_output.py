"""One item's stored output: all of it, or its predictions and a sample of its values."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from ..tensors.distances import Array
from .predictions import Predictor

_FACTOR = 3  # a power of two would meet the same column of every row of an image


@dataclass(frozen=True)
class StoredOutput:
    shape: tuple[int, ...]
    values: Array
    """The output itself if it is whole, and otherwise (positions, classes)."""
    predictor: Predictor | None = None
    """By which it was laid out, if it is not whole."""
    predicted: Array | None = None
    steps: tuple[int, int] = (1, 1)
    """Between the positions, and between the classes, that were kept."""

    @property
    def is_whole(self) -> bool:
        return self.predictor is None

    @property
    def form(self) -> Array:
        """An array with the whole output's shape and dtype."""
        return np.broadcast_to(np.zeros((), self.values.dtype), self.shape)

    def laid_out(self, predictor: Predictor) -> "StoredOutput":
        if not self.is_whole:
            return self
        positions = predictor.positions(self.values[None])[0]
        return StoredOutput(self.shape, positions, predictor, predictor(positions))

    def at_most(self, size: int, predictor: Predictor) -> "StoredOutput":
        """A sample of at most `size` values. It has whole positions if any fits, for KL."""
        if self.values.size <= size:
            return self
        own, steps = self.laid_out(predictor), [1, 1]
        for axis in (0, 1):
            while own.values.shape[axis] > steps[axis]:
                if own.values[:: steps[0], :: steps[1]].size <= size:
                    break
                steps[axis] *= _FACTOR
        return own.thinned((steps[0], steps[1]))

    def thinned(self, steps: tuple[int, int]) -> "StoredOutput":
        rows, columns = (new // old for new, old in zip(steps, self.steps, strict=True))
        return replace(self, values=self.values[::rows, ::columns], steps=steps)


def alike(
    old: StoredOutput, new: StoredOutput, predictor: Predictor
) -> tuple[StoredOutput, StoredOutput]:
    """Both outputs, thinned to the same sample."""
    predictor = old.predictor or new.predictor or predictor
    old, new = old.laid_out(predictor), new.laid_out(predictor)
    steps = max(old.steps[0], new.steps[0]), max(old.steps[1], new.steps[1])
    return old.thinned(steps), new.thinned(steps)


def named_like(
    old: Mapping[str, StoredOutput], new: Mapping[str, StoredOutput]
) -> dict[str, StoredOutput]:
    """A file's outputs under the other arm's names: by name, or else by their sizes and order."""
    found = {name: new[name] for name in old if name in new}
    others = [one for name, one in new.items() if name not in old]
    for name in (name for name in old if name not in found):
        fits = [n for n, one in enumerate(others) if one.form.size == old[name].form.size]
        if fits or (others and len(old) == 1):
            found[name] = others.pop(fits[0] if fits else 0)
    for name, one in found.items():
        if one.is_whole and one.form.squeeze().shape == old[name].form.squeeze().shape:
            found[name] = StoredOutput(old[name].shape, one.values.reshape(old[name].shape))
    return found

"""Telling a mask's classes from the values that smoothing or compression left around them.

A class fills areas. A blend lies on a slope between two other values, and ringing stays close to
its class. Distances are on the scale of 8-bit channels.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from runner.tasks.builtin.data import labels
from runner.tasks.builtin.data.dataset import with_progress
from runner.tasks.builtin.data.mask_files import MaskFile

NEAR = 24
"""About as far as JPEG's ringing goes at usual qualities."""
_FEWEST_SMEARED_VALUES = 3
_LARGEST_PLAIN_INDEX = 32


@dataclass(frozen=True)
class Census:
    """For each label of some masks, how many pixels have it, and how they lie."""

    values: NDArray[np.int64]
    white: int
    """The number that counts as 255."""
    pixels: NDArray[Any]
    inner: NDArray[Any]
    """Those whose eight neighbours have the same label."""
    sloping: NDArray[Any]
    """Those between the labels of two opposite neighbours."""
    rippling: NDArray[Any]
    """Those that differ from two opposite neighbours, and only slightly from one of them."""

    @classmethod
    def of(cls, masks: Sequence[MaskFile]) -> "Census":
        values = np.unique(np.concatenate([mask.values for mask in masks]))
        white = int(values[values < labels.COLOUR].max(initial=255))
        counts = np.zeros((4, len(values)), np.int64)
        for mask in with_progress(masks, "Checking masks"):
            inner = uniform(mask.positions)
            own = [mask.counts, tally(mask, inner), *_slopes_and_ripples(mask, ~inner, white)]
            np.add.at(counts.T, np.searchsorted(values, mask.values), np.transpose(own))
        seen = counts[0] > 0
        return cls(values[seen], white, *counts[:, seen])

    @property
    def points(self) -> NDArray[np.float32]:
        return labels.points(self.values, self.white)

    @property
    def thin(self) -> NDArray[np.bool_]:
        """Which labels are found only as lines or specks."""
        return np.asarray(10 * self.inner < self.pixels)

    @property
    def blends(self) -> NDArray[np.bool_]:
        """Which labels are found only as thin lines between two others."""
        return np.asarray(self.thin & (2 * self.sloping > self.pixels))

    @property
    def smeared(self) -> bool:
        """Most labels are blends or ringing. A few thin ones may well be classes."""
        numbers = self.values[self.values != 255]
        consecutive = len(numbers) > 0 and np.ptp(numbers) == len(numbers) - 1
        if consecutive and numbers.max() < _LARGEST_PLAIN_INDEX:
            return False
        if 5 * self.inner.sum() < self.pixels.sum():  # a texture, with no areas to go by
            return False
        # A small object with a number near its background's is flat, where ringing ripples.
        points, loose = self.points, 2 * self.rippling > self.pixels
        ringing, ringed = np.zeros_like(loose), 0
        for centre in _apart(points, plateaus(self.pixels, self.inner)):
            around = loose & (labels.distance(points, points[centre]) <= NEAR)
            ringing, ringed = ringing | around, ringed + bool(around.any())
        # Thin classes 1, 2 and 3 on a background of 0 look like ringing, but around one class only.
        rings = ringed >= 2 and not consecutive
        if self.blends.sum() < _FEWEST_SMEARED_VALUES and not rings:
            return False
        smear = int((self.blends | ringing).sum())
        return smear >= _FEWEST_SMEARED_VALUES and 2 * smear >= len(self.values)


def plateaus(pixels: NDArray[Any], inner: NDArray[Any]) -> NDArray[np.intp]:
    """The places of the labels that fill areas, commonest first. A flat 8x8 block is too small."""
    found = np.flatnonzero((inner >= 100) & (inner > 0.6 * pixels))
    return found[np.argsort(-inner[found], kind="stable")]


def _apart(points: NDArray[np.float32], candidates: NDArray[np.intp]) -> list[int]:
    """The candidates that are not near an earlier one."""
    kept: list[int] = []
    for candidate in candidates.tolist():
        if (labels.distance(points[kept], points[candidate]) > NEAR).all():
            kept.append(candidate)
    return kept


def uniform(grid: NDArray[Any]) -> NDArray[np.bool_]:
    """Where a pixel equals its eight neighbours."""
    wide = np.pad(grid, 1, "edge")
    rows = (wide[:, :-2] == wide[:, 1:-1]) & (wide[:, 2:] == wide[:, 1:-1])
    column = (wide[:-2, 1:-1] == grid) & (wide[2:, 1:-1] == grid)
    return np.asarray(rows[:-2] & rows[1:-1] & rows[2:] & column)


def tally(mask: MaskFile, where: NDArray[np.bool_]) -> NDArray[np.intp]:
    """How many of these pixels have each of the mask's values."""
    return np.bincount(mask.positions[where], minlength=len(mask.values))


def _slopes_and_ripples(
    mask: MaskFile, among: NDArray[np.bool_], white: int
) -> list[NDArray[np.intp]]:
    """How many of these pixels slope, and how many ripple, for each of the mask's values."""
    points, wide = labels.points(mask.values, white), np.pad(mask.positions, 1, "edge")
    rows, columns = np.nonzero(among)
    places = mask.positions[among]
    own, (slopes, ripples) = points[places], np.zeros((2, len(places)), bool)
    for down, right in ((0, 1), (1, 0)):
        before = points[wide[rows + 1 - down, columns + 1 - right]]
        after = points[wide[rows + 1 + down, columns + 1 + right]]
        same_way = (own - before) * (after - own)
        slopes |= (same_way.sum(1) > 0) & (same_way.min(1) >= -1)
        step = np.minimum(labels.distance(own, before), labels.distance(own, after))
        ripples |= (step > 0) & (step <= NEAR)
    return [np.bincount(places[found], minlength=len(points)) for found in (slopes, ripples)]

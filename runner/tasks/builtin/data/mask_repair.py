"""Recovering the classes of masks that were smoothed or compressed."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import combinations
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from runner.analysis.errors import InputError
from runner.tasks.builtin.data import labels
from runner.tasks.builtin.data.dataset import MAX_CLASSES, with_progress
from runner.tasks.builtin.data.labels import distance
from runner.tasks.builtin.data.mask_files import MaskFile
from runner.tasks.builtin.data.smearing import NEAR, Census, plateaus, tally, uniform

_DRIFT = 8  # how far a lossy format moves the value of a whole area
_FRINGE = 64  # how far a lossy format's colours stray along an edge
_REACH_PIXELS = 3
_FEWEST_PIXELS = 12
_MOST_SMALL_CLASSES = 16


def repair(masks: Sequence[MaskFile], exact: Collection[int], void: int | None) -> list[MaskFile]:
    """The masks with every pixel given to a class. `exact` are the labels of the other masks."""
    census = Census.of(masks)
    classes = _large_classes(masks, census, exact)
    for _ in range(_MOST_SMALL_CLASSES):
        centres = labels.points(np.array(classes), census.white)
        odd = np.zeros(len(census.values), np.int64)
        for mask in with_progress(masks, "Finding the masks' classes"):
            np.add.at(odd, *_unexplained(mask, centres, census))
        if (small := _small_class(census, odd, centres)) is None:
            break
        classes.append(small)
    if len(classes) < 2:
        raise _beyond_repair(masks[0], "its values are too close to tell apart")
    foreign = odd * (_distance_from_blends(census.points, centres) > _FRINGE)
    if small is not None or foreign.sum() >= max(_FEWEST_PIXELS, census.pixels.sum() * 1e-5):
        worst = int(census.values[(foreign if foreign.any() else odd).argmax()])
        raise _beyond_repair(_holding(masks, worst), f"{labels.name(worst)} is of no clear class")
    values = np.array([label if label in exact else _tidy(label, void) for label in classes])
    return [
        replace(mask, values=values, positions=_assign(mask, centres, census.white), indices=None)
        for mask in with_progress(masks, "Repairing masks")
    ]


def _large_classes(masks: Sequence[MaskFile], census: Census, exact: Collection[int]) -> list[int]:
    """The labels that fill areas. Two that are near each other cannot be told from noise."""
    classes: list[int] = []
    filling = census.values[plateaus(census.pixels, census.inner)].tolist()
    if not filling:
        filling = [int(census.values[census.pixels.argmax()])]
    areas = distance(census.points, labels.points(np.array(filling[:1]), census.white)) <= NEAR
    if (
        20 * census.inner.sum() < census.pixels.sum()
        and census.pixels[areas].sum() * 3 < census.pixels.sum()
    ):
        raise _beyond_repair(masks[0], "it has few areas of one value, like a photograph")
    for label in dict.fromkeys([*sorted(exact), *filling]):
        points = labels.points(np.array([label, *classes]), census.white)
        gaps = distance(points[1:], points[0])
        if len(classes) > MAX_CLASSES - _MOST_SMALL_CLASSES:
            raise _beyond_repair(masks[0], "there are too many")
        if (gaps > NEAR).all():
            classes.append(label)
            continue
        other = classes[gaps.argmin()]
        if label in exact or gaps.min() > _DRIFT or not _drifted(masks, label, other):
            close = f"{labels.name(other)} and {labels.name(label)} are too close to tell apart"
            raise _beyond_repair(_holding(masks, label), close)
    return classes


def _drifted(masks: Sequence[MaskFile], one: int, other: int) -> bool:
    """Whether these may be one class. Within a file, JPEG moves all areas of a value alike."""
    for mask in masks:
        if mask.lossy in (None, "JPEG") and one in mask.values:
            filling = mask.values[plateaus(mask.counts, tally(mask, uniform(mask.positions)))]
            if one in filling and (other in filling or not mask.lossy):
                return False
    return True


def _small_class(census: Census, odd: NDArray[Any], centres: NDArray[np.float32]) -> int | None:
    """A value around which the unexplained pixels gather, where blends would be spread out."""
    points, left = census.points, odd.copy()
    if len(centres) == 1 and left.sum() >= _FEWEST_PIXELS:  # thin lines reach their value rarely
        common = np.flatnonzero(5 * left >= left.max())
        return int(census.values[common[distance(points[common], centres[0]).argmax()]])
    for _ in range(_MOST_SMALL_CLASSES):
        if left.sum() < _FEWEST_PIXELS:
            break
        around = distance(points, points[left.argmax()]) <= NEAR
        middle = np.average(points[around], 0, odd[around]).astype(np.float32)
        gaps = distance(points, middle)
        core, rim = gaps <= NEAR / 2, (gaps > NEAR / 2) & (gaps <= 1.5 * NEAR)
        beyond = distance(middle, centres).min() > 1.5 * NEAR
        stands_out = census.pixels[core].sum() > 1.5 * census.pixels[rim].sum()
        if beyond and stands_out and odd[core].sum() >= _FEWEST_PIXELS:
            return int(census.values[(census.pixels * core).argmax()])
        left[around] = 0
    return None


def _unexplained(
    mask: MaskFile, centres: NDArray[np.float32], census: Census
) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Labels, as places in the census, of pixels of no class that are on no edge between two."""
    points = labels.points(mask.values, census.white)
    nearest, gaps = _nearest(points, centres)
    far = (gaps > NEAR)[mask.positions]
    own = points[mask.positions[far]]
    around = _windows(mask.positions, 1)[far].reshape(len(own), 9)
    level = distance(points[around], own[:, None]).max(1, initial=0) <= NEAR
    # An edge has a class on each side. Ringing and colour fringes are found only near one.
    firm = np.where(gaps <= NEAR, nearest, np.uint8(255))[mask.positions]
    close = _windows(firm, _REACH_PIXELS)[far]
    first = close.min((1, 2), initial=255, keepdims=True)
    on_edge = ((close != first) & (close != 255)).any((1, 2))
    counts = np.bincount(mask.positions[far][level | ~on_edge], minlength=len(points))
    return np.searchsorted(census.values, mask.values[counts > 0]), counts[counts > 0]


def _assign(mask: MaskFile, centres: NDArray[np.float32], white: int) -> NDArray[np.uint8]:
    """Each pixel's class. On an edge it is one of those that meet there.

    The nearest value would not do: the edge between 0 and 255 passes through 128.
    """
    points = labels.points(mask.values, white)
    nearest, gaps = _nearest(points, centres)
    found: NDArray[np.uint8] = nearest[mask.positions]
    if len(centres) == 2:
        return found
    firm = np.where(gaps <= NEAR, nearest, np.uint8(255))[mask.positions]
    inner = uniform(found) & (firm != 255)
    own, chosen = points[mask.positions[~inner]], found[~inner]
    around = _windows(np.where(inner, found, np.uint8(255)), _REACH_PIXELS)[~inner]
    best, local = chosen.copy(), np.full(len(own), np.inf)
    low, high = np.full_like(own, np.inf), np.full_like(own, -np.inf)
    for number in np.unique(found[inner]):
        here, centre = (around == number).any((1, 2)), centres[number]
        gap = np.where(here, np.square(own - centre).sum(1), np.inf)
        best[gap < local], local = number, np.minimum(gap, local)
        low[here], high[here] = np.minimum(low[here], centre), np.maximum(high[here], centre)
    # A pixel that is no mixture of the areas around it is part of a thin line, and keeps its class.
    mixture = ((own >= low - 2 * NEAR) & (own <= high + 2 * NEAR)).all(1)
    # So does one of a band. Smoothing draws lines one pixel wide, and compression does not.
    alike = (_windows(firm, 1)[~inner] == chosen[:, None, None]).sum((1, 2))
    band = (firm[~inner] == chosen) & (alike >= (3 if mask.lossy else 4))
    found[~inner] = np.where(mixture & ~band, best, chosen)
    return found


def _nearest(
    points: NDArray[np.float32], centres: NDArray[np.float32]
) -> tuple[NDArray[np.uint8], NDArray[Any]]:
    """The number of the nearest centre to each point, and how far it is."""
    numbers = np.argmin([np.square(points - centre).sum(1) for centre in centres], 0)
    return numbers.astype(np.uint8), distance(points, centres[numbers])


def _windows(grid: NDArray[Any], reach: int) -> NDArray[Any]:
    return sliding_window_view(np.pad(grid, reach, "edge"), (2 * reach + 1,) * 2)


def _distance_from_blends(
    points: NDArray[np.float32], centres: NDArray[np.float32]
) -> NDArray[Any]:
    least = np.full(len(points), np.inf)
    for start, end in combinations(centres, 2):
        left, line = least > _FRINGE, end - start
        share = np.clip((points[left] - start) @ line / (line @ line), 0, 1)
        least[left] = np.minimum(least[left], distance(points[left], start + share[:, None] * line))
    return least


def _tidy(label: int, void: int | None) -> int:
    """The label that this one most likely was before it drifted: #0000fe is #0000ff."""
    colour = np.array(labels.channels(label))
    if void is not None and np.abs(colour - labels.channels(void)).max() <= _DRIFT:
        return void
    if colour.min() < 0 or colour.max() > 255:
        return label
    return int(labels.of_colours(np.where(colour <= 3, 0, np.where(colour >= 252, 255, colour))))


def _holding(masks: Sequence[MaskFile], label: int) -> MaskFile:
    return next((mask for mask in masks if label in mask.values), masks[0])


def _beyond_repair(mask: MaskFile, why: str) -> InputError:
    cause = f"is a lossy {mask.lossy}" if mask.lossy else "was smoothed or once compressed"
    return InputError(
        f"The mask {mask.path} {cause}, and its classes cannot be recovered: {why}. Export the "
        "masks again as PNG, resized only by nearest neighbour. If every value is a class, save "
        "them as .npy."
    )

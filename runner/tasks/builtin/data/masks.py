"""Turning the labels of all of a data set's masks into class numbers."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from runner.analysis.errors import InputError, listed
from runner.tasks.builtin.data import labels, layout
from runner.tasks.builtin.data.dataset import MAX_CLASSES, VOID
from runner.tasks.builtin.data.mask_files import MaskFile
from runner.tasks.builtin.data.mask_repair import repair
from runner.tasks.builtin.data.smearing import Census

Ignored = int | tuple[int, int, int] | None


def number_classes(
    masks: Sequence[MaskFile], ignored: Ignored, notes: list[str]
) -> tuple[list[str], Iterator[NDArray[np.uint8]]]:
    """The classes' names, and each mask as class numbers. Adds to `notes`."""
    masks, void = _resolve_palettes(_resolve_transparency(masks, notes), ignored, notes)
    masks = _resolve_smearing(masks, void, notes)
    shown = [set(mask.values[mask.counts > 0].tolist()) for mask in masks]
    present = set[int]().union(*shown)
    classes = sorted(present - void, key=labels.channels)
    lost = _all_values(masks) - present - void
    vanished = (
        f"Scaling down leaves no pixel of the mask values {labels.names(lost)}; raise "
        "data.max_side to keep them."
    )
    if len(classes) > MAX_CLASSES:
        most = max(masks, key=lambda mask: len(mask.values))
        raise InputError(
            f"The masks have {len(classes)} values ({most.path} has {len(most.values)}); the limit "
            f"is {MAX_CLASSES} classes. Masks that number each object must number classes instead, "
            "and smoothed or interpolated ones must be saved again without smoothing."
        )
    if len(classes) < 2:
        raise InputError(
            f"The masks hold fewer than two classes ({labels.names(classes) or 'none'}). "
            + (vanished if lost else "Check data.masks and data.ignore_index.")
        )
    if lost:
        notes.append(vanished)
    if ignored is not None and not void & _all_values(masks):
        notes.append(f"No pixel has data.ignore_index={ignored}.")
    if classes == [0, 1, 255] and not any({1, 255} <= own for own in shown):
        notes.append(
            "Some masks hold 0 and 1, and others 0 and 255; if 1 and 255 are one class, save them "
            "with one value."
        )
    for usual in (255, -1, -100) if ignored is None and len(classes) > 2 else ():
        if usual in (classes[0], classes[-1]):
            notes.append(
                f"{usual} counts as a class; if it marks void, set data.ignore_index={usual}."
            )
    numbers = {label: number for number, label in enumerate(classes)}
    targets = (
        np.array([numbers.get(v, VOID) for v in mask.values.tolist()], np.uint8)[mask.positions]
        for mask in masks
    )
    return [labels.name(label) for label in classes], targets


def _all_values(masks: Iterable[MaskFile]) -> set[int]:
    return {value for mask in masks for value in mask.values.tolist()}


def _resolve_transparency(masks: Sequence[MaskFile], notes: list[str]) -> Sequence[MaskFile]:
    """Transparent and black are both background, unless some mask tells them apart."""
    clear = [mask for mask in masks if labels.TRANSPARENT in mask.values]
    distinct = any(0 in mask.values for mask in clear)
    if any(mask.indices is None for mask in clear):  # a palette's index stays a label
        name = "one class" if distinct else "0"
        notes.append(f"Fully transparent pixels count as {name}, whatever their colour.")
    if distinct:
        return masks
    return [
        replace(mask, values=np.where(mask.values == labels.TRANSPARENT, 0, mask.values))
        for mask in masks
    ]


def _resolve_palettes(
    masks: Sequence[MaskFile], ignored: Ignored, notes: list[str]
) -> tuple[Sequence[MaskFile], set[int]]:
    """The masks, labelled by palette index where that is what counts, and the void labels.

    It is not if an optimiser gave each file its own palette, or other masks hold the colours.
    """
    label = int(labels.of_colours(ignored)) if isinstance(ignored, tuple) else ignored
    void = set() if label is None else {label}
    paletted = [(mask, mask.indices) for mask in masks if mask.indices is not None]
    if not paletted:
        return masks, void
    meanings = {
        meaning
        for mask, own in paletted
        for meaning in zip(own.tolist(), mask.values.tolist(), strict=True)
    }
    indices, colours = {index for index, _ in meanings}, {colour for _, colour in meanings}
    plain = _all_values(mask for mask in masks if mask.indices is None)
    if len(meanings) > len(indices) or len(plain & indices) < len(plain & colours):
        notes.append("The masks share no one palette, so their colours are the classes.")
        for mask, own in paletted:
            if len(set(mask.values.tolist())) < len(own):
                raise InputError(
                    f"The mask {mask.path} gives two palette indices one colour, and the masks "
                    "share no one palette. Save them all with one palette, or as grey indices."
                )
        return masks, void
    if Census.of([mask for mask, _ in paletted]).smeared:  # such as a smoothed mask saved as GIF
        return masks, void
    if isinstance(ignored, tuple):
        void = {index for index, colour in meanings if colour in void} | (void & plain)
    return [m if m.indices is None else replace(m, values=m.indices) for m in masks], void


def _resolve_smearing(
    masks: Sequence[MaskFile], void: set[int], notes: list[str]
) -> Sequence[MaskFile]:
    lossless = [mask for mask in masks if not mask.lossy]
    smeared = [mask for mask in masks if mask.lossy]
    if len(_all_values(lossless)) > 2:
        census = Census.of(lossless)
        by_index = any(m.indices is not None and m.values is m.indices for m in lossless)
        if not by_index and not any(layout.is_array(m.path) for m in lossless) and census.smeared:
            lossless = _clean_majority(lossless)
            clean = {mask.path for mask in lossless}
            smeared = [mask for mask in masks if mask.path not in clean]
        elif not by_index and (thin := set(census.values[census.thin].tolist()) - void):
            notes.append(
                f"The mask values {labels.names(thin)} form only thin lines or specks, and count "
                "as classes; if smoothing or compression made them, save the masks without it."
            )
    if not smeared:
        return masks
    repaired = repair(smeared, _all_values(lossless), min(void, default=None))
    classes = _all_values(repaired)
    changed = {
        old.path: new
        for old, new in zip(smeared, repaired, strict=True)
        if old.lossy or not _all_values([old]) <= classes
    }
    which = "" if len(changed) == len(masks) else f" ({listed([p.name for p in changed], 5)})"
    notes.append(
        f"{len(changed)} masks were smoothed or compressed{which}: their "
        f"{len(_all_values(smeared))} values are read as {labels.names(classes)}. If a class is "
        "missing, export the masks without loss; if every value is a class, save them as .npy."
    )
    return [changed.get(mask.path, mask) for mask in masks]


def _clean_majority(masks: Sequence[MaskFile]) -> list[MaskFile]:
    """The masks that show no smearing, if they are most and show none together either."""
    clean = [mask for mask in masks if not Census.of([mask]).smeared]
    return clean if 2 * len(clean) > len(masks) and not Census.of(clean).smeared else []

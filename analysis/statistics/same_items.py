"""Whether two arms were scored on the same items, in any order and however prepared."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import IntEnum

import numpy as np
import scipy

from ..outputs.scored_items import BANDS, ItemGroup
from .rows import Floats

_ENOUGH = 16
"""Fewer items show neither a correlation nor a distribution."""
_STANDARD_ERRORS = 4.5


class Sameness(IntEnum):
    SAME = 0
    PREPARED_OTHERWISE = 1
    UNKNOWN = 2
    OTHERS = 3


@dataclass(frozen=True)
class ItemMatch:
    kind: Sameness
    counts: tuple[int, int] = (0, 0)
    """Each arm's distinct items."""
    shared: int = 0
    """Those that are equal, bit for bit."""
    in_order: bool = False
    pooled: bool = False
    """The arms evaluate several sets, and it is not known which of them the score is of."""


def match_items(
    baseline: Sequence[ItemGroup],
    variant: Sequence[ItemGroup],
    again: Sequence[ItemGroup] = (),
    *,
    same_code: bool = False,
) -> ItemMatch:
    """`again` is the baseline on another seed, which shows the groups that are a random sample.

    With `same_code`, a place in the code has the same purpose in both arms.
    """
    if not (baseline and variant):
        return ItemMatch(Sameness.UNKNOWN)
    baseline, variant = (
        [one for one in arm if len(one.hashes) >= _ENOUGH] or arm for arm in (baseline, variant)
    )
    old, new = (np.concatenate([one.hashes for one in arm]) for arm in (baseline, variant))
    count, all_shared = len(np.unique(old)), np.array_equal(np.unique(old), np.unique(new))
    if all_shared and (len(baseline) != len(variant) or np.array_equal(old, new)):
        return ItemMatch(Sameness.SAME, (count, count), count, np.array_equal(old, new))
    sampled = {
        one.place
        for one in baseline
        for other in again
        if one.place == other.place and set(one.hashes.tolist()) != set(other.hashes.tolist())
    }

    def match(one: ItemGroup, other: ItemGroup) -> ItemMatch:
        found = _match(one, other)
        is_partial = found.shared and (one.may_lack_items or other.may_lack_items)
        if one.place in sampled or is_partial:
            return replace(found, kind=min(found.kind, Sameness.UNKNOWN))
        return found

    def kind(found: ItemMatch) -> Sameness:
        return found.kind

    if len(baseline) == len(variant):
        found = max(map(match, baseline, variant), key=kind)
        places = [[one.place for one in arm] for arm in (baseline, variant)]
        if all_shared and found.kind and not (same_code and places[0] == places[1]):
            return replace(found, kind=Sameness.UNKNOWN, pooled=True)  # its lines may have moved
        return found

    def fit(found: ItemMatch) -> tuple[Sameness, int]:
        return min(found.kind, Sameness.UNKNOWN), abs(found.counts[0] - found.counts[1])

    rows = [[match(one, other) for other in variant] for one in baseline]
    columns = [list(column) for column in zip(*rows, strict=True)]
    fewer, more = (
        max([min(row, key=fit) for row in side], key=kind)
        for side in ((rows, columns) if len(rows) < len(columns) else (columns, rows))
    )
    if fewer.kind < Sameness.UNKNOWN <= more.kind:
        return replace(fewer, kind=Sameness.UNKNOWN, pooled=True)
    return fewer


def _match(old: ItemGroup, new: ItemGroup) -> ItemMatch:
    if len(old.hashes) != len(new.hashes):  # one may make several passes
        old, new = _distinct(old), _distinct(new)
    own, others = np.unique(old.hashes), np.unique(new.hashes)
    found = ItemMatch(Sameness.SAME, (len(own), len(others)), len(np.intersect1d(own, others)))
    if found.shared == len(own) == len(others):
        return replace(found, in_order=np.array_equal(old.hashes, new.hashes))
    if len(old.hashes) == len(new.hashes):
        kind, in_order = _of_equal_counts(old, new, found.shared)
        return replace(found, kind=kind, in_order=in_order)
    if _have_counterparts(*sorted((old, new), key=lambda one: -len(one.hashes))):  # as flips do
        return replace(found, kind=Sameness.PREPARED_OTHERWISE)
    # Crops, tiles, windows and a new tokenizer all make other numbers of items from the same data.
    may_be_cut = old.are_tokens or not max(found.counts) % min(found.counts)
    is_proven = found.shared or (old.shape == new.shape and (_alike(old, new) or not may_be_cut))
    return replace(found, kind=Sameness.OTHERS if is_proven else Sameness.UNKNOWN)


def _of_equal_counts(old: ItemGroup, new: ItemGroup, shared: int) -> tuple[Sameness, bool]:
    """And whether the items are in the same order."""
    count = min(len(old.features), len(new.features))
    differ = (old.hashes != new.hashes)[:count]
    sides = [_standardised(one.features[:count][differ]) for one in (old, new)]
    correlation = np.abs((sides[0] * sides[1]).mean(0)).max() if differ.sum() >= _ENOUGH else 0
    alike = _alike(old, new)
    # Other items correlate too if both sets are sorted by class, but less than the same ones do.
    if correlation > (0.98 if alike else 0.9):
        return Sameness.PREPARED_OTHERWISE, True
    if _have_counterparts(old, new):
        return Sameness.PREPARED_OTHERWISE, False
    in_place = shared and (old.hashes == new.hashes).sum() >= shared
    if (
        correlation > min(_STANDARD_ERRORS / max(differ.sum(), 1) ** 0.5, 0.9)
        or (in_place and (old.are_tokens or differ.sum() < _ENOUGH))  # some were cut or clipped
        or not (shared or (alike and count == len(old.hashes)))
    ):
        return Sameness.UNKNOWN, False
    return Sameness.OTHERS, False


def _distinct(group: ItemGroup) -> ItemGroup:
    first = np.sort(np.unique(group.hashes, return_index=True)[1])
    features = group.features[first[first < len(group.features)]]
    return replace(group, hashes=group.hashes[first], features=features)


@np.errstate(all="ignore")
def _standardised(features: Floats) -> Floats:
    """Equal for any scale and offset of the inputs."""
    values: Floats = np.nan_to_num(features.astype(float), posinf=0, neginf=0)
    if not len(values):
        return values
    spread = values.std(0)
    varies = spread > 1e-5 * np.abs(values).max()
    return np.asarray(np.where(varies, (values - values.mean(0)) / spread, 0))


def _have_counterparts(one: ItemGroup, other: ItemGroup) -> bool:
    """Whether each item that only `one` has is far nearer to one of `other` than to the rest."""
    one, other = _distinct(one), _distinct(other)
    own = ~np.isin(one.hashes[: len(one.features)], other.hashes)
    if len(other.features) < _ENOUGH or not own.any():
        return False
    asked, known = _standardised(one.features)[own][:512], _standardised(other.features)
    for part in (slice(BANDS), slice(BANDS, None)):
        nearest, second = scipy.spatial.KDTree(known[:, part]).query(asked[:, part], 2)[0].T
        if np.mean(nearest < 0.5 * second) > 0.8:
            return True
    return False


def _alike(old: ItemGroup, new: ItemGroup) -> bool:
    """Whether both look like samples of one distribution, and so were prepared in the same way."""
    if old.shape != new.shape or min(len(old.features), len(new.features)) < _ENOUGH:
        return False
    tests = scipy.stats.ks_2samp(old.features, new.features, method="asymp")
    return bool(np.all(tests.pvalue > 1e-4))

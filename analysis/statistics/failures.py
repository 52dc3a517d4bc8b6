"""Runs that ended far worse than the rest, and whether the variant has more of them."""

import numpy as np
import scipy  # scipy.stats takes a second to load, which it does when first used
from scipy import special

from . import rows
from .rows import Flags, Floats

MIN_SEEDS_COLLAPSE = 10
COLLAPSE_ROBUST_SDS = 10


def collapse_threshold(scores: Floats, step: Floats) -> Floats:
    """As a column, the score below which this arm's spread calls a run collapsed, or NaN."""
    if scores.shape[1] < MIN_SEEDS_COLLAPSE:
        return np.full((len(scores), 1), np.nan)
    median = rows.median(scores)
    robust_sd = np.maximum(1.4826 * rows.median(np.abs(scores - median[:, None])), step)
    return np.where(robust_sd > 0, median - COLLAPSE_ROBUST_SDS * robust_sd, np.nan)[:, None]


def fails_more(baseline: Flags, variant: Flags, *, paired: bool) -> tuple[Flags, Floats]:
    """Whether the variant fails more often, and the two-sided exact p-value where it does."""
    counts = baseline.sum(1), variant.sum(1)
    sizes = baseline.shape[1], variant.shape[1]
    more = counts[1] * sizes[0] > counts[0] * sizes[1]
    tail = np.ones(len(more))
    if paired:  # McNemar's test, on the seeds where just one arm failed
        alone, discordant = (variant & ~baseline).sum(1), (variant ^ baseline).sum(1)
        tail[more] = special.bdtrc(alone[more] - 1, discordant[more], 0.5)
    elif more.any():  # Fisher's test
        total = counts[0] + counts[1]
        tail[more] = scipy.stats.hypergeom.sf(
            counts[1][more] - 1, sum(sizes), total[more], sizes[1]
        )
    return more, np.minimum(2 * tail, 1)

"""Further tests of the scores over seeds. They are shown beside a verdict, and decide nothing."""

import functools
import math
import warnings

import numpy as np
import scipy
from numpy.typing import NDArray

from .comparison import Support
from .rows import Floats

_MAX_PERMUTED, _RESAMPLES = 5000, 9999
_BITS_OF_A_BYTE = np.unpackbits(np.arange(256, dtype=np.uint8)[None], axis=0).astype(float)


def supporting_figures(baseline: Floats, variant: Floats, *, paired: bool) -> Support:
    old, new = np.isfinite(baseline), np.isfinite(variant)
    baseline, variant = (
        baseline[old & new if paired else old],
        variant[old & new if paired else new],
    )
    if min(len(baseline), len(variant)) < 2:
        return Support()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # constant scores give NaN, which becomes None below
        figures = _paired(baseline, variant) if paired else _unpaired(baseline, variant)
    return Support(**{name: float(v) for name, v in figures.items() if math.isfinite(v)})


def _paired(baseline: Floats, variant: Floats) -> dict[str, float]:
    gaps = variant - baseline
    untied = len(np.unique(np.abs(gaps))) == len(gaps) <= 50 and gaps.all()
    method = "exact" if untied else "asymptotic"  # scipy's own choice takes seconds on ties
    return {
        "wilcoxon_pvalue": scipy.stats.wilcoxon(gaps, method=method).pvalue if gaps.any() else 1.0,
        "permutation_pvalue": _permutation_pvalue(gaps),
        "probability_higher": float(np.mean(np.sign(gaps) + 1) / 2),
        "correlation": np.corrcoef(baseline, variant)[0, 1],
        "skew": scipy.stats.skew(gaps, bias=False),
    }


def _unpaired(baseline: Floats, variant: Floats) -> dict[str, float]:
    ranks = scipy.stats.mannwhitneyu(variant, baseline)
    return {
        "wilcoxon_pvalue": ranks.pvalue,
        "permutation_pvalue": _permutation_pvalue(variant - baseline[0], baseline - baseline[0]),
        "probability_higher": ranks.statistic / (len(baseline) * len(variant)),
    }


def _permutation_pvalue(*samples: Floats) -> float:
    """scipy's two-sided test of the mean, which flips the signs of one sample or shuffles two.

    Either statistic rises with the sum of a subset: the values that keep their sign, or those that
    land in the first sample. The subsets depend only on the sizes, so many comparisons share them,
    and each sum is looked up eight values at a time.
    """
    values = np.concatenate(samples)
    if len(values) > _MAX_PERMUTED:
        return math.nan
    subsets = _subsets(*map(len, samples))
    sums_by_byte = np.pad(values, (0, -len(values) % 8)).reshape(-1, 8) @ _BITS_OF_A_BYTE
    sums = sum(table.take(bytes_) for table, bytes_ in zip(sums_by_byte, subsets, strict=True))
    excess, rounding = sums - samples[0].sum(), 1e-12 * np.abs(values).sum()
    tail = min(np.sum(excess <= rounding), np.sum(excess >= -rounding))
    is_sampled = len(excess) == _RESAMPLES  # then the scores as they are count as one more
    return min(2 * float(tail + is_sampled) / (len(excess) + is_sampled), 1)


@functools.lru_cache(32)
def _subsets(*sizes: int) -> NDArray[np.uint8]:
    """scipy's resamples as packed bits, of shape (values / 8, resamples)."""
    found = []

    def record(first: Floats, *_: Floats, axis: int) -> Floats:
        rows = np.atleast_2d(first).astype(int)
        chosen = np.zeros((len(rows), 1 + sum(sizes)), bool)
        np.put_along_axis(chosen, np.maximum(rows, 0), True, 1)
        found.append(np.packbits(chosen[:, 1:], axis=1))
        return np.zeros(np.delete(first.shape, axis))

    scipy.stats.permutation_test(
        np.split(np.arange(1.0, 1 + sum(sizes)), sizes[:-1]),
        record,
        permutation_type="samples" if len(sizes) == 1 else "independent",
        vectorized=True,
        n_resamples=_RESAMPLES,
        batch=1000,
        rng=np.random.default_rng(0),
    )
    return np.vstack(found[1:]).T.copy()  # the first call is on the samples as they are

"""Other views of the same scores, which decide nothing."""

import math
import warnings

import numpy as np
import scipy

from .comparison import Support
from .rows import Floats

_MAX_PERMUTED = 5000


def supporting_figures(baseline: Floats, variant: Floats, *, paired: bool) -> Support:
    finite = np.isfinite(baseline), np.isfinite(variant)
    if paired:
        finite = finite[0] & finite[1], finite[0] & finite[1]
    baseline, variant = baseline[finite[0]], variant[finite[1]]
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
        "permutation_pvalue": _permutation_pvalue((gaps,)),
        "probability_higher": float(np.mean(np.sign(gaps) + 1) / 2),
        "correlation": np.corrcoef(baseline, variant)[0, 1],
        "skew": scipy.stats.skew(gaps, bias=False),
    }


def _unpaired(baseline: Floats, variant: Floats) -> dict[str, float]:
    ranks = scipy.stats.mannwhitneyu(variant, baseline)
    return {
        "wilcoxon_pvalue": ranks.pvalue,
        "permutation_pvalue": _permutation_pvalue((variant, baseline)),
        "probability_higher": ranks.statistic / (len(baseline) * len(variant)),
    }


def _permutation_pvalue(samples: tuple[Floats, ...]) -> float:
    """Flips the signs of one sample, or shuffles two."""
    if sum(map(len, samples)) > _MAX_PERMUTED:
        return math.nan

    def gap(first: Floats, *second: Floats, axis: int) -> Floats:
        mean: Floats = first.mean(axis) - sum(sample.mean(axis) for sample in second)
        return mean

    test = scipy.stats.permutation_test(
        samples,
        gap,
        permutation_type="samples" if len(samples) == 1 else "independent",
        vectorized=True,
        batch=1000,
        rng=np.random.default_rng(0),
    )
    return float(test.pvalue)

"""Expected values come from scipy, statsmodels, R and published boundaries."""

import dataclasses

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from statsmodels.stats import weightstats

import runner
from runner.analysis.statistics.stopping import anytime_multiplier, lan_demets, looks

samples = st.fixed_dictionaries(
    {
        "seed": st.integers(0, 10**6),
        "n": st.integers(5, 40),
        "shift": st.floats(-3, 3),
        "spread": st.floats(0.3, 3),
        "alpha": st.sampled_from([0.01, 0.05, 0.2]),
        "lower": st.booleans(),
    }
)


def expected_verdict(low, high, margin, lower):
    if -margin < low and high < margin:
        return "equivalent"
    if low > 0 or high < 0:
        return "worse" if (low > 0) == lower else "better"
    return "inconclusive"


def assert_plain_or_widened(found, interval):
    if "skewed" in found.guards:
        reach = sorted([interval[0] - found.interval[0], found.interval[1] - interval[1]])
        assert reach[0] == pytest.approx(0, abs=1e-9) and reach[1] > 0
    else:
        assert found.interval == pytest.approx(tuple(interval))


@given(samples, st.floats(0.1, 3))
def test_paired_agrees_with_scipy_and_statsmodels(case, margin):
    rng = np.random.default_rng(case["seed"])
    old = rng.uniform(0, 10, case["n"])
    new = old + case["shift"] + case["spread"] * rng.uniform(-1, 1, case["n"])
    found = runner.compare(
        old, new, margin=margin, alpha=case["alpha"], lower_is_better=case["lower"]
    )
    test = stats.ttest_rel(new, old)
    interval = test.confidence_interval(1 - case["alpha"])
    assert found.gap == pytest.approx(np.mean(new - old))
    assert_plain_or_widened(found, interval)
    assert found.pvalue == pytest.approx(test.pvalue)
    if not found.guards:
        assert found.beyond_noise == (test.pvalue < case["alpha"])
        assert found.verdict == expected_verdict(*interval, margin, case["lower"])
        both, above, below = weightstats.ttost_paired(new, old, -margin, margin)
        assert (found.verdict == "equivalent") == (both < case["alpha"] / 2)
        assert found.not_worse == ((below if case["lower"] else above)[1] < case["alpha"] / 2)


@given(samples, st.integers(5, 25))
def test_unpaired_agrees_with_statsmodels(case, other):
    rng = np.random.default_rng(case["seed"])
    old, new = (
        rng.uniform(-1, 1, case["n"]),
        case["shift"] + case["spread"] * rng.uniform(-1, 1, other),
    )
    found = runner.compare(
        old, new, paired=False, alpha=case["alpha"], lower_is_better=case["lower"]
    )
    means = weightstats.CompareMeans.from_data(new, old)
    assert_plain_or_widened(found, means.tconfint_diff(case["alpha"], usevar="unequal"))
    assert found.pvalue == pytest.approx(means.ttest_ind(usevar="unequal")[1])


def test_comparisons_share_alpha():
    old, new = np.random.default_rng(0).normal(size=(2, 12))
    interval = stats.ttest_rel(new, old).confidence_interval(0.99)
    assert runner.compare(old, new, comparisons=5).interval == pytest.approx(tuple(interval))


def test_obrien_fleming_boundaries_match_the_published_ones():
    fractions = np.arange(1, 6) / 5
    spent = 4 * stats.norm.sf(stats.norm.isf(0.0125) / np.sqrt(fractions))
    assert lan_demets(fractions, spent) == pytest.approx(
        [4.877, 3.357, 2.680, 2.290, 2.031], abs=1e-3
    )


def test_the_multipliers_for_fifty_seeds():
    found = [stats.t.isf(look.level / 2, look.seeds - 1) for look in looks(50, 0.05)]
    expected = [10.472, 4.485, 3.587, 3.184, 2.932, 2.747, 2.600, 2.475, 2.366, 2.268]
    assert found == pytest.approx(expected, abs=2e-3)


def test_the_anytime_interval_holds_under_peeking_at_every_seed():
    gaps = np.random.default_rng(0).normal(size=(4000, 60))
    ever = np.zeros(4000, bool)
    for n in range(2, 61):
        ever |= np.abs(stats.ttest_1samp(gaps[:, :n], 0, axis=1).statistic) > anytime_multiplier(
            n, 0.05
        )
    assert 0.01 < ever.mean() < 0.05


def test_the_result_is_frozen_and_prints_as_a_sentence():
    found = runner.compare([1, 2, 3, 4, 5, 6], [0.1, 0.9, 2.2, 2.8, 4.05, 4.95], margin=0.5)
    assert str(found) == (
        "The gap is real (-1.0 score, 95% interval -1.2 to -0.85, 6 paired seeds): the variant is "
        "worse by more than the margin (0.5)."
    )
    with pytest.raises(dataclasses.FrozenInstanceError):
        found.gap = 0


@pytest.mark.parametrize(
    ("old", "new", "options", "words"),
    [
        ([1, 2], [1], {}, "same seeds"),
        ([], [], {}, "empty"),
        (["a"], [1], {}, "baseline_scores"),
        ([1], [1], {"margin": 0}, "margin=0"),
        ([1], [1], {"alpha": 5}, "alpha=5"),
    ],
)
def test_bad_input(old, new, options, words):
    with pytest.raises(ValueError, match=words):
        runner.compare(old, new, **options)

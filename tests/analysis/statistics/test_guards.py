"""In each case the interval alone would allow the verdict that the guard withholds."""

import json

import numpy as np
import pytest

from runner import compare
from runner.analysis.statistics.compare import judge
from runner.analysis.statistics.comparison import Labels
from runner.analysis.statistics.design import Design


def close_arms(n):
    rng = np.random.default_rng(0)
    old = rng.normal(0.8, 0.01, n)
    return old, old + 0.0005 * (-1) ** np.arange(n) * rng.uniform(0.5, 1.5, n)


def withheld(found, words):
    assert -found.margin < found.interval[0] and found.interval[1] < found.margin
    assert found.verdict == "inconclusive"
    assert not found.not_worse
    assert any(words in warning for warning in found.warnings)


def test_under_five_seeds_nothing_is_decided():
    old, new = close_arms(5)
    withheld(compare(old[:4], new[:4], margin=0.01), "Few seeds")
    assert compare(old[:4], new[:4] - 1).verdict == "inconclusive"
    assert compare(old, new, margin=0.01).verdict == "equivalent"


def test_a_default_margin_needs_ten_seeds():
    old, new = close_arms(10)
    withheld(compare(old[:9], new[:9]), "too rough a margin")
    assert compare(old, new).verdict == "equivalent"


@pytest.mark.parametrize(("n", "rate"), [(20, "14%"), (50, "5.8%")])
def test_equivalent_states_the_failures_that_it_cannot_rule_out(n, rate):
    assert any(rate in note for note in compare(*close_arms(n)).notes)


def test_coarse_scores_need_twenty_seeds():
    old = np.tile([8, 9, 10, 9], 5) / 12
    new = old - np.tile([0, 0, 0, 0, 1], 4) / 12
    withheld(compare(old[:19], new[:19], margin=0.05), "Coarse scores")
    assert compare(old, new, margin=0.05).verdict == "equivalent"
    assert any(
        "larger than the margin" in w for w in compare(old[:9], new[:9], margin=0.05).warnings
    )


def test_identical_scores_are_called_so():
    old, _ = close_arms(20)
    found = compare(old, old)
    assert str(found) == "The scores were identical on all 20 seeds."
    assert json.loads(json.dumps(found.to_dict(), allow_nan=False))["pvalue"] == 1


def test_a_baseline_without_spread_gives_no_default_margin():
    found = compare([0.1] * 20, [0.1] * 20)
    assert (found.margin, found.verdict) == (None, "inconclusive")
    assert any("set margin" in warning for warning in found.warnings)


def test_collapses_do_not_widen_the_default_margin():
    old, new = close_arms(30)
    new -= 0.03
    old[:3] = new[:3] = 0.1
    found = compare(old, new)
    assert abs(found.interval[0]) < old.std()
    assert (found.verdict, found.margin) == ("worse", pytest.approx(old[3:].std(ddof=1)))


def test_equivalent_must_hold_without_the_collapsed_pairs_too():
    old, new = close_arms(200)
    new -= 0.0105
    old[:40] = new[:40] = 0.1
    found = compare(old, new, margin=0.01)
    assert found.interval[0] > -0.01 > found.interval_without_collapses[0]
    assert (found.verdict, found.not_worse) == ("worse", False)


@pytest.mark.parametrize("failure", [np.nan, np.inf, -np.inf])
def test_a_variant_that_diverges_more_is_never_equivalent_or_better(failure):
    old, new = close_arms(30)
    new[0] = failure
    withheld(compare(old, new), "Divergence: 1 of 30")
    assert compare(old, new + 1).verdict == "inconclusive"
    new[:6] = failure  # two-sided, 2 / 2**6 < 0.05
    assert compare(old, new).verdict == "worse"
    assert compare(new, old).verdict == "equivalent"


def test_a_collapse_is_on_the_bad_side_for_a_loss_too():
    old, new = close_arms(20)
    new[0] = 5
    assert compare(old, new, lower_is_better=True).variant_scores.collapsed == 1
    assert compare(old, new).variant_scores.collapsed == 0


def test_missing_runs():
    withheld(judge(*close_arms(30), Design(missing_runs=1), Labels()), "Partial")


def test_a_score_printed_more_coarsely_than_the_margin():
    withheld(judge(*close_arms(30), Design(margin=0.005, precision=0.01), Labels()), "printed to")


def test_skew_is_warned_of():
    old, new = close_arms(30)
    assert not compare(old, new).warnings
    skewed = old + np.random.default_rng(0).lognormal(0, 1.5, 30) / 1000
    assert any("skewed" in warning for warning in compare(old, skewed).warnings)


def test_the_seeds_said_to_be_needed_do_decide_it():
    rng = np.random.default_rng(0)
    gaps = rng.normal(size=10)
    gaps = (gaps - gaps.mean()) / gaps.std(ddof=1) + 0.4
    needed = compare(np.arange(10.0), np.arange(10) + gaps, margin=0.01).seeds_needed
    assert 49 <= needed <= 54  # a t test has 80% power at 0.4 SD with 52

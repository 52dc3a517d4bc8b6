"""In each case the interval alone would allow the verdict that the guard withholds."""

import json

import numpy as np
import pytest
from scipy import stats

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
    withheld(compare(old[:9], new[:9]), "equivalent needs 10 seeds")
    assert compare(old, new).verdict == "equivalent"


@pytest.mark.parametrize(("n", "rate"), [(20, "14%"), (50, "5.8%")])
def test_equivalent_states_the_failures_that_it_cannot_rule_out(n, rate):
    assert any(rate in note for note in compare(*close_arms(n)).notes)


def test_tied_gaps_allow_for_steps_that_the_seeds_missed():
    old = np.tile([8, 9, 10, 9], 3) / 12
    found = compare(old, old, margin=0.05)
    half = stats.t.isf(0.025, 11) * np.sqrt(3 / 12**2 / 12 / 12)
    assert found.interval == pytest.approx((-half, half))
    assert found.verdict == "equivalent"
    assert any("larger than the margin" in warning for warning in found.warnings)
    assert compare(old, old, margin=0.02).verdict == "inconclusive"


def test_scores_that_are_all_equal_need_twenty_seeds():
    withheld(compare([0.75] * 19, [0.75] * 19, margin=0.05), "Every run scored 0.75")
    assert compare([0.75] * 20, [0.75] * 20, margin=0.05).verdict == "equivalent"


def test_gaps_in_the_last_bit_are_zero():
    old, _ = close_arms(20)
    found = compare(old, np.nextafter(old, 0), margin=0.01)
    assert (found.verdict, found.beyond_noise, found.gap) == ("equivalent", False, 0)


def test_a_withheld_equivalent_is_not_worse():
    old, new = close_arms(9)
    found = compare(old, new - 0.002)
    assert found.beyond_noise
    withheld(found, "equivalent needs 10 seeds")


def test_a_variant_that_wins_on_every_seed_is_better():
    rng = np.random.default_rng(0)
    old = np.r_[rng.normal(0.9, 0.02, 40), [0.8] * 10]
    new = np.r_[rng.normal(0.97, 0.002, 40), [0.85] * 10]
    assert (new > old).all() and compare(old, new).verdict == "better"


def test_three_pairs_can_show_a_gap_beyond_a_set_margin():
    old, new = close_arms(3)
    assert compare(old, new - 0.05, margin=0.01).verdict == "worse"
    assert compare(old, new - 0.05, margin=0.05).verdict == "inconclusive"
    assert compare(old[:2], new[:2] - 0.05, margin=0.01).verdict == "inconclusive"


def test_one_run_borrows_the_spread_of_five():
    old, _ = close_arms(5)
    found = compare(old, [0.7], paired=False)
    half = stats.t.isf(0.025, 4) * old.std(ddof=1) * np.sqrt(1 / 5 + 1)
    assert found.interval == pytest.approx(0.7 - old.mean() + np.array([-half, half]))
    assert found.verdict == "worse"
    withheld(compare(old, [0.8], paired=False, margin=0.09), "Few runs")


def test_one_run_of_each_gives_the_scores_and_the_way_to_an_answer():
    found = compare([0.9132], [0.9071])
    assert found.verdict == "inconclusive"
    assert all(figure in str(found) for figure in ("0.9132", "0.9071", "-0.0061"))
    assert "cheapest answer" in found.notes[0]


def test_a_margin_in_points_against_fractions_is_warned_of():
    old, new = close_arms(10)
    assert "the margin is 0.005" in compare(old, new, margin=0.5).warnings[0]
    assert not compare(100 * old, 100 * new, margin=0.5).warnings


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
    assert (found.verdict, found.not_worse) == ("inconclusive", False)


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

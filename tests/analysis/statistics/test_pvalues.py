"""The p-values beside a verdict are right, and none contradicts it without a reason."""

import numpy as np
import pytest
from scipy import stats

from runner.analysis.statistics.compare import compare, judge
from runner.analysis.statistics.comparison import Labels
from runner.analysis.statistics.design import Design
from runner.analysis.statistics.stopping import looks


@pytest.mark.parametrize("sizes", [(2, 2), (13, 13), (14, 14), (401, 401), (3, 6), (9, 30)])
def test_the_permutation_pvalue_is_scipys(sizes):
    rng, paired = np.random.default_rng(1), sizes[0] == sizes[1]
    old, new = (rng.normal(0.9, 0.01, size) for size in sizes)
    expected = stats.permutation_test(
        (new - old,) if paired else (new, old),
        lambda first, *second, axis: first.mean(axis) - sum(one.mean(axis) for one in second),
        permutation_type="samples" if paired else "independent",
        vectorized=True,
        batch=1000,
        rng=np.random.default_rng(0),
    )
    found = compare(old, new, paired=paired).support.permutation_pvalue
    assert found == pytest.approx(expected.pvalue)


def test_gaps_that_cancel_count_as_ties():
    # Of the 8 ways to sign +0.1, +0.1 and -0.1, half have a sum at least as large.
    assert compare([0.1, 0.7, 0.4], [0.2, 0.8, 0.3]).support.permutation_pvalue == 1


def scores_with_t(t, seeds=20):
    noise, old = np.random.default_rng(0).normal(size=(2, seeds))
    noise = (noise - noise.mean()) / noise.std(ddof=1)
    return old, old + 0.01 * (noise + t / seeds**0.5)


def test_an_early_stop_says_what_it_left_open_and_why_its_pvalue_does_not_count():
    [look] = [look for look in looks(50, 0.05) if look.seeds == 20]
    design = Design(look=look, max_seeds=50, stopped_early=True)
    found = judge(*scores_with_t(2.5), design, Labels())
    assert found.pvalue_threshold == look.level < found.pvalue < 0.05
    assert found.verdict == "equivalent" and "noise" not in str(found)
    notes = " ".join(found.notes)
    assert "at 20 of 50 seeds" in notes and "Not decided: whether there is any gap" in notes
    assert f"that takes p < {look.level:.2g}, since checking the scores" in notes


@pytest.mark.parametrize("comparisons", [1, 10])
@pytest.mark.parametrize(("t", "seeds"), [(1, 20), (2.5, 20), (5, 20), (9, 4)])
def test_a_small_pvalue_means_a_real_gap_or_comes_with_the_reason(t, seeds, comparisons):
    found = compare(*scores_with_t(t, seeds), comparisons=comparisons)
    explained = any("does not make the gap real" in note for note in found.notes)
    assert explained == (found.pvalue < 0.05 and not found.beyond_noise)
    assert found.beyond_noise == (found.pvalue < found.pvalue_threshold and seeds > 4)


def test_one_score_for_every_run_is_a_warning_at_any_number_of_seeds():
    found = compare([0.49] * 30, [0.49] * 30, margin=0.01)
    assert "Every run scored 0.49. The model may not have learnt" in found.warnings[0]

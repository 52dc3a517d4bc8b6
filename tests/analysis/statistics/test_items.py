import json

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from runner import compare


def right_or_wrong(n, lost, gained):
    old = np.arange(n) >= gained
    new = old.copy()
    new[:gained], new[n - lost :] = True, False
    return old, new


@pytest.mark.parametrize(
    ("n", "lost", "gained", "interval", "pvalue", "real"),
    [
        (400, 0, 0, (-0.00951, 0.00951), 1, False),
        (300, 1, 0, (-0.01864, 0.00935), 1, False),
        (200, 4, 0, (-0.05029, -0.00078), 0.125, False),
        (1000, 30, 12, (-0.03178, -0.00555), 0.0079, True),
    ],
)
def test_tangos_interval_and_mcnemars_test(n, lost, gained, interval, pvalue, real):
    old, new = right_or_wrong(n, lost, gained)
    found = compare(old, new, items=True, margin=0.01)
    assert found.interval == pytest.approx(interval, abs=5e-6)
    assert found.pvalue == pytest.approx(pvalue, abs=5e-5)
    assert (found.beyond_noise, found.verdict == "worse") == (real, real)
    assert (found.items.lost, found.items.gained) == (lost, gained)
    errors = compare(~old, ~new, items=True, margin=0.01, lower_is_better=True)
    assert errors.interval == pytest.approx((-interval[1], -interval[0]), abs=5e-6)
    assert errors.verdict == found.verdict
    assert "seed" not in " ".join([str(found), *found.notes])
    assert json.loads(json.dumps(found.to_dict(), allow_nan=False))["unit"] == "test item"


def test_a_margin_of_one_point_needs_381_unchanged_items():
    found = [compare(*right_or_wrong(n, 0, 0), items=True, margin=0.01) for n in (100, 380, 381)]
    assert [c.verdict for c in found] == ["inconclusive", "inconclusive", "equivalent"]
    assert [c.seeds_needed for c in found] == [381, 381, None]


def test_there_is_no_default_margin():
    found = compare(*right_or_wrong(5000, 0, 0), items=True)
    assert (found.margin, found.verdict, found.not_worse) == (None, "inconclusive", False)


def test_with_many_items_the_interval_is_near_the_paired_t_interval():
    rng = np.random.default_rng(0)
    old = rng.uniform(1, 5, 300)
    new = old + rng.uniform(-0.1, 0.2, 300)
    found = compare(old, new, items=True, lower_is_better=True, margin=0.01)
    expected = tuple(stats.ttest_rel(new, old).confidence_interval())
    assert found.interval == pytest.approx(expected, abs=4e-4)
    assert found.verdict == "worse"


@pytest.mark.parametrize("seed", range(4))
def test_the_p_value_is_that_of_all_sign_flips(seed):
    gaps = np.random.default_rng(seed).normal(0.5, 1, 12)
    exact = stats.permutation_test((gaps,), np.mean, permutation_type="samples").pvalue
    found = compare(np.zeros(12), gaps, items=True)
    assert found.pvalue == pytest.approx(exact, abs=0.015)
    assert found.beyond_noise == (found.pvalue <= 0.05) == (found.interval[0] > 0)


@pytest.mark.parametrize("statistic", [None, np.mean])
@pytest.mark.parametrize(("worse", "is_real"), [(5, False), (7, True), (25, True)])
def test_items_that_all_get_worse(worse, is_real, statistic):
    """Five of five have a two-sided chance of 1 in 16."""
    old = np.random.default_rng(0).uniform(1, 5, 400)
    found = compare(old, old - 0.1 * (np.arange(400) < worse), items=True, statistic=statistic)
    assert found.beyond_noise == is_real


def test_a_few_changed_items_do_not_rule_out_the_margin():
    old = np.random.default_rng(0).uniform(1, 5, 100)
    found = compare(old, old - 0.01 * (np.arange(100) < 8), items=True, margin=0.01)
    assert found.beyond_noise and max(map(abs, found.interval)) < 0.01 < -found.margin_interval[0]
    assert (found.verdict, found.not_worse) == ("inconclusive", False)


def test_weights_can_turn_the_gap():
    rng = np.random.default_rng(0)
    tokens, old = np.tile([10, 90], 200), rng.uniform(1, 5, 400)
    new = old + np.where(tokens == 90, -0.1, 0.3) + rng.uniform(-0.01, 0.01, 400)
    found = compare(old, new, items=True, weights=tokens)
    assert found.gap == pytest.approx(np.average(new - old, weights=tokens))
    assert (found.verdict, compare(old, new, items=True).verdict) == ("worse", "better")


def test_a_bootstrap_of_the_mean_is_close_to_the_t_interval():
    old, new = np.random.default_rng(0).normal(size=(2, 2000, 1))
    found = compare(old, new, items=True, statistic=np.mean)
    low, high = stats.ttest_rel(new[:, 0], old[:, 0]).confidence_interval()
    assert found.interval == pytest.approx((low, high), abs=0.06 * (high - low))


@pytest.mark.parametrize("statistic", [None, np.mean])
def test_a_few_unchanged_items_prove_nothing(statistic):
    old = np.random.default_rng(0).uniform(size=40)
    found = compare(old, old, items=True, margin=0.01, statistic=statistic)
    assert (found.verdict, found.not_worse) == ("inconclusive", False)


def test_an_item_that_only_the_variant_fails_on_forbids_equivalent():
    old = np.random.default_rng(0).uniform(size=5000)
    new = old.copy()
    assert compare(old, new, items=True, margin=0.01).verdict == "equivalent"
    new[0] = np.nan
    assert compare(old, new, items=True, margin=0.01).verdict == "inconclusive"
    new[:6] = np.nan
    assert compare(old, new, items=True, margin=0.01).verdict == "worse"


@pytest.mark.parametrize("kind", [dict, pd.Series])
def test_items_with_ids_are_matched_by_them(kind):
    old = {f"item {n}": n % 2 == 0 for n in range(400)}
    found = compare(kind(old), kind(dict(reversed(old.items()))), items=True)
    assert found.items.changed == 0


@pytest.mark.parametrize(
    ("old", "new", "options", "words"),
    [
        ({"a": 1, "b": 0}, {"a": 1, "c": 0}, {}, "in only one"),
        ({"a": 1, "b": 0}, [1, 0], {}, "has ids"),
        ([1, 0], [1], {}, "same items"),
        ([1, 0], [1, 1], {"weights": [1]}, "1 weights for 2"),
        ([1, 0], [1, 1], {"weights": [1, -1]}, "0 or more"),
        ([1, 0], [1, 1], {"paired": False}, "paired=False"),
    ],
)
def test_bad_input(old, new, options, words):
    with pytest.raises(ValueError, match=words):
        compare(old, new, items=True, **options)


def test_a_metric_named_like_a_loss_is_lower_is_better_unless_told():
    old, new = np.linspace(1, 2, 200), np.linspace(1.5, 2.6, 200)
    assert compare(old, new, items=True, metric="val_loss").verdict == "worse"
    told = compare(old, new, items=True, metric="val_loss", lower_is_better=False)
    assert told.verdict == "better"

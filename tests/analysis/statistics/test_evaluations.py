"""The rules for one test set, for top-1 without labels, and for a score derived from items."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import runner
from runner.analysis.outputs.predictions import Predictor
from runner.analysis.outputs.stored_output import StoredOutput, alike
from runner.analysis.statistics.compare import judge
from runner.analysis.statistics.comparison import Labels
from runner.analysis.statistics.design import Design, Unit
from runner.analysis.statistics.lost_and_gained import shares


@pytest.mark.parametrize(
    ("new", "options", "verdict", "not_worse"),
    [
        (0.895, {}, "equivalent", True),
        (0.89, {}, "worse", False),
        (0.95, {}, "better", True),
        (0.95, {"lower_is_better": True}, "worse", False),
        (0.90, {"precision": 0.01}, "inconclusive", False),
        (0.90, {"doubt": "why"}, "inconclusive", False),
        (0.10, {"margin": None}, "inconclusive", False),
        (np.nan, {}, "worse", False),
    ],
)
def test_one_test_set(new, options, verdict, not_worse):
    design = Design(unit=Unit.TEST_SET, **{"margin": 0.01} | options)
    c = judge(np.array([0.9]), np.array([new]), design, Labels())
    assert (c.verdict, c.not_worse, c.interval, c.beyond_noise) == (verdict, not_worse, None, False)


@given(st.integers(0, 10_000), st.integers(2, 6), st.integers(20, 400))
def test_without_labels_the_interval_is_no_narrower_and_for_two_classes_exact(seed, classes, n):
    rng = np.random.default_rng(seed)
    truth, old = rng.integers(classes, size=(2, n))
    new = np.where(rng.random(n) < 0.2, rng.integers(classes, size=n), old)
    right = old == truth, new == truth
    printed = (round(own.mean(), 4) for own in right)
    found = shares(*printed, 1e-4, [(n, int((old != new).sum()))])
    [pair] = found.pairs
    inferred, known = (runner.compare(*own, items=True) for own in (found.scores(*pair), right))
    assert inferred.gap == pytest.approx(known.gap) and inferred.items.lost >= known.items.lost
    assert classes > 2 or inferred.interval == pytest.approx(known.interval)


@given(st.integers(1, 3000), st.integers(1, 3000), st.sampled_from([0, -1]))
def test_samples_of_two_sizes_line_up_and_keep_every_prediction(one, other, axis):
    values, predictor = (
        np.random.default_rng(0).normal(size=(7, 20, 30)),
        Predictor("largest", axis),
    )
    old, new = (
        StoredOutput(values.shape, values).at_most(size, predictor) for size in (one, other)
    )
    assert old.values.size <= one
    old, new = alike(old, new, predictor)
    assert np.array_equal(old.values, new.values)
    assert np.array_equal(old.predicted, values.argmax(axis).ravel())

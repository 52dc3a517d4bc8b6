"""The benchmark's rows at 20,000 trials; the bounds allow for that many."""

import pytest
from calibration import arms, coarse, collapses, simulate

TRIALS = 20_000


@pytest.mark.parametrize("variants", [1, 5])
@pytest.mark.parametrize("early", [False, True])
def test_false_alarms(early, variants):
    assert 0.035 < simulate(arms(), TRIALS, early=early, variants=variants).flagged <= 0.053


@pytest.mark.parametrize("early", [False, True])
def test_false_equivalent_at_the_margin(early):
    assert 0.015 < simulate(arms(-0.5), TRIALS, early=early).equivalent <= 0.03


def test_a_clear_effect_stops_early():
    rates = simulate(arms(-1), TRIALS, early=True)
    assert rates.flagged > 0.999 and rates.seeds <= 18


def test_coarse_scores_and_shared_collapses_are_not_passed():
    assert simulate(coarse, TRIALS, seeds=10, margin=0.2).equivalent < 0.01
    assert simulate(collapses(0.1, shared=True), TRIALS, margin=None).equivalent < 0.001

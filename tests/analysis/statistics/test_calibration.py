"""The benchmark's rows at 20,000 trials; the bounds allow for that many."""

import pytest
from calibration import arms, coarse, collapses, few_runs, simulate, skewed
from calibration_items import SETTINGS
from calibration_items import simulate as simulate_items

TRIALS = 20_000


@pytest.mark.parametrize("variants", [1, 5])
@pytest.mark.parametrize("early", [False, True])
def test_false_alarms(early, variants):
    assert 0.03 < simulate(arms(), TRIALS, early=early, variants=variants).flagged <= 0.053


@pytest.mark.parametrize("early", [False, True])
def test_false_equivalent_at_the_margin(early):
    assert 0.015 < simulate(arms(-0.5), TRIALS, early=early).equivalent <= 0.03


def test_a_clear_effect_stops_early():
    rates = simulate(arms(-1), TRIALS, early=True)
    assert rates.flagged > 0.999 and rates.seeds <= 18


def test_power_on_normal_noise():
    assert simulate(arms(-0.5), TRIALS).flagged > 0.924  # the plain t test has 93.4%


@pytest.mark.parametrize("seeds", [5, 20, 50])
def test_a_coarse_loss_is_not_passed(seeds):
    assert simulate(coarse(0.2), TRIALS, seeds=seeds, margin=0.2).not_worse <= 0.03


def test_a_loss_of_the_default_margin_is_not_passed():
    assert 0.01 < simulate(arms(-(9.5**0.5)), TRIALS, margin=None).not_worse <= 0.03


def test_shared_collapses_hide_no_loss():
    assert simulate(collapses(0.1, shared=True), TRIALS, margin=None).equivalent < 0.001


@pytest.mark.parametrize(("seeds", "most"), [(10, 0.07), (20, 0.055), (50, 0.053)])
def test_false_alarms_on_skewed_gaps(seeds, most):
    assert simulate(skewed(), TRIALS, seeds=seeds).flagged <= most


def test_one_run_against_five():
    assert 0.045 < few_runs(0, (5, 1), TRIALS, paired=False) <= 0.055
    assert few_runs(-4, (5, 1), TRIALS, paired=False) > 0.76


@pytest.mark.parametrize(
    "name",
    [
        "500 items: 1% lost",
        "30 items: a loss, all change",
        "500 items: a loss, borne by 2%",
    ],
)
def test_a_loss_over_items_is_not_passed(name):
    setting = next(setting for setting in SETTINGS if setting.name == name)
    assert simulate_items(setting, 3000)[1] <= 0.03


@pytest.mark.parametrize(
    ("name", "least", "most"),
    [
        ("500 items: no gap, 2% change", 0.02, 0.06),
        ("100 items: a loss, borne by 10%, all one way", 0.9, 1),
    ],
)
def test_false_alarms_and_power_over_items(name, least, most):
    setting = next(setting for setting in SETTINGS if setting.name == name)
    assert least < simulate_items(setting, 2000)[0] <= most

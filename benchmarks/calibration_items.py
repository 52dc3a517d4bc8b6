"""The error rates of the rule over test items, simulated through the product's own code."""

import argparse
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from tqdm import tqdm

from runner.analysis.statistics import items
from runner.analysis.statistics.rows import Floats

Rng = np.random.Generator
Estimator = Callable[[Rng, int], items.ItemEstimate]
"""Draws so many test sets, and gives their estimates."""
LEVEL = 0.05


@dataclass(frozen=True)
class Setting:
    name: str
    estimator: Estimator
    margin: float
    batch: int = 1000


def right_or_wrong(n: int, lost: float, gained: float) -> Estimator:
    def estimator(rng: Rng, sets: int) -> items.ItemEstimate:
        counts = rng.multinomial(n, [lost, gained, 1 - lost - gained], sets)
        return items.right_or_wrong(counts[:, 0], counts[:, 1], np.full(sets, n), LEVEL)

    return estimator


def weighted(n: int, loss: float, share: float, noise: float, spread: float = 0.7) -> Estimator:
    """Scores around 3, with lognormal weights. A `share` of the items bears all of the mean loss,
    and those items also have normal `noise`."""

    def estimator(rng: Rng, sets: int) -> items.ItemEstimate:
        shape = sets, n
        baseline, weights = rng.gamma(9, 1 / 3, shape), rng.lognormal(0, spread, shape)
        gaps = (rng.random(shape) < share) * (noise * rng.standard_normal(shape) - loss / share)
        return items.mean_of_items(baseline, baseline + gaps, LEVEL, weights)

    return estimator


def skewed(n: int) -> Estimator:
    """Each item's gap is exponential around zero, so a flip of its sign is not as likely."""

    def estimator(rng: Rng, sets: int) -> items.ItemEstimate:
        baseline = rng.gamma(9, 1 / 3, (sets, n))
        return items.mean_of_items(
            baseline, baseline + 0.05 - rng.exponential(0.05, (sets, n)), LEVEL
        )

    return estimator


def f1(rows: Floats) -> float:
    """Each row is the truth and the prediction."""
    return float(2 * (rows[:, 0] @ rows[:, 1]) / max(rows.sum(), 1))


def bootstrapped(n: int, lost: float, gained: float) -> Estimator:
    """F1 where half of the items are positive, and each class is right 8 times in 10. These shares
    of all items are positives that the variant loses, and gains."""

    def estimator(rng: Rng, _: int) -> items.ItemEstimate:
        shares = [lost, gained, 0.4 - lost, 0.1 - gained, 0.1, 0.4]
        truth_and_predictions = [(1, 1, 0), (1, 0, 1), (1, 1, 1), (1, 0, 0), (0, 1, 1), (0, 0, 0)]
        drawn = np.array(truth_and_predictions, float)[rng.choice(6, n, p=shares)]
        return items.statistic_of_items(drawn[:, :2].copy(), drawn[:, ::2].copy(), f1, LEVEL)

    return estimator


def f1_loss(net_lost: float) -> float:
    return 0.8 - 2 * (0.4 - net_lost) / (1 - net_lost)


def simulate(setting: Setting, sets: int) -> tuple[float, float]:
    """The shares of test sets that are flagged, and that pass as not worse."""
    rng, outcomes = np.random.default_rng(0), []
    for _ in tqdm(range(0, sets, setting.batch), leave=False, disable=None):
        decision = items.decide_items(setting.estimator(rng, setting.batch), setting.margin)
        outcomes.append([decision.beyond_noise.mean(), decision.not_worse.mean()])
    flagged, passed = np.mean(outcomes, axis=0)
    return float(flagged), float(passed)


SETTINGS = [
    Setting("Right or wrong, 2,000: no gap, 4% change", right_or_wrong(2000, 0.02, 0.02), 0.01),
    Setting("400 items: no gap, 1% change", right_or_wrong(400, 0.005, 0.005), 0.01),
    Setting("2,000 items: 3% lost, 2% gained", right_or_wrong(2000, 0.03, 0.02), 0.01),
    Setting("500 items: 1% lost", right_or_wrong(500, 0.01, 0), 0.01),
    Setting("381 items: 1% lost", right_or_wrong(381, 0.01, 0), 0.01),
    Setting("1,000 items: 1.2% lost, 0.2% gained", right_or_wrong(1000, 0.012, 0.002), 0.01),
    Setting("Weighted, 500 items: no gap, all change", weighted(500, 0, 1, 0.05), 0.01),
    Setting("500 items: no gap, 2% change", weighted(500, 0, 0.02, 0.5), 0.01),
    Setting("500 items: no gap, skewed changes", skewed(500), 0.01),
    Setting("500 items: a loss, all change", weighted(500, 0.01, 1, 0.05), 0.01),
    Setting("30 items: a loss, all change", weighted(30, 0.01, 1, 0.05), 0.01),
    Setting("500 items: a loss, borne by 20%", weighted(500, 0.05, 0.2, 0.1), 0.05),
    Setting("500 items: a loss, borne by 2%", weighted(500, 0.05, 0.02, 0.5), 0.05),
    Setting("2,000 items: a loss, borne by 3%", weighted(2000, 0.05, 0.03, 0.5), 0.05),
    Setting("500 items: no weights, a loss, borne by 1%", weighted(500, 0.05, 0.01, 0, 0), 0.05),
    Setting("100 items: a loss, borne by 10%, all one way", weighted(100, 0.05, 0.1, 0), 0.05),
    Setting("Bootstrapped F1, 500: no gap, 12% change", bootstrapped(500, 0.06, 0.06), 0.05, 1),
    Setting("500 items: no gap, 1% change", bootstrapped(500, 0.005, 0.005), 0.02, 1),
    Setting("500 items: 10% lost, 5% gained", bootstrapped(500, 0.1, 0.05), f1_loss(0.05), 1),
    Setting("500 items: 1% lost", bootstrapped(500, 0.01, 0), f1_loss(0.01), 1),
]  # fmt: skip


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sets", type=int, default=20_000)
    parser.add_argument("--bootstrapped-sets", type=int, default=1000)
    options = parser.parse_args()
    print("| Truth | Margin | Flagged | Not worse |\n| --- | --- | --- | --- |")
    for setting in SETTINGS:
        rates = simulate(setting, options.sets if setting.batch > 1 else options.bootstrapped_sets)
        print(
            f"| {setting.name} | {setting.margin:.2g} | {rates[0]:.2%} | {rates[1]:.2%} |",
            flush=True,
        )


if __name__ == "__main__":
    main()

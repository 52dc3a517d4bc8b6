"""The decision rule's error rates, from simulated trials through the product's own code.

Gaps have an SD of 1, and the arms correlate at about 0.95, unless a row says otherwise.
"""

import argparse
import csv
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from runner.analysis.statistics.rule import Flags, Floats, decide
from runner.analysis.statistics.stopping import Look, looks, should_stop

Rng = np.random.Generator
Noise = Callable[[Rng, tuple[int, int]], Floats]
Draw = Callable[[Rng, tuple[int, int], int], tuple[Floats, list[Floats]]]
"""The baseline's scores, and those of so many variants."""
_BATCH = 10_000


@dataclass(frozen=True)
class Rates:
    flagged: float
    """Trials in which any variant is worse, better, or beyond noise."""
    equivalent: float
    seeds: float


def normal(rng: Rng, shape: tuple[int, int]) -> Floats:
    return rng.standard_normal(shape)


def arms(effect: float = 0.0, noise: Noise = normal, shared: float = 3.0) -> Draw:
    def draw(rng: Rng, shape: tuple[int, int], variants: int) -> tuple[Floats, list[Floats]]:
        common = shared * normal(rng, shape)
        baseline, *others = (common + noise(rng, shape) / 2**0.5 for _ in range(variants + 1))
        return baseline, [variant + effect for variant in others]

    return draw


def skewed(rng: Rng, shape: tuple[int, int], _: int) -> tuple[Floats, list[Floats]]:
    baseline = 3 * normal(rng, shape)
    return baseline, [baseline + rng.exponential(size=shape) - 1]


def coarse(rng: Rng, shape: tuple[int, int], _: int) -> tuple[Floats, list[Floats]]:
    """Counts on 12 items: the variant loses one on a fifth of the seeds."""
    baseline = rng.binomial(12, 0.7, shape).astype(float)
    return baseline, [baseline - (rng.random(shape) < 0.2)]


def collapses(rate: float, *, shared: bool) -> Draw:
    """In both arms, hiding a loss of 3 seed SDs; or in the variant alone, costing the margin."""

    def draw(rng: Rng, shape: tuple[int, int], _: int) -> tuple[Floats, list[Floats]]:
        baseline, [variant] = arms(-9.0 * shared)(rng, shape, 1)
        fall = (300 if shared else 0.5 / rate) * (rng.random(shape) < rate)
        return baseline - fall * shared, [variant - fall]

    return draw


def simulate(
    draw: Draw,
    trials: int,
    *,
    seeds: int = 50,
    margin: float | None = 0.5,
    early: bool = False,
    variants: int = 1,
    alpha: float = 0.05,
) -> Rates:
    rng, outcomes = np.random.default_rng(0), []
    plan = looks(seeds, alpha / variants) if early else (Look(seeds, alpha / variants),)
    for start in range(0, trials, _BATCH):
        baseline, others = draw(rng, (min(_BATCH, trials - start), seeds), variants)
        found = np.array([_run(baseline, variant, plan, margin) for variant in others])
        outcomes.append([found[:, 0].max(0), found[:, 1].max(0), found[:, 2].mean(0)])
    return Rates(*np.concatenate(outcomes, axis=1).mean(1))


def _run(baseline: Floats, variant: Floats, plan: tuple[Look, ...], margin: float | None) -> Floats:
    found = np.zeros((3, len(baseline)))
    going: Flags = np.ones(len(baseline), bool)
    for look in plan:
        arms_so_far = baseline[going, : look.seeds], variant[going, : look.seeds]
        decision = decide(*arms_so_far, level=look.level, margin=margin)
        flagged = decision.beyond_noise | decision.worse | decision.better
        found[:, going] = flagged, decision.equivalent, np.full(len(flagged), look.seeds)
        going[going] = ~should_stop(decision, default_margin=margin is None)
    return found


def real_noise(folder: Path) -> Iterator[tuple[str, Noise]]:
    for name, file, column in (
        ("NanoGPT losses", "nanogpt_softcap_80.csv", "val_loss"),
        ("BERT on MNLI", "berts_of_a_feather.csv", "mnli_dev"),
        ("BERT on HANS, skew 2.6", "berts_of_a_feather.csv", "hans_ln_passive"),
    ):
        with (folder / file).open() as table:
            scores = np.array([float(row[column]) for row in csv.DictReader(table)])
        yield name, _resampled((scores - scores.mean()) / scores.std())


def _resampled(values: Floats) -> Noise:
    return lambda rng, shape: rng.choice(values, shape)


def table(trials: int, scores: Path | None) -> None:
    def row(
        name: str, draw: Draw, seeds: int = 50, margin: float | None = 0.5, variants: int = 1
    ) -> None:
        cells = [name]
        for early in (False, True):
            r = simulate(draw, trials, seeds=seeds, margin=margin, early=early, variants=variants)
            cells += [f"{r.flagged:.2%}", f"{r.equivalent:.2%}"]
        print(f"| {' | '.join(cells)} | {r.seeds:.1f} |", flush=True)

    print("| Truth | Fixed: flagged | equivalent | Early: flagged | equivalent | seeds |")
    print("| --- " * 6 + "|")
    for name, noise in [("normal noise", normal), *(real_noise(scores) if scores else ())]:
        draw = arms(noise=noise, shared=3 * (noise is normal))
        row(f"No gap, {name}", draw)
        row(f"No gap, {name}, five variants", draw, variants=5)
    row("A loss as large as the margin", arms(-0.5))
    row("A loss of 1 SD of the gaps", arms(-1))
    row("Default margin: no gap", arms(), margin=None)
    row("Default margin: no gap, uncorrelated arms", arms(shared=0), margin=None)
    row("Default margin: a loss of one seed SD", arms(-(9.5**0.5)), margin=None)
    row("Coarse scores: a loss as large as the margin", coarse, margin=0.2)
    row("The same, 20 seeds", coarse, 20, 0.2)
    row("The same, 10 seeds", coarse, 10, 0.2)
    row("Skewed gaps: no gap", skewed)
    row("The same, 10 seeds", skewed, 10)
    row(
        "10% of seeds collapse in both arms, hiding 3 SDs", collapses(0.1, shared=True), margin=None
    )
    row("1% of the variant's seeds collapse, costing the margin", collapses(0.01, shared=False))


def levels(trials: int) -> None:
    """Early stopping's false alarms over alpha, with a margin so small that any alarm stops it."""
    for alpha in (0.001, 0.01, 0.05, 0.2):
        rates = (
            simulate(arms(), trials, seeds=n, margin=1e-9, early=True, alpha=alpha)
            for n in (10, 20, 50)
        )
        print(alpha, *(f"{rate.flagged / alpha:.3f}" for rate in rates), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=100_000)
    parser.add_argument("--scores", type=Path, help="a folder with the published per-seed scores")
    parser.add_argument("--levels", action="store_true", help=levels.__doc__)
    options = parser.parse_args()
    if options.levels:
        levels(options.trials)
    else:
        table(options.trials, options.scores)


if __name__ == "__main__":
    main()

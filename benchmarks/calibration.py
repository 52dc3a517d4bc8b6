"""The decision rule's error rates, from simulated trials through the product's own code.

Gaps have an SD of 1, and the arms correlate at about 0.95, unless a row says otherwise.
"""

import argparse
import csv
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from runner.analysis.statistics.rows import Flags, Floats
from runner.analysis.statistics.rule import decide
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
    not_worse: float
    seeds: float


def normal(rng: Rng, shape: tuple[int, int]) -> Floats:
    return rng.standard_normal(shape)


def arms(effect: float = 0.0, noise: Noise = normal, shared: float = 3.0) -> Draw:
    def draw(rng: Rng, shape: tuple[int, int], variants: int) -> tuple[Floats, list[Floats]]:
        common = shared * normal(rng, shape)
        baseline, *others = (common + noise(rng, shape) / 2**0.5 for _ in range(variants + 1))
        return baseline, [variant + effect for variant in others]

    return draw


def exponential(rng: Rng, shape: tuple[int, int]) -> Floats:
    return rng.exponential(size=shape) - 1


def skewed(effect: float = 0.0) -> Draw:
    """Exponential gaps, whose long tail is on the side of a loss."""

    def draw(rng: Rng, shape: tuple[int, int], _: int) -> tuple[Floats, list[Floats]]:
        baseline = 3 * normal(rng, shape)
        return baseline, [baseline - exponential(rng, shape) + effect]

    return draw


def coarse(lost: float, gained: float = 0.0) -> Draw:
    """Counts on 12 items: the variant loses one, or gains one, on these shares of the seeds."""

    def draw(rng: Rng, shape: tuple[int, int], _: int) -> tuple[Floats, list[Floats]]:
        baseline, chance = rng.binomial(12, 0.7, shape).astype(float), rng.random(shape)
        return baseline, [baseline - (chance < lost) + (chance > 1 - gained)]

    return draw


def one_sd_lower(noise: Noise, apart: float) -> Draw:
    """A loss of exactly the baseline's SD, with normal gaps of SD `apart`."""

    def draw(rng: Rng, shape: tuple[int, int], _: int) -> tuple[Floats, list[Floats]]:
        baseline = noise(rng, shape)
        return baseline, [baseline - 1 + apart * normal(rng, shape)]

    return draw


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
        outcomes.append([*found[:, :3].max(0), found[:, 3].mean(0)])
    return Rates(*np.concatenate(outcomes, axis=1).mean(1))


def _run(baseline: Floats, variant: Floats, plan: tuple[Look, ...], margin: float | None) -> Floats:
    found = np.zeros((4, len(baseline)))
    going: Flags = np.ones(len(baseline), bool)
    for look in plan:
        arms_so_far = baseline[going, : look.seeds], variant[going, : look.seeds]
        decision = decide(*arms_so_far, level=look.level, margin=margin)
        flagged = decision.beyond_noise | decision.worse | decision.better
        found[:3, going] = flagged, decision.equivalent, decision.not_worse
        found[3, going] = look.seeds
        going[going] = ~should_stop(decision, default_margin=margin is None)
    return found


def few_runs(effect: float, runs: tuple[int, int], trials: int, *, paired: bool) -> float:
    """The share that is flagged, where each arm has an SD of 1 and the margin is 0.5."""
    rng = np.random.default_rng(0)
    baseline, variant = (normal(rng, (trials, count)) for count in runs)
    decision = decide(baseline, variant + effect, level=0.05, margin=0.5, paired=paired)
    return float(np.mean(decision.beyond_noise))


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
            cells += [f"{r.flagged:.2%}", f"{r.equivalent:.2%}", f"{r.not_worse:.2%}"]
        print(f"| {' | '.join(cells)} | {r.seeds:.1f} |", flush=True)

    outcomes = "flagged | equivalent | not worse"
    print(f"| Truth | Fixed: {outcomes} | Early: {outcomes} | seeds |")
    print("| --- " * 8 + "|")
    for name, noise in [("normal noise", normal), *(real_noise(scores) if scores else ())]:
        draw = arms(noise=noise, shared=3 * (noise is normal))
        row(f"No gap, {name}", draw)
        row(f"No gap, {name}, five variants", draw, variants=5)
    row("A loss as large as the margin", arms(-0.5))
    row("A loss of 1 SD of the gaps", arms(-1))
    row("Default margin: no gap", arms(), margin=None)
    row("Default margin: no gap, uncorrelated arms", arms(shared=0), margin=None)
    row("Default margin: a loss of one seed SD", arms(-(9.5**0.5)), margin=None)
    row("The same, 10 seeds", arms(-(9.5**0.5)), 10, None)
    row("The same, 50 seeds, uncorrelated arms", arms(-(0.5**0.5), shared=0), margin=None)
    lopsided = [
        ("exponential scores", exponential),
        *(noise for noise in (real_noise(scores) if scores else ()) if "skew" in noise[0]),
    ]
    for name, noise in lopsided:
        for seeds in (50, 20, 10):
            row(f"The same, {seeds} seeds, {name}", one_sd_lower(noise, 0.3), seeds, None)
    row("Coarse scores: no gap", coarse(0.1, 0.1), margin=0.2)
    row("Coarse scores: a loss as large as the margin", coarse(0.2), margin=0.2)
    for seeds in (20, 10, 5):
        row(f"The same, {seeds} seeds", coarse(0.2), seeds, 0.2)
    row("The same, 50 seeds, a step lost on 1 in 10", coarse(0.1), margin=0.1)
    row("The same, 50 seeds, steps both ways", coarse(0.3, 0.1), margin=0.2)
    for name, effect in (("no gap", 0.0), ("a loss as large as the margin", -0.5)):
        row(f"Skewed gaps: {name}", skewed(effect))
        for seeds in (20, 10):
            row(f"The same, {seeds} seeds", skewed(effect), seeds)
    row(
        "10% of seeds collapse in both arms, hiding 3 SDs", collapses(0.1, shared=True), margin=None
    )
    row("1% of the variant's seeds collapse, costing the margin", collapses(0.01, shared=False))

    print("\n| Runs | No gap: flagged | A loss of 4 SDs: flagged |\n| --- | --- | --- |")
    for runs, paired in ((3, 3), True), ((3, 3), False), ((5, 1), False), ((10, 2), False):
        rates = (f"{few_runs(effect, runs, trials, paired=paired):.2%}" for effect in (0, -4))
        name = f"{runs[0]} and {runs[1]}, {'paired' if paired else 'unpaired'}"
        print(f"| {name} | {' | '.join(rates)} |")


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

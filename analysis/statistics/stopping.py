"""Looking at a trial before its last seed without raising its error rate."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import scipy
from scipy import special

from .rows import Flags, Floats
from .rule import Decision, decide

SEEDS_A_LOOK = 5
MAX_LOOKS = 200  # the recursion's cost grows with their square
MIN_SEEDS_SETTLED = 20

# Turning a normal boundary into a t boundary is slightly liberal, so a little less than alpha is
# spent. The shares come from simulation (`benchmarks/calibration.py --levels`).
_SPENT_SHARE = {0.001: 0.92, 0.01: 0.925, 0.05: 0.94, 0.2: 0.96}


@dataclass(frozen=True)
class Look:
    seeds: int
    level: float
    """The two-sided error rate of this look's interval, taken alone."""


@functools.cache
def looks(planned: int, alpha: float) -> tuple[Look, ...]:
    """A look every five seeds and at the last, spending alpha * (seeds / planned) ** 2."""
    spacing = SEEDS_A_LOOK * math.ceil(planned / SEEDS_A_LOOK / MAX_LOOKS)
    sizes = [*range(spacing, planned, spacing), planned]
    if len(sizes) == 1:
        return (Look(planned, alpha),)
    share = np.interp(math.log(alpha), np.log(list(_SPENT_SHARE)), list(_SPENT_SHARE.values()))
    fractions = [size / planned for size in sizes]
    bounds = lan_demets(fractions, [share * alpha * fraction**2 for fraction in fractions])
    return tuple(Look(n, 2 * float(special.ndtr(-z))) for n, z in zip(sizes, bounds, strict=True))


def lan_demets(fractions: Sequence[float], spent: Sequence[float]) -> list[float]:
    """Two-sided z boundaries at these information fractions, for this cumulative error.

    The recursion of Lan and DeMets (1983): carry the density of the paths that have not yet
    crossed from look to look, on a grid, with Simpson's rule.
    """
    increments = np.sqrt(np.diff(fractions, prepend=0.0))
    points, mass = np.zeros(1), np.ones(1)
    bounds = []
    for fraction, sd, budget in zip(fractions, increments, np.diff(spent, prepend=0), strict=True):
        edge = scipy.optimize.brentq(_overspend, 0, 40, args=(points, mass, sd, budget))
        bounds.append(edge / math.sqrt(fraction))
        count = 2 * math.ceil(4 * edge / increments.min()) + 1
        grid, spacing = np.linspace(-edge, edge, max(count, 101), retstep=True)
        weights = np.where(np.arange(len(grid)) % 2, 4.0, 2.0)
        weights[[0, -1]] = 1
        kernel = np.exp(-0.5 * ((grid[:, None] - points) / sd) ** 2) / (sd * math.sqrt(2 * math.pi))
        points, mass = grid, kernel @ mass * weights * spacing / 3
    return bounds


def _overspend(edge: float, points: Floats, mass: Floats, sd: float, budget: float) -> float:
    return float(2 * mass @ special.ndtr((points - edge) / sd) - budget)


def should_stop(decision: Decision, *, default_margin: bool) -> Flags:
    """Whether more seeds would be wasted on a variant, given the decision at a look."""
    settled = decision.estimate.seeds >= MIN_SEEDS_SETTLED
    # A default margin is itself a rough estimate early on, so the gap must clear it by far.
    needed = decision.margin * np.where(settled | (not default_margin), 1, 3)
    large = (decision.worse | decision.better) & (np.abs(decision.estimate.gap) >= needed)
    return (decision.equivalent & settled) | large | decision.fails_beyond_noise


def stops_at(
    baseline: Floats,
    variant: Floats,
    look: Look,
    *,
    margin: float | None,
    step: float | None = None,
    precision: float = 0.0,
) -> bool:
    """Whether one trial stops at `look`, given its paired scores (higher is better) up to there."""
    decision = decide(
        baseline[None], variant[None], level=look.level, margin=margin, step=step,
        precision=precision,
    )  # fmt: skip
    return bool(should_stop(decision, default_margin=margin is None)[0])


def anytime_multiplier(seeds: int, alpha: float) -> float:
    """The multiple of the standard error that is valid however the number of seeds was chosen."""
    shrink = 2 / (2 + seeds)
    root = (shrink * alpha**2) ** (1 / seeds)
    return math.sqrt((seeds - 1) * (1 - root) / (root - shrink)) if root > shrink else math.inf

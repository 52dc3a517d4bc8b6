"""The series that the dashboard draws for a trial."""

from collections.abc import Iterator, Sequence

import numpy as np

from ..statistics.rows import Floats
from .findings import MAX_PLOTTED, Curve, Evidence, Findings

Charts = dict[str, list[tuple[int, float]]]
"""Points by the name of each series, such as "accuracy by seed/baseline"."""


def charts_of(findings: Findings) -> list[Charts]:
    """For each of the first comparisons. Scores that are not finite are left out."""
    return [
        {
            name: [(int(x), float(y)) for x, y in points if np.isfinite(y)]
            for name, points in _series(found)
        }
        for found in findings.evidence[:MAX_PLOTTED]
    ]


def _series(found: Evidence) -> Iterator[tuple[str, Curve]]:
    labels = found.comparison.labels
    if labels.unit != "seed":
        return
    metric, seeds = labels.metric.replace("/", "_"), list(map(int, found.seeds))
    by_seed = {"baseline": found.baseline, "variant": found.variant}
    for name, scores in (by_seed | {"gap": found.variant - found.baseline}).items():
        yield f"{metric} by seed/{name}", sorted(zip(seeds, scores, strict=True))
    for name, losses, reported in zip(by_seed, found.curves, found.score_curves, strict=True):
        numbered = [list(enumerate(curve, 1)) for curve in reported]
        for title, curves in ("training loss", losses), (f"{metric} during training", numbered):
            if any(curves):
                steps, values = at_shared_steps(curves)
                yield (
                    f"median {title}/{name}",
                    list(zip(steps, np.nanmedian(values, 0), strict=True)),
                )


def at_shared_steps(curves: Sequence[Curve]) -> tuple[list[int], Floats]:
    """The steps of the run that went furthest, and a row for each run, with NaN for no value."""
    steps = [step for step, _ in max(filter(None, curves), key=lambda curve: curve[-1][0])]
    return steps, np.array([[own.get(step, np.nan) for step in steps] for own in map(dict, curves)])

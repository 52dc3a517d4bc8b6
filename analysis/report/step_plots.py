"""The pictures of two runs in lockstep."""

import numpy as np
from matplotlib import rc_context
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from ..numerics.steps import Agreement, Ledger, ShownItem, Stage
from .plots import BASELINE, STYLE, VARIANT, WIDTH_INCHES, png

_COLOURS = {
    Agreement.ABSENT: "white",
    Agreement.IDENTICAL: "#1f5fa8",
    Agreement.ROUNDING: "#a9c7e8",
    Agreement.NOT_COMPARED: "#cccccc",
    Agreement.DIFFERENT: "#b3261e",
}


@rc_context(STYLE)
def steps(ledger: Ledger) -> bytes | None:
    """Steps by stages, and under them each arm's curves."""
    columns, width = ledger.columns, ledger.steps_a_column
    if not columns:
        return None
    stages = [stage for stage in Stage if any(stage in column.stages for column in columns)]
    curves = [name for name in ("loss", "learning rate") if any(name in c.curves for c in columns)]
    figure = Figure((WIDTH_INCHES, 2.8 + 1.5 * len(curves)), layout="constrained")
    ratios = [2.4] + [1.4] * len(curves)
    grid, *below = figure.subplots(len(ratios), sharex=True, squeeze=False, height_ratios=ratios)[
        :, 0
    ]
    values = [[c.stages.get(stage, Agreement.ABSENT).value for c in columns] for stage in stages]
    edges = np.arange(len(columns) + 1) * width - 0.5
    colours = ListedColormap(list(_COLOURS.values()))
    grid.pcolormesh(
        edges, np.arange(len(stages) + 1) - 0.5, values, cmap=colours, vmin=-0.5, vmax=4.5
    )
    grid.hlines(np.arange(len(stages)) + 0.5, edges[0], edges[-1], color="white", lw=2)
    for found in ledger.found.values():
        grid.plot(
            found.step,
            stages.index(found.stage),
            "o",
            mfc="white",
            mec="black",
            ms=6,
            clip_on=False,
        )
    grid.set_yticks(range(len(stages)), [stage.value for stage in stages])
    grid.set_ylim(len(stages) - 0.5, -0.5)
    labels = [
        Patch(color=c, label=a.name.lower().replace("_", " ")) for a, c in _COLOURS.items() if a
    ]
    grid.legend(handles=labels, ncols=4, loc="lower right", bbox_to_anchor=(1, 1), borderpad=0)
    grid.set_title(
        "Where the runs part (a dot is a first difference)"
        if ledger.found
        else "Each stage of each step"
    )
    for axes, name in zip(below, curves, strict=True):
        at = [number for number, column in enumerate(columns) if name in column.curves]
        old, new = np.array([columns[number].curves[name] for number in at], float).T
        marker = "o" if len(at) < 3 else ""
        axes.plot(
            np.array(at) * width, old, color=BASELINE, lw=2.2, marker=marker, label="baseline"
        )
        axes.plot(np.array(at) * width, new, color=VARIANT, lw=1, marker=marker, label="variant")
        axes.set_ylabel(name)
        axes.legend(ncols=2)
    last = (below or [grid])[-1]
    last.set_xlabel("optimizer step")
    last.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    return png(figure)


@rc_context(STYLE)
def items(shown: tuple[ShownItem, ShownItem] | None) -> bytes | None:
    """Two images on one scale, so that another normalisation shows."""
    images = [np.array(item.pixels) for item in shown or () if item.pixels]
    if len(images) < 2:
        return None
    low, high = min(x.min() for x in images), max(x.max() for x in images)
    figure = Figure((WIDTH_INCHES * 0.7, 3.4), layout="constrained")
    for axes, image, name in zip(
        figure.subplots(1, 2), images, ("Baseline", "Variant"), strict=True
    ):
        scaled = (image - low) / ((high - low) or 1)
        axes.imshow(scaled.squeeze(), cmap="gray", vmin=0, vmax=1, interpolation="nearest")
        axes.set_title(f"{name}: values from {image.min():.3g} to {image.max():.3g}")
        axes.set_axis_off()
    return png(figure)

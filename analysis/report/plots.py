"""The report's plots. Their font lacks most scripts, so a name that is not ASCII is left out."""

import io
from collections.abc import Sequence
from itertools import dropwhile
from typing import Any

import numpy as np
from matplotlib import colormaps, rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from ..numerics.difference import Difference, Layer
from ..statistics.comparison import Comparison
from ..statistics.interval import estimate
from ..statistics.rows import Floats
from ..statistics.stopping import looks
from ..statistics.wording import metric_name
from .charts import at_shared_steps
from .example import Example
from .findings import Evidence
from .text import COLOURS

BASELINE, VARIANT, _BAND = "#555555", "#d9730d", "#dfe9f5"
STYLE: Any = {
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlelocation": "left",
    "axes.titlesize": 10,
    "legend.frameon": False,
    "text.parse_math": False,
    "axes.formatter.limits": (-5, 6),
    "axes.formatter.useoffset": False,
}
WIDTH_INCHES = 9.6
_MOST_CURVES = 50


@rc_context(STYLE)
def interval(c: Comparison) -> bytes | None:
    if c.interval is None or c.gap is None:
        return None
    figure = Figure((WIDTH_INCHES, 1.3))
    axes = figure.add_axes((0.03, 0.36, 0.94, 0.46), yticks=[], ylim=(-1, 1))
    axes.spines["left"].set_visible(False)
    if c.margin:
        axes.axvspan(-c.margin, c.margin, color=_BAND, lw=0)
    axes.axvline(0, color="black", lw=0.8)
    axes.plot(c.interval, [0, 0], color=COLOURS[c.verdict], lw=3, solid_capstyle="butt")
    axes.plot(c.gap, 0, "o", color=COLOURS[c.verdict], ms=7, mec="white")
    left, right = ("better", "worse") if c.lower_is_better else ("worse", "better")
    axes.set_xlabel(f"\u2190 variant {left}        {_gap(c)}        variant {right} \u2192")
    axes.set_title("The gap and its interval" + (", with the margin shaded" if c.margin else ""))
    return png(figure)


@rc_context(STYLE)
def forest(comparisons: Sequence[Comparison]) -> bytes:
    """Metrics and spreads differ, so every gap is drawn in units of its own margin."""
    height = 1.0 + 0.3 * len(comparisons)
    figure = Figure((WIDTH_INCHES, height))
    axes = figure.add_axes((0.32, 0.6 / height, 0.66, 1 - 0.75 / height))
    axes.axvspan(-1, 1, color=_BAND, lw=0)
    axes.axvline(0, color="black", lw=0.8)
    reach = 1.3
    for row, c in enumerate(comparisons):
        if c.interval and c.margin and c.gap is not None:
            scale, colour = (-1 if c.lower_is_better else 1) / c.margin, COLOURS[c.verdict]
            ends = np.multiply(c.interval, scale)
            axes.plot(ends, [row, row], color=colour, lw=2.5, solid_capstyle="butt")
            axes.plot(c.gap * scale, row, "o", color=colour, ms=6, mec="white")
            reach = max(reach, 1.15 * np.abs(ends).max())
        else:
            axes.text(0.05, row, "no interval or no margin", va="center", color=BASELINE)
    axes.set_xscale("symlog", linthresh=1, linscale=1.5)
    ticks = [t for size in (0, 0.5, 1, 3, 10, 100, 1000) for t in {size, -size} if size <= reach]
    axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
    names = (
        f"{c.labels.variant[:30]}{f', {c.labels.task[:10]}' if c.labels.task else ''}"
        for c in comparisons
    )
    rows = [f"{name if name.isascii() else ''}  {row}" for row, name in enumerate(names, 1)]
    axes.set_yticks(range(len(comparisons)), rows)
    axes.set(xlim=(-reach, reach), ylim=(len(comparisons) - 0.4, -0.6))
    axes.set_xlabel(
        "\u2190 variant worse     gap in margins (log scale beyond 1)     variant better \u2192"
    )
    return png(figure)


@rc_context(STYLE)
def evidence(found: Evidence) -> bytes | None:
    finite = np.isfinite(found.baseline), np.isfinite(found.variant)
    if found.comparison.is_of_one_set or not (finite[0].any() and finite[1].any()):
        return None
    if found.comparison.items:
        return _items(found) if found.baseline.ndim == 1 and found.comparison.interval else None
    paired = found.comparison.paired and (finite[0] & finite[1]).sum() > 1
    panels = [_scores, _gaps, _accrual] if paired else [_scores]
    if any(len(curve) > 1 for curve in found.curves[0]):
        panels.append(_curves)
    if any(map(all, zip(*found.score_curves, strict=True))):
        panels += [_score_curves, _score_gaps]
    rows = -(-len(panels) // 2)
    figure = Figure((WIDTH_INCHES, 3.0 * rows))
    grid = figure.add_gridspec(
        rows,
        2,
        left=0.085,
        right=0.98,
        top=1 - 0.1 / rows,
        bottom=0.17 / rows,
        hspace=0.42,
        wspace=0.24,
    )
    for place, draw in enumerate(panels):
        draw(figure.add_subplot(grid[place]), found)
    return png(figure)


def _items(found: Evidence) -> bytes | None:
    """Only the items that changed, since the others would hide them."""
    changes = found.comparison.items
    if not changes or not changes.changed or changes.inferred:
        return None
    figure = Figure((WIDTH_INCHES, 1.5 if changes.lost is not None else 2.6), layout="constrained")
    axes = figure.add_subplot()
    if changes.lost is not None and changes.gained is not None:
        colours = COLOURS["better"], COLOURS["worse"]
        bars = axes.barh(["gained", "lost"], [changes.gained, changes.lost], color=colours)
        axes.bar_label(bars, fmt="%d", padding=3)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    else:
        gaps = _finite_gaps(found)
        reach = np.abs(gaps).max()
        axes.hist(gaps[gaps != 0], 41, range=(-reach, reach), color=VARIANT)
        axes.axvline(0, color="black", lw=0.8)
        axes.yaxis.set_major_locator(MaxNLocator(integer=True))
        axes.set(xlabel=_gap(found.comparison), ylabel="items")
    axes.set_title(f"The {changes.changed} of {found.comparison.seeds} items that changed")
    return png(figure)


def _scores(axes: Axes, found: Evidence) -> None:
    c = found.comparison
    if c.paired:
        pairs = np.stack([found.baseline, found.variant])
        axes.vlines(np.arange(pairs.shape[1]), *pairs, color="#bbbbbb", lw=0.8)
    for name, colour in (("baseline", BASELINE), ("variant", VARIANT)):
        axes.plot(getattr(found, name), "o", ms=3.5, color=colour, label=name, alpha=0.85)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    if c.paired and all(seed.isascii() and len(seed) < 7 for seed in found.seeds):
        names: dict[float, str] = dict(enumerate(found.seeds))
        axes.xaxis.set_major_formatter(lambda place, _: names.get(place, ""))
    unit = c.labels.unit if c.paired else "run"
    axes.set(title=f"Scores by {unit}", xlabel=unit, ylabel=_metric(c))
    _legend(axes)


def _gaps(axes: Axes, found: Evidence) -> None:
    gaps = _finite_gaps(found)
    spread = np.ptp(gaps) > 1e-9 * np.abs(gaps).max()
    half = found.comparison.margin or abs(gaps[0]) or 1
    axes.hist(gaps, 15, range=None if spread else (gaps[0] - half, gaps[0] + half), color=VARIANT)
    axes.axvline(0, color="black", lw=0.8)
    axes.xaxis.set_major_locator(MaxNLocator(5))
    axes.yaxis.set_major_locator(MaxNLocator(integer=True))
    axes.set(
        title="The gaps", xlabel=_gap(found.comparison), ylabel=f"{found.comparison.labels.unit}s"
    )


def _accrual(axes: Axes, found: Evidence) -> None:
    c, design = found.comparison, found.design
    count = len(found.baseline)
    levels = dict.fromkeys(np.linspace(min(5, count), count, 25).round().astype(int), design.level)
    if design.look and design.max_seeds:
        taken = looks(design.max_seeds, design.alpha / design.comparisons)
        levels = {look.seeds: look.level for look in taken if look.seeds < count} | {
            count: design.level
        }
    old, new, step = found.baseline[None], found.variant[None], np.array([c.step or 0.0])
    estimates = [
        estimate(old[:, :n], new[:, :n], level=level, paired=True, step=step)
        for n, level in levels.items()
    ]
    gap, low, high = np.array([(e.gap[0], e.low[0], e.high[0]) for e in estimates]).T
    if c.margin:
        axes.axhspan(-c.margin, c.margin, color=_BAND, lw=0)
    axes.axhline(0, color="black", lw=0.8)
    axes.vlines(list(levels), low, high, color=COLOURS[c.verdict], alpha=0.6)
    axes.plot(list(levels), gap, "o-", ms=3, lw=1, color=COLOURS[c.verdict])
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    unit = c.labels.unit
    axes.set(
        title=f"The interval as {unit}s accrue", xlabel=f"{unit}s", ylabel=f"gap in {_metric(c)}"
    )


def _curves(axes: Axes, found: Evidence) -> None:
    for curves, name, colour in zip(
        found.curves, ("baseline", "variant"), (BASELINE, VARIANT), strict=True
    ):
        if any(curves):
            steps, losses = at_shared_steps(curves)
            low, middle, high = np.nanpercentile(losses, [10, 50, 90], axis=0)
            axes.fill_between(steps, low, high, color=colour, alpha=0.2, lw=0)
            axes.plot(steps, middle, color=colour, label=name, lw=1.2)
    axes.set(title="Training loss", xlabel="step", ylabel="loss (median; 80% of seeds shaded)")
    _legend(axes)


def _score_curves(axes: Axes, found: Evidence) -> None:
    for curves, name, colour in zip(
        found.score_curves, ("baseline", "variant"), (BASELINE, VARIANT), strict=True
    ):
        _fan(axes, [np.array(curve) for curve in curves if curve], colour, name)
    axes.set(title="The score during training", ylabel=_metric(found.comparison))
    _legend(axes)


def _score_gaps(axes: Axes, found: Evidence) -> None:
    pairs = [(old, new) for old, new in zip(*found.score_curves, strict=True) if old and new]
    axes.axhline(0, color="black", lw=0.8)
    _fan(axes, [np.subtract(new[: len(old)], old[: len(new)]) for old, new in pairs], VARIANT)
    axes.set(title="The gap during training", ylabel=_gap(found.comparison))


def _fan(axes: Axes, curves: Sequence[Floats], colour: str, label: str | None = None) -> None:
    for curve in curves[:_MOST_CURVES]:
        axes.plot(range(1, len(curve) + 1), curve, color=colour, lw=0.5, alpha=0.3)
    shared = min(map(len, curves))
    middle = np.median([curve[:shared] for curve in curves], axis=0)
    axes.plot(range(1, shared + 1), middle, color=colour, lw=1.5, label=label)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.set_xlabel("evaluation (thin: each seed; thick: the median)")


def _finite_gaps(found: Evidence) -> Floats:
    both = np.isfinite(found.baseline) & np.isfinite(found.variant)
    gaps: Floats = found.variant[both] - found.baseline[both]
    return gaps


def _metric(c: Comparison) -> str:
    return metric_name(c.labels.metric)[:30] if c.labels.metric.isascii() else "score"


def _gap(c: Comparison) -> str:
    return f"{_metric(c)}: variant minus baseline"


def _legend(axes: Axes) -> None:
    axes.legend(
        loc="lower right", bbox_to_anchor=(1, 0.97), ncols=2, handletextpad=0.3, columnspacing=1
    )


@rc_context(STYLE)
def examples(rows: Sequence[Example]) -> bytes:
    """One picture for all of them, since each set of axes costs more than its pixels."""
    palette = (255 * colormaps["tab10"](np.arange(256) % 10)[:, :3]).astype(np.uint8)
    palette[0], palette[255] = 40, 255
    side = max(max(row.truth.shape) for row in rows)
    pitch = side + max(side // 16, 1)
    canvas = np.full((pitch * len(rows), pitch * 5, 3), 255, np.uint8)
    for place, row in enumerate(rows):
        image = np.broadcast_to(row.image.transpose(1, 2, 0), (*row.truth.shape, 3))
        faded = np.broadcast_to(170 + image.mean(2, keepdims=True) / 4, image.shape)
        disagree = np.where((row.baseline != row.variant)[..., None], (200, 0, 0), faded)
        tiles = (image, palette[row.truth], palette[row.baseline], palette[row.variant], disagree)
        for column, tile in enumerate(tiles):
            canvas[place * pitch :, column * pitch :][: tile.shape[0], : tile.shape[1]] = tile
    height = 0.3 + 1.5 * len(rows)
    figure = Figure((7.5, height))
    axes = figure.add_axes((0, 0, 1, 1 - 0.3 / height))
    axes.imshow(canvas, interpolation="nearest")
    axes.set_axis_off()
    for column, name in enumerate(("image", "truth", "baseline", "variant", "where they disagree")):
        axes.text(column * pitch + side / 2, -0.05 * side, name, ha="center")
    return png(figure)


@rc_context(STYLE)
def error(diff: Difference) -> bytes | None:
    """A slice of the difference where it begins, and how it grows from layer to layer."""
    if not (diff.picture or diff.layers):
        return None
    figure = Figure((WIDTH_INCHES, 3.0))
    if picture := diff.picture:
        axes = figure.add_axes((0.05, 0.1, 0.38, 0.78))
        values = np.array(picture["values"], float)
        limit = np.nanmax(np.abs(values), initial=0) or 1
        shown = axes.imshow(
            values, cmap="RdBu_r", vmin=-limit, vmax=limit, aspect="auto", interpolation="nearest"
        )
        figure.colorbar(shown, format="%.1e")
        axes.set_title(f"Variant minus baseline: {picture['of']}")
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_locator(MaxNLocator(5, integer=True))
    if len(diff.layers) > 1 or not picture:
        _growth(figure.add_axes((0.58, 0.17, 0.4, 0.71)), diff.layers)
    return png(figure)


@rc_context(STYLE)
def by_layer(layers: Sequence[Layer]) -> bytes | None:
    differing = list(dropwhile(lambda layer: layer.relative == 0, layers))
    if len(differing) < 2:
        return None
    figure = Figure((WIDTH_INCHES, 2.8), layout="constrained")
    _growth(figure.add_subplot(), differing)
    return png(figure)


def _growth(axes: Axes, layers: Sequence[Layer]) -> None:
    numbers = np.arange(1, len(layers) + 1)
    errors = np.log10([layer.relative or np.nan for layer in layers])
    axes.plot(numbers, errors, "o-", ms=3, color=VARIANT)
    lost = numbers[[layer.relative is None for layer in layers]]
    if len(lost):
        top = axes.get_xaxis_transform()
        axes.plot(lost, np.full(len(lost), 0.96), "x", transform=top, label="not finite")
        axes.legend(loc="lower right")
    # A step up from rounding is always steep, and is not the one to look at if a larger follows.
    floor = max(np.nanmax(errors, initial=-7) - 3, -7)
    jumps = np.diff(np.fmax(errors, floor), prepend=floor)
    where = layers[lost[0] - 1 if len(lost) else int(jumps.argmax())].name
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.set(
        title=f"Largest jump: {where if len(where) < 36 else '...' + where[-33:]}",
        xlabel="layer, from the first that differs",
        ylabel="log10 of the relative error",
    )


def png(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=130, metadata={"Software": None})
    return buffer.getvalue()

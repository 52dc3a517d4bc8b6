"""The rule over test items, applied to one test set, with the figures beside its verdict."""

from dataclasses import replace

import numpy as np
from scipy import special
from tqdm import tqdm

from ..errors import InputError
from ..tensors.distances import finite
from . import items, rule
from .comparison import ArmSummary, Comparison, ItemChanges, Labels, Verdict, ordered
from .design import Design
from .items import ItemEstimate
from .rows import Flags, Floats
from .warnings import warnings_for


def judge_items(baseline: Floats, variant: Floats, design: Design, labels: Labels) -> Comparison:
    """The arms have the same items in the same order, with a row an item for a `statistic`."""
    failed = [(~np.isfinite(arm)).sum(tuple(range(1, arm.ndim))) > 0 for arm in (baseline, variant)]
    [fails_more], [pvalue] = rule.more_failures(failed[0][None], failed[1][None], paired=True)
    kept, weights = ~(failed[0] | failed[1]), _checked(design.weights, len(baseline))
    if weights is not None:
        kept &= weights > 0
        weights = weights[kept]
    old, new, count = baseline[kept], variant[kept], int(kept.sum())
    arms = [
        _summary(arm, bad, kept, design)
        for arm, bad in zip((baseline, variant), failed, strict=True)
    ]
    guards = {
        "few_seeds": count < 2,
        "fails_more": fails_more,
        "fails_beyond_noise": fails_more and pvalue <= design.level,
    }
    comparison = Comparison.undecided(design, labels, "sign-flip interval", count, arms)
    comparison = replace(comparison, items=ItemChanges(changed=int((old != new).any())))
    if count > 1:
        method, found, changes = _estimate(old, new, weights, design)
        decision = items.decide_items(found, design.margin)
        whole = not (design.missing_runs or (failed[1] & ~failed[0]).any())
        harmless = whole and not design.doubt
        verdict = Verdict.first_of(
            decision.worse[0], decision.better[0] and whole, decision.equivalent[0] and harmless
        )
        undecided = verdict is Verdict.INCONCLUSIVE and harmless
        guards |= {
            "few_changed": changes.lost is None and not design.statistic and found.jump[0] > 0,
            "exact_test": not found.test_agrees[0] and found.low[0] * found.high[0] > 0,
        }
        comparison = replace(
            comparison,
            verdict=verdict,
            beyond_noise=bool(decision.beyond_noise[0]),
            not_worse=bool(decision.not_worse[0] and harmless),
            gap=finite(design.sign * found.gap[0]),
            interval=ordered(design.sign * found.low[0], design.sign * found.high[0]),
            margin_interval=ordered(*(design.sign * end[0] for end in found.widest)),
            pvalue=finite(found.pvalue[0]),
            method=method,
            identical=not changes.changed,
            items=changes,
            seeds_needed=_items_needed(found, count, design) if undecided else None,
        )
    comparison = replace(
        comparison,
        verdict=Verdict.WORSE if guards["fails_beyond_noise"] else comparison.verdict,
        guards=tuple(guard for guard, acts in guards.items() if acts),
    )
    return replace(comparison, warnings=warnings_for(comparison, design, old, new))


def _estimate(
    old: Floats, new: Floats, weights: Floats | None, design: Design
) -> tuple[str, ItemEstimate, ItemChanges]:
    if statistic := design.statistic:
        with tqdm(desc="Resampling the items", delay=2, mininterval=2, leave=False) as progress:

            def signed(rows: Floats) -> float:
                progress.update()
                return design.sign * float(statistic(rows))

            found = items.statistic_of_items(old, new, signed, design.level)
        if not np.isfinite(found.low + found.high).all():
            raise InputError(
                "The statistic is not finite on these items, or on a resample of them. Make it "
                "give a number for any set of rows, such as one that lacks a class."
            )
        return "paired bootstrap", found, ItemChanges(int(found.changed[0]))
    equal_weights = weights is None or not np.ptp(weights)
    if equal_weights and all(((arm == 0) | (arm == 1)).all() for arm in (old, new)):
        lost, gained = (int((design.sign * side * (new - old) > 0).sum()) for side in (-1, 1))
        counts = np.array([[lost], [gained], [len(old)]])
        found = items.right_or_wrong(counts[0], counts[1], counts[2], design.level)
        return "Tango score interval", found, ItemChanges(lost + gained, lost, gained)
    found = items.mean_of_items(
        design.sign * old[None],
        design.sign * new[None],
        design.level,
        None if weights is None else weights[None],
    )
    method = "sign-flip interval" if equal_weights else "weighted sign-flip interval"
    return method, found, ItemChanges(int(found.changed[0]))


def _checked(weights: Floats | None, count: int) -> Floats | None:
    if weights is not None and len(weights) != count:
        raise InputError(f"There are {len(weights)} weights for {count} items.")
    if weights is not None and not (
        np.isfinite(weights).all() and weights.min() >= 0 < weights.max()
    ):
        raise InputError("Each item's weight must be a number, 0 or more, and not all may be 0.")
    return weights


def _summary(scores: Floats, failed: Flags, kept: Flags, design: Design) -> ArmSummary:
    """The mean is the score on the items that the gap rests on, or else on the arm's own."""
    used = kept if kept.any() else ~failed
    summary = ArmSummary(len(scores), None, None, int(failed.sum()), 0)
    if not used.any():
        return summary
    if design.statistic:
        return replace(summary, mean=finite(design.statistic(scores[used])))
    weights = design.weights[used] if design.weights is not None and kept.any() else None
    mean = finite(np.average(scores[used], weights=weights))
    return replace(summary, mean=mean, sd=ArmSummary.of(scores[used]).sd)


def _items_needed(found: ItemEstimate, count: int, design: Design) -> int | None:
    """The items that would decide it four times in five, were the estimates true."""
    sizes = np.unique(np.r_[count + 1 : count + 5000, np.geomspace(count + 1, 1e10, 2000).round()])
    gap, error = abs(found.gap[0]), found.standard_error[0] * np.sqrt(count / sizes)
    half = -special.ndtri(design.level / 2) * error
    if found.changed[0] or found.jump[0] != 1 / count:
        half = items.widened(half, found.jump[0] * count / sizes, design.level)
    else:  # Tango's interval with no change
        half = 1 / (1 + sizes / special.ndtri(design.level / 2) ** 2)
    reach = half + special.ndtri(0.8) * error
    enough = sizes[(reach < gap) | (gap + reach < (design.margin or 0))]
    return int(enough[0]) if len(enough) else None

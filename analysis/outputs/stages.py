"""Telling whether a deployed script parts at its inputs, in its model, or only after that."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from ..errors import percent
from ..numerics.steps import ShownItem, Stage, StepDifference
from ..tensors.distances import Array, finite, relative_error
from .changes import ROUNDING, Deployed, OutputChanges
from .model_pairs import ModelPair, shown
from .preparation import axis_orders, prepared_how, shown_pair
from .record import ON_THEIR_INPUTS, RUNTIME, RecordReader

_OF_PREDICTIONS = re.compile(r"acc(?!.*(?:5|10))|top.?1(?!\d)|f1|error.?rate", re.I)
"""The names of scores that depend on each item's largest output alone."""


def with_stages(
    found: OutputChanges,
    each: Sequence[OutputChanges],
    pairs: Sequence[ModelPair],
    olds: Sequence[RecordReader],
    news: Sequence[RecordReader],
) -> OutputChanges:
    """`each` has the changes of every pair of models. The first that differs counts."""
    theirs, own = (
        next(filter(None, (r.fact(RUNTIME, None) for r in arm)), None) for arm in (olds, news)
    )
    runtime, file = own or theirs or ("PyTorch", None)
    deployed = Deployed(runtime, file=file if not theirs and str(file).endswith(".onnx") else None)
    apart = [
        (p, one)
        for p in pairs
        for one in each
        if one.models[0] == shown(p.baseline) and not one.agree
    ]
    if not apart:
        return replace(found, deployed=replace(deployed, same_items=True))
    pair, changes = apart[0]
    old, new = (
        max(arm, key=lambda r: len(r.items(name)))
        for arm, name in ((olds, pair.baseline), (news, pair.variant))
    )
    inputs = _other_inputs(old, new, pair) if changes.by_order or changes.unmatched else None
    if inputs is None:
        size = None if changes.broken or not changes.error else finite(changes.error.relative)
        off = (
            "are not finite or have another shape" if size is None else f"differ by {percent(size)}"
        )
        if size is not None and size <= ROUNDING and changes.worst_channel:
            off = f"differ by up to {percent(changes.worst_channel)} in one column or channel"
        name = shown(pair.variant)
        cause = f"The model differs: the inputs are the same, and the outputs of {name} {off}."
        given = old.summaries(pair.baseline), new.summaries(pair.variant)
        if more := [own for own in given[1] if own not in paired_inputs(*given)]:
            cause = (
                f"The outputs of {name} {off}. Either the model differs, or it is misled by "
                f"{more[0]}, which only the variant gives it. Its other inputs are the same."
            )
        difference = StepDifference(
            0, Stage.FORWARD, shown(pair.variant), size, cause + _is_squashed(old, new, pair)
        )
        return replace(
            found, deployed=replace(deployed, differences=(difference,), same_items=True)
        )
    difference, same_items, pictures = inputs
    differences = _on_the_same_inputs(
        difference, shown(pair.variant), new.fact(f"{ON_THEIR_INPUTS} {pair.variant}", None)
    )
    return replace(
        found,
        deployed=replace(deployed, differences=differences, same_items=same_items, shown=pictures),
    )


def with_scores(
    found: OutputChanges, metric: str, old: float | None, new: float | None, unit: float
) -> OutputChanges:
    """If the score moved by more than the outputs explain. `unit` is that of its last digit."""
    if not (found.deployed and found.error) or found.unseen or old is None or new is None:
        return found
    share = max(found.changed, found.may_have_changed) / (found.predictions or 1)
    reach = (2 if re.search("acc", metric, re.I) else 10) * share * (100 if abs(old) > 1 else 1)
    unexplained, scores = (
        abs(new - old) - 1.01 * unit - reach,
        f"the score is {new:g} against the baseline's {old:g}",
    )
    if found.agree and unexplained > 10 * max(found.error.relative, 1e-6) * abs(old):
        cause = (
            f"Only what follows the model differs: its outputs agree to {found.error.relative:.1g} "
            f"on all {found.items:,} items, and {scores}."
        )
    elif (
        found.is_one_class
        and found.share_at_most is not None
        and _OF_PREDICTIONS.search(metric)
        and unexplained > 1e-6
    ):
        cause = (
            f"What follows the model differs: the largest output changed on only {found.changed:,} "
            f"of {found.items:,} items, and {scores}."
        )
    else:
        return found
    cause += " Look at the code that turns outputs into the score, and at its labels."
    difference = StepDifference(0, Stage.EVALUATION, None, abs(new - old) / abs(old or new), cause)
    return replace(
        found,
        deployed=replace(found.deployed, differences=(*found.deployed.differences, difference)),
        unseen=("the predictions that the variant's code makes from those outputs",),
    )


def paired_inputs(old: Mapping[str, Array], new: Mapping[str, Array]) -> dict[str, str]:
    """The baseline's name for each of the variant's inputs that has one: by name, or in order."""
    same = {name: name for name in new if name in old}
    return same | dict(
        zip([n for n in new if n not in same], [n for n in old if n not in same], strict=False)
    )


def _other_inputs(
    old: RecordReader, new: RecordReader, pair: ModelPair
) -> tuple[StepDifference, bool, tuple[ShownItem, ShownItem] | None] | None:
    """With whether they are the same items, and the first to differ. None if they do not."""
    summaries = old.summaries(pair.baseline), new.summaries(pair.variant)
    olds, news = old.first_inputs(pair.baseline), new.first_inputs(pair.variant)
    counts = len(old.items(pair.baseline)), len(new.items(pair.variant))
    for name, theirs in paired_inputs(*summaries).items():
        one, other = summaries[0][theirs], summaries[1][name]
        sizes = one[: len(other), 0], other[: len(one), 0]
        one, other = one[: len(other), 1:], other[: len(one), 1:]
        differs = np.linalg.norm(other - one, axis=1) > ROUNDING * np.linalg.norm(one, axis=1)
        kept = [
            (a[theirs], b[name])
            for a, b in zip(olds, news, strict=False)
            if theirs in a and name in b
        ]
        for number, (a, b) in enumerate(kept[: len(differs)]):
            differs[number] = not any(relative_error(x, b) <= ROUNDING for x in _laid_out(a, b))
        if kept and kept[0][0].shape != kept[0][1].shape and not differs[: len(kept)].any():
            differs[:] = ~np.isclose(
                one[:, :2], other[:, :2], ROUNDING, ROUNDING * one[:, 1:2]
            ).all(1)
        if not (differs := differs | (sizes[0] != sizes[1])).any():
            continue
        first = int(differs.argmax())
        where = (
            "from the first item on"
            if differs.all()
            else f"on {differs.sum():,} of {len(differs):,} items, first on item {first}"
        )
        how, size = _how([both for both, bad in zip(kept, differs, strict=False) if bad])
        why = "They may be other items, or come in another order." if first < len(kept) else ""
        masks = [n for own in summaries for n in own if n.endswith("mask") and n != name]
        if masks and sizes[0][first] != sizes[1][first]:  # items are kept without their padding
            name = f"{name} or {masks[-1]}"
            before, after = (int(own[first]) for own in sizes)
            how = f"that item has {after} tokens that are not masked, and the baseline's {before}"
        cause = f"The inputs differ {where}" + (
            f": in {name}, {how}." if how else f", in {name}. {why}"
        )
        pictures = shown_pair(*kept[first]) if first < len(kept) else None
        is_same = bool(how and sizes[0][first] == sizes[1][first]) and counts[0] == counts[1]
        return StepDifference(0, Stage.BATCH, name, size, cause.strip()), is_same, pictures
    if counts[0] == counts[1]:
        return None
    cause = (
        f"The inputs differ: the variant has {counts[1]:,} items, and the baseline {counts[0]:,}."
    )
    return StepDifference(0, Stage.BATCH, None, None, cause), False, None


def _laid_out(old: Array, new: Array) -> list[Array]:
    """A file may take its channels last, and that alone is no difference."""
    if old.shape == new.shape:
        return [old]
    return [
        old[None].transpose(order)[0] for order in axis_orders((1, *old.shape), (1, *new.shape))
    ][:1]


def _how(pairs: Sequence[tuple[Array, Array]]) -> tuple[str | None, float | None]:
    if not pairs:
        return None, None
    shapes = [x.shape for x in pairs[0]]
    if not _laid_out(*pairs[0]):
        return f"an item has the shape {shapes[1]}, and the baseline's {shapes[0]}", None
    alike = [both for both in pairs if [x.shape for x in both] == shapes]
    old, new = (np.stack(side) for side in zip(*alike, strict=True))
    size = relative_error(np.stack([_laid_out(a, b)[0] for a, b in alike]), new)
    otherwise = f"the values differ by {percent(size)} in no simple way"
    otherwise += ", as with another resize, crop or decoder" if old.ndim > 3 else ""
    return prepared_how(old, new, otherwise), finite(size)


def _on_the_same_inputs(
    first: StepDifference, model: str, tried: tuple[int, float | None, bool] | None
) -> tuple[StepDifference, ...]:
    """`tried` has the items on which the file ran, its error, and whether that is rounding."""
    if tried is None:
        unknown = " The model was not run on the baseline's inputs, so it may differ too."
        return (replace(first, cause=first.cause + unknown),)
    items, error, agrees = tried
    opening = f"On the baseline's inputs for {items} items, {model}"
    if agrees:
        return (replace(first, cause=f"{first.cause} {opening} agrees to {error:.1g}."),)
    off = (
        "gives outputs that are not finite or of another shape"
        if error is None
        else f"is off by {percent(error)}"
    )
    cause = f"The model differs too, unless the file prepares its own inputs. {opening} {off}."
    return first, StepDifference(0, Stage.FORWARD, model, error, cause)


@np.errstate(all="ignore")
def _is_squashed(old: RecordReader, new: RecordReader, pair: ModelPair) -> str:
    """A sentence, if one arm's model only ends with a softmax or a sigmoid."""
    if not pair.same_count:
        return ""
    items = (
        record.outputs(*record.items(name)[0])
        for record, name in ((old, pair.baseline), (new, pair.variant))
    )
    one, other = (np.asarray(next(iter(own.values())).values, float).squeeze() for own in items)
    for arm, logits, squashed in (
        (("variant", one, other), ("baseline", other, one)) if one.ndim else ()
    ):
        powers = np.exp(logits - logits.max(-1, keepdims=True))
        forms = {
            "softmax": powers / powers.sum(-1, keepdims=True),
            "sigmoid": 1 / (1 + np.exp(-logits)),
        }
        for name in (name for name, x in forms.items() if relative_error(x, squashed) <= ROUNDING):
            return f" The {arm}'s ends with a {name} that the other lacks."
    return ""

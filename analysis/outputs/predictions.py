"""Which prediction, if any, an output stands for."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from ..tensors.distances import Array

_SCORES = re.compile(r"logit|prob", re.I)
_FEATURES = re.compile(r"hidden|embed|feat|pool|latent|attention|box|coord|recon|sample", re.I)


@dataclass(frozen=True)
class Predictor:
    kind: Literal["largest", "threshold", "value", "none", "outside", "other"] = "none"
    """The last two only say what code did: it took the output outside torch, or it predicted from
    a part or an average of such outputs."""
    axis: int = -1
    """That of the classes, in one item's output."""
    threshold: float = 0.0
    chosen: bool = field(default=False, compare=False)
    """The code was seen to predict so. A softmax or a loss shows only the axis."""

    def positions(self, outputs: Array) -> Array:
        """From (items, ...) to (items, positions, classes)."""
        if self.kind != "largest":
            return outputs.reshape(len(outputs), -1, 1)
        moved = np.moveaxis(outputs, self.axis + (self.axis >= 0), -1)
        return moved.reshape(len(outputs), -1, moved.shape[-1])

    def __call__(self, positions: Array) -> Array | None:
        if self.kind == "none":
            return None
        if self.kind == "largest":
            classes: Array = positions.argmax(-1)
            return classes.astype(np.min_scalar_type(positions.shape[-1]))
        return positions[..., 0] > self.threshold if self.kind == "threshold" else positions[..., 0]


def by_form(name: str, item: Array) -> Predictor:
    """Classes come first in an image's output, and last in any other."""
    if item.dtype.kind != "f":
        return Predictor("value")
    axis = 0 if item.ndim > 2 else -1
    has_classes = item.ndim > 0 and item.shape[axis] > 1
    features = _FEATURES.search(name) and not is_named_scores(name)
    return Predictor("largest", axis) if has_classes and not features else Predictor()


def is_named_scores(name: str) -> bool:
    return bool(_SCORES.search(name))


def predictors(
    items: Mapping[str, Array], used: Mapping[str, Predictor], class_axis: int | str | None = None
) -> tuple[dict[str, Predictor], bool]:
    """One for each output of a model, given an item of each; and whether that is only assumed.

    `used` has what the code was seen to do with them. `class_axis` is the user's word, and counts
    the batch's axis too.
    """
    forms = {name: by_form(name, item) for name, item in items.items()}
    nothing = dict.fromkeys(items, Predictor())
    named = {n: form for n, form in forms.items() if is_named_scores(n) and form.kind != "none"}
    if class_axis == "none" or not items:
        return nothing, False
    if isinstance(class_axis, int):
        axis = class_axis - (class_axis > 0)
        fit = [n for n in named or list(items)[:1] if -items[n].ndim <= axis < items[n].ndim]
        return nothing | dict.fromkeys(fit, Predictor("largest", axis)), False
    uses = {name: used[name] for name in items if name in used}
    if any(use.kind == "other" for use in uses.values()):
        return nothing, False
    seen = {name: use for name, use in uses.items() if use.kind in ("largest", "threshold")}
    if seen or named:
        return nothing | named | seen, False
    outside = [name for name, use in uses.items() if use.kind == "outside"]
    first = next(iter(outside or items))
    if len(outside) > 1 or (first in uses and not outside):
        return nothing, False
    return nothing | {first: forms[first]}, True

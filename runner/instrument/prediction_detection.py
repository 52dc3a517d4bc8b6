"""What the code does with its models' first outputs, which shows what they predict.

It also shows which calls only warmed the model up: nothing used their outputs.
"""

import math
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from runner.analysis.outputs.predictions import Predictor
from runner.analysis.tensors.walking import tensors_in
from runner.instrument.op_watcher import OpWatcher

_LEAST_CALLS, _MOST_CALLS, _MOST_OPS = 8, 20_000, 20_000
_CLASS_AXIS_AT = {
    "argmax": 1, "max": 1, "softmax": 1, "log_softmax": 1, "argsort": 1, "sort": 1, "topk": 2,
}  # fmt: skip
_CLASS_LOSSES = {"cross_entropy", "nll_loss"}
_COMPARISONS = {"gt", "ge", "lt", "le", "greater", "less"}
_OF_FEATURES = {
    "matmul", "mm", "linear", "einsum", "normalize", "norm", "cosine_similarity", "cdist", "sub",
    "rsub", "mse_loss", "l1_loss",
}  # fmt: skip
_SAME_SCORES = {
    "cat", "clone", "concat", "contiguous", "cpu", "detach", "double", "flatten", "float",
    "getitem", "interpolate", "movedim", "permute", "reshape", "sigmoid", "squeeze", "stack", "to",
    "transpose", "unsqueeze", "view", "half", "type", "cuda", "vstack", "concatenate",
}  # fmt: skip
_SUMS, _MEANS = {"add", "iadd", "radd"}, {"mean", "sum"}
_SCALINGS = {"div", "idiv", "mul", "rmul", "truediv", "itruediv"}
_STILL_SCORES = {*_SAME_SCORES, *_SUMS, *_MEANS, *_SCALINGS, "get", "softmax", "log_softmax"}
_FIRMNESS = {"outside": 1, "none": 2, "threshold": 3, "largest": 3, "other": 4}
_ONLY_LOOKS = {"get", "size", "dim", "numel", "len"}


@dataclass(frozen=True)
class _Origin:
    tensor: "weakref.ref[Tensor]"
    call: int
    model: str
    name: str
    shape: tuple[int, ...]
    squashed: bool = False
    """It has been through a sigmoid."""
    altered: bool = False
    """Its values are no longer the output's own, though their order is."""
    averaged: bool = False
    """Over several calls or rows, as over the views of one image."""
    lost: bool = False
    """It was computed from the output, in a way that may change the order of the classes."""


class PredictionDetector:
    """Listens to the ops between the calls of models."""

    def __init__(self, ops: OpWatcher, on_news: Callable[[], None] = lambda: None) -> None:
        self._watcher = ops
        self.found: dict[str, dict[str, Predictor]] = {}
        """By model, and by output."""
        self.warm_up: int | None = None
        """How many of the first calls were. None until an output has been used."""
        self._on_news = on_news
        self._origins: dict[int, _Origin] = {}
        self._watched: set[int] = set()
        """The calls with outputs. A dead output's entry in `_origins` may go to a new tensor."""
        self._calls, self._ops = Counter[str](), 0

    def before_model(self, inputs: Any) -> None:
        self._watcher.listen(self._see, on=False)
        origins = self._origins_of(tensors_in(inputs))
        self._note_first_use(origins)
        for origin in origins:
            self._note(origin, Predictor())

    def after_model(self, call: int, model: str, outputs: Mapping[str, Tensor]) -> None:
        is_main = threading.current_thread() is threading.main_thread()
        self._calls[model] += 1
        uses = self.found.get(model, {}).values()
        is_settled = any(use.chosen or use.kind in ("none", "other") for use in uses)
        if self._calls[model] > (_LEAST_CALLS if is_settled else _MOST_CALLS) or not is_main:
            return
        for name, x in outputs.items():
            self._origins[id(x)] = _Origin(weakref.ref(x), call, model, name, tuple(x.shape))
            self._watched.add(call)
        self._ops = 0
        self._watcher.listen(self._see)

    def _see(self, func: Any, args: Any, kwargs: Any, result: Any) -> None:
        self._ops += 1
        if self._ops > _MOST_OPS:
            return
        op = getattr(func, "__name__", "").strip("_")
        origins = self._origins_of(tensors_in((args, kwargs)))
        if origins and (op not in _ONLY_LOOKS or isinstance(result, Tensor)):
            self._note_first_use(origins)
            origin = origins[-1] if op == "cat" else origins[0]
            if use := None if origin.lost else _use(op, origin, args, kwargs):
                self._note(origin, use)
            made = args[0] if op == "setitem" else result
            if isinstance(made, Tensor) and made.is_floating_point():
                given = [x for x in tensors_in((args, kwargs)) if x.numel() > 1]
                is_mixed = op in _SUMS | _SCALINGS and len(self._origins_of(given)) < len(given)
                lost = is_mixed or op not in _STILL_SCORES
                self._origins[id(made)] = _following(op, origins, made, lost=lost)

    def _note(self, origin: _Origin, use: Predictor) -> None:
        known = self.found.setdefault(origin.model, {})
        if origin.name not in known or _firmness(use) > _firmness(known[origin.name]):
            known[origin.name] = use
            self._on_news()

    def _origins_of(self, values: Iterable[Any]) -> list[_Origin]:
        found = ((self._origins.get(id(value)), value) for value in values)
        return [origin for origin, value in found if origin and origin.tensor() is value]

    def _note_first_use(self, origins: list[_Origin]) -> None:
        if origins and self.warm_up is None:
            first, everything = min(one.call for one in origins), self._origins.values()
            # Outputs that are gathered in a list are still alive. Of a warm-up's, the last may be.
            alive = {
                one.call for one in everything if one.call < first and one.tensor() is not None
            }
            watched = self._watched.issuperset(range(first))
            self.warm_up = first if watched and len(alive) <= 1 else 0
            self._on_news()


def _firmness(use: Predictor) -> tuple[int, bool]:
    return _FIRMNESS[use.kind], use.chosen


def _following(op: str, origins: list[_Origin], result: Tensor, *, lost: bool) -> _Origin:
    origin = origins[-1] if op == "cat" else origins[0]
    several = op in _SUMS and len({one.call for one in origins}) > 1
    return replace(
        origin,
        tensor=weakref.ref(result),
        lost=lost or any(one.lost for one in origins),
        squashed=origin.squashed or op == "sigmoid",
        altered=origin.altered or op not in (*_SAME_SCORES, "get"),
        averaged=several or op in _MEANS or any(one.averaged for one in origins),
    )


def _use(op: str, origin: _Origin, args: Any, kwargs: Any) -> Predictor | None:
    scores = origin.tensor()
    if op in ("numpy", "tolist", "array") and scores is not None and scores.ndim:
        return Predictor() if origin.squashed else Predictor("outside")
    if op in _OF_FEATURES:
        return Predictor()
    if scores is None or not (args and args[0] is scores and scores.ndim and origin.shape):
        return None
    if op in _CLASS_LOSSES:
        return _largest(origin, scores, min(1, scores.ndim - 1))
    if op in _CLASS_AXIS_AT:
        given = args[_CLASS_AXIS_AT[op] :][:1]
        axis = given[0] if given else kwargs.get("dim", kwargs.get("axis"))
        axis = -1 if axis is None and op in ("topk", "sort", "argsort", "argmax") else axis
        if not isinstance(axis, int):
            return None
        found = None if origin.averaged else _largest(origin, scores, axis)
        chooses = op in ("argmax", "max", "topk") and scores.ndim > 1
        if found:
            return replace(found, chosen="softmax" not in op)
        return Predictor("other") if chooses else None
    level = 0.5 if op == "round" and origin.squashed else None
    if op in _COMPARISONS and isinstance(args[-1], int | float):
        level = args[-1]
    if level is None or origin.altered or scores.numel() % math.prod(origin.shape[1:]):
        return None
    if origin.squashed and not 0 < level < 1:
        return None
    level = math.log(level / (1 - level)) if origin.squashed else level
    return Predictor("threshold", threshold=level, chosen=True)


def _largest(origin: _Origin, scores: Tensor, axis: int) -> Predictor | None:
    """The output may have been reshaped, so its axis is known by its size."""
    size, item = scores.shape[axis], origin.shape[1:]
    if not item:
        return None
    own = [axis % scores.ndim - 1] if tuple(scores.shape[1:]) == item else []
    axes = [a for a in own or (len(item) - 1, 0) if a >= 0 and item[a] == size > 1]
    return Predictor("largest", axes[0] if axes[0] < len(item) - 1 else -1) if axes else None

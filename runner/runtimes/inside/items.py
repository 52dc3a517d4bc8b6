"""Calls of a model with PyTorch's outputs, against which any other outputs are measured."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from runner.analysis.outputs.batches import split
from runner.analysis.outputs.predictions import Predictor, predictors
from runner.analysis.outputs.torch_calls import as_arrays, inputs_of
from runner.analysis.tensors.channels import Error, error_of
from runner.analysis.tensors.distances import Array
from runner.analysis.tensors.walking import tensors_by_name
from runner.runtimes.exporting import TorchCall


@dataclass(frozen=True)
class OutputsError:
    error: Error
    output: str
    """The one that differs most."""
    by_item: list[list[float]]
    """By call."""
    changed: float | None = None
    """The share of the predictions."""
    likely_changed: float | None = None
    """That, or the share that errors of this size would change by chance, if that is larger."""

    @property
    def size(self) -> float:
        return self.error.size


class Items:
    def __init__(self, calls: Sequence[TorchCall], class_axis: int | str | None = None) -> None:
        self.calls, self._class_axis = calls, class_axis
        self._inputs = [inputs_of(call.model, call.args, call.kwargs) for call in calls]
        self.expected = [as_arrays(tensors_by_name(call.result(), "output")) for call in calls]
        self._items = [split(*one).outputs for one in zip(self._inputs, self.expected, strict=True)]
        self.count = sum(map(len, self._items))

    def compare(self, outputs: Sequence[Mapping[str, Any]]) -> OutputsError:
        """Padding is left out."""
        groups = defaultdict[tuple[str, tuple[int, ...]], list[tuple[Array, Array]]](list)
        by_item, is_whole = [], True
        for inputs, expected, olds, own in zip(
            self._inputs, self.expected, self._items, outputs, strict=True
        ):
            own = as_arrays({name: torch.as_tensor(x) for name, x in own.items()})
            if any(x.shape != expected[name].shape for name, x in own.items()):
                by_item.append([math.inf] * len(olds))
                is_whole = False
                continue
            by_item.append([0.0] * len(olds))
            for number, (old, new) in enumerate(
                zip(olds, split(inputs, expected | own).outputs, strict=True)
            ):
                for name in old.keys() & own.keys():
                    is_by_token = old[name].ndim == 2 and inputs.tokens is not None
                    one, other = (x[name] if is_by_token else x[name][None] for x in (old, new))
                    groups[name, one.shape[1:]].append((one, other))
                    by_item[-1][number] = max(by_item[-1][number], error_of(one, other).overall)
        if not (is_whole and groups):
            return OutputsError(Error(math.inf), "", by_item)
        joined = [
            (n, np.concatenate([x for x, _ in pairs]), np.concatenate([x for _, x in pairs]))
            for (n, _), pairs in groups.items()
        ]
        error, name = max(
            ((error_of(old, new), n) for n, old, new in joined), key=lambda e: e[0].size
        )
        chosen, assumed = predictors({n: old[0] for n, old, _ in joined}, {}, self._class_axis)
        counts = [
            _changed(chosen[n], old, new) for n, old, new in joined if chosen[n].kind == "largest"
        ]
        if not counts or (assumed and error.confined_to):
            return OutputsError(error, name, by_item)
        changed, by_chance, total = np.sum(counts, 0).tolist()
        return OutputsError(error, name, by_item, changed / total, max(changed, by_chance) / total)

    def worst(self, number: int, errors: Sequence[float], count: int) -> "Items":
        """So many of the items of that call, by their errors."""
        call = self.calls[number]
        if len(errors) > 1 or all(x.shape[:1] == (1,) for x in call.inputs.values()):
            rows = np.resize(np.argsort(np.negative(errors), kind="stable"), count).tolist()
            call = call.on(
                x[rows] if x.shape[:1] == (len(errors),) else x for x in call.inputs.values()
            )
        return Items([call], self._class_axis)


@np.errstate(all="ignore")
def _changed(predictor: Predictor, old: Array, new: Array) -> tuple[float, float, int]:
    """How many did; how many would on average, given their margins; and how many there are."""
    old, new = (
        predictor.positions(x).reshape(-1, predictor.positions(x).shape[-1]) for x in (old, new)
    )
    changed = float((old.argmax(1) != new.argmax(1)).sum())
    if old.shape[1] < 2:
        return changed, 0, len(old)
    best = np.argpartition(old, -2)[:, -2:]
    before, after = (np.diff(np.take_along_axis(x, best, 1))[:, 0] for x in (old, new))
    spread = np.sqrt(np.mean(np.square(after - before)))
    by_chance = torch.special.ndtr(torch.as_tensor(np.nan_to_num(-before / spread))).sum()
    return changed, float(by_chance) if spread else 0, len(old)

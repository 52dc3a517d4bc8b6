"""Collecting real test items for `blame` and `port`: the model's calls after any warm-up."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_leaves

from runner.analysis.outputs.batches import outputs_of
from runner.instrument.model_calls import ModelCall, Wanted
from runner.instrument.observers.prediction_detection import Uses

_LONGEST_WARM_UP, _LEAST_CALLS = 64, 8


class Capture:
    def __init__(self, wanted: Wanted) -> None:
        self._wanted, self._batches, self._uses = wanted.items, wanted.batches, Uses()
        self._calls: list[tuple[ModelCall, int]] = []

    @property
    def calls(self) -> list[ModelCall]:
        self._uses.stop()
        return self._enough()[0]

    def is_full(self, inputs: Any) -> bool:
        """Call it before each call of a model."""
        self._uses.before_model(inputs)
        known = self._uses.warm_up is not None or len(self._calls) >= _LONGEST_WARM_UP
        return known and self._enough()[1]

    def add(self, call: ModelCall, compute: Callable[[], Any]) -> Any:
        tensors = (x for x in tree_leaves(call.batch) if isinstance(x, Tensor) and x.ndim)
        self._calls.append((call, next(map(len, tensors), 1)))
        output = compute()
        self._uses.after_model(len(self._calls) - 1, "", outputs_of(output))
        return output

    def _enough(self) -> tuple[list[ModelCall], bool]:
        """The first calls that give some model the items that are wanted, and whether any do."""
        calls: list[ModelCall] = []
        counts: dict[object, int] = {}
        for call, items in self._calls[self._uses.warm_up or 0 :]:
            key = call.model, call.part, call.method
            has_items = counts.get(key, 0) >= self._wanted and len(calls) >= self._batches
            if has_items or len(calls) >= max(self._wanted, _LEAST_CALLS):
                return calls, True
            counts[key] = counts.get(key, 0) + items
            calls.append(call)
        has_plenty = len(counts) == 1 and max(counts.values()) >= 2 * self._wanted
        return calls, has_plenty and len(calls) >= self._batches

"""Captured calls of a model, run again under any rewrites and compared with the baseline's."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor, nn

from runner.analysis.errors import InputError, one_line
from runner.analysis.numerics.state import copy_values, seed_generators_in_use
from runner.analysis.outputs.batches import split
from runner.analysis.outputs.error_tally import Tally
from runner.analysis.outputs.predictions import Predictor, predictors
from runner.analysis.outputs.stored_output import StoredOutput
from runner.analysis.outputs.torch_calls import as_arrays, inputs_of, outputs_of
from runner.analysis.tensors.walking import leaves, map_tensors
from runner.inspection.rewritten import Rewritten
from runner.instrument.model_calls import ModelCall
from runner.rewriting.rewrite import Rewrite

_VALUES_AN_ITEM = 1 << 19


@dataclass
class ReplayResult:
    error: float = 0.0
    """Relative, of the output that differs most. Infinite if any is lost."""
    predictions_changed: float | None = None
    by_item: list[list[float]] = field(default_factory=list)
    """The largest error, by call."""
    fired: list[Counter[str]] = field(default_factory=list)
    """For each rewrite, its calls by place."""
    missed: list[str] = field(default_factory=list)
    raised: str | None = None


class Replay:
    """Captured calls with the baseline's outputs, to be run `under` other rewrites."""

    def __init__(self, calls: Sequence[ModelCall], baseline: Sequence[Rewrite]) -> None:
        self.calls, self._baseline = calls, baseline
        models = {call.model: Rewritten(call.model, baseline) for call in calls}
        self._expected = [_outputs(models[call.model], call) for call in calls]

    @property
    def items(self) -> int:
        counts = Counter[object]()
        for call, items in zip(self.calls, self._expected, strict=True):
            counts[call.model, call.part] += len(items)
        return max(counts.values())

    def under(self, rewrites: Sequence[Rewrite], *, predictions: bool = False) -> ReplayResult:
        """With the baseline's rewrites too."""
        models = dict.fromkeys(call.model for call in self.calls)
        rewritten = {model: Rewritten(model, [*self._baseline, *rewrites]) for model in models}
        found, tallies = ReplayResult(), dict[object, Tally]()
        for call, expected in zip(self.calls, self._expected, strict=True):
            try:
                outputs = _outputs(rewritten[call.model], call)
            except InputError:
                raise
            except Exception as error:
                outputs, found.raised = [], one_line(error)
            if len(outputs) != len(expected):
                found.error = math.inf
                found.by_item.append([math.inf] * len(expected))
                continue
            forms = {name: kept.form for name, kept in expected[0].items()}
            tally = Tally(predictors(forms, {})[0] if predictions else {})
            tally = tallies[call.model, call.part] = tallies.pop((call.model, call.part), tally)
            moves = tally.measure(list(zip(expected, outputs, strict=True)))
            for move in moves:
                tally.count("", move)
            found.by_item.append([math.inf if move.broken else move.largest for move in moves])
        for changes in (tally.changes() for tally in tallies.values()):
            errors = [error.relative for error in changes.by_output.values()]
            found.error = max(found.error, math.inf if changes.broken else 0, *errors)
            found.predictions_changed = changes.share_changed
        counts = defaultdict[int, Counter[str]](Counter)
        for model in rewritten.values():
            for number, swap in enumerate(model.swaps.all[len(self._baseline) :]):
                counts[number].update(+swap.fired)
        found.fired = list(counts.values())
        found.missed = [text for model in rewritten.values() for text in model.swaps.missed]
        return found

    def worst_part(self, whole: ReplayResult, rewrites: Sequence[Rewrite], items: int) -> "Replay":
        """The few items that moved most, if they show the error by themselves; else their call."""
        number = max(range(len(self.calls)), key=lambda n: max(whole.by_item[n]))
        call, errors = self.calls[number], whole.by_item[number]
        if len({(one.model, one.part, one.method) for one in self.calls}) > 1:
            firsts = {(one.model, one.part, one.method): one for one in reversed(self.calls)}
            firsts[call.model, call.part, call.method] = call
            return Replay(list(firsts.values()), self._baseline)
        rows = sorted(sorted(range(len(errors)), key=lambda n: -errors[n])[:items])
        if part := some_items(call, len(errors), rows, self._baseline):
            if part.under(rewrites).error >= whole.error / 2:
                return part
        return Replay([call], self._baseline)


def some_items(
    call: ModelCall, count: int, rows: Sequence[int], baseline: Sequence[Rewrite]
) -> Replay | None:
    """None if the call, of `count` items, cannot be cut down."""
    plain = all(not hasattr(x, "__dict__") or isinstance(x, Tensor) for x in leaves(call.batch))
    if not plain or call.training or len(rows) >= count:
        return None
    batch = map_tensors(lambda x: x[list(rows)] if x.shape[:1] == (count,) else x, call.batch)
    try:
        part = Replay([replace(call, batch=batch)], baseline)
    except Exception:
        return None
    return part if part.items == len(rows) else None


def _outputs(rewritten: Rewritten, call: ModelCall) -> list[dict[str, StoredOutput]]:
    module = rewritten.model.get_submodule(call.part)
    if module.training != call.training:
        module.train(call.training)
    args, kwargs = copy_values(call.batch)
    inputs = inputs_of(module, args, kwargs)
    device = next((weight.device.type for weight in module.parameters()), "cpu")
    seed_generators_in_use(0)
    casting = torch.autocast(device, call.autocast, enabled=call.autocast is not None)
    with torch.set_grad_enabled(call.gradients), casting, rewritten.swaps:
        returned = (getattr(module, call.method) if call.method else module)(*args, **kwargs)
    items = split(inputs, as_arrays(outputs_of(returned))).outputs
    chosen, _ = predictors(items[0], {})
    return [
        {
            n: StoredOutput(x.shape, x).at_most(_VALUES_AN_ITEM, chosen.get(n, Predictor()))
            for n, x in item.items()
        }
        for item in items
    ]


def lowest_precision(calls: Sequence[ModelCall]) -> float:
    """The relative size of one rounding."""
    weights: list[nn.Parameter] = [w for call in calls for w in call.model.parameters()]
    dtypes = {w.dtype for w in weights if w.is_floating_point()} | {c.autocast for c in calls}
    return max((torch.finfo(dtype).eps for dtype in dtypes if dtype), default=0)

"""`diff` for arms that are different programs, such as two revisions.

The baseline's process saves its weights, its batch and what it computes from them. The variant's
process computes the same from those, and compares.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor, nn

from runner.analysis.errors import InputError, listed, one_line
from runner.analysis.numerics import causes, evidence, layers, progress
from runner.analysis.numerics.call import Call
from runner.analysis.numerics.classification import (
    across_modes,
    leaving_no_trace,
    with_training_aside,
)
from runner.analysis.numerics.difference import (
    EQUAL,
    MODES,
    ROOT,
    Difference,
    Kind,
    Layer,
    after_comma,
)
from runner.analysis.numerics.observe import Copies, Observation, observe
from runner.analysis.numerics.pair import SAME_FUNCTION, Case, Observations, Pair
from runner.analysis.numerics.trace import Trace
from runner.analysis.tensors.distances import relative_error
from runner.analysis.tensors.matching import match_by_shape
from runner.analysis.tensors.values import dense
from runner.inspection.questions import DiffQuestion
from runner.inspection.rewritten import Rewritten
from runner.inspection.variant_diff import modes_for, on_rank_0, without_replays
from runner.instrument.model_calls import Sample
from runner.rewriting.rewrite import Rewrite

_MANY_WEIGHTS = 1 << 24
_INSIDE = "model."


@dataclass(frozen=True)
class _Pass:
    seen: Observation
    layers: layers.Activations


Passes = dict[tuple[str, bool], _Pass]
"""By the mode, and by whether it is in float64."""


@dataclass(frozen=True)
class _BaselineRecord:
    weights: dict[str, Tensor]
    call: Call
    passes: Passes
    ranks: int


class _RecordedCase(Case):
    """Nothing can be run again, so only what was recorded is known."""

    def __init__(self, call: Call, old: Sequence[_Pass], new: Sequence[_Pass]) -> None:
        super().__init__(Pair(abs, abs), call)
        both = (Observations(self.pair, a.seen, b.seen) for a, b in zip(old, new, strict=True))
        self.native, self.exact = both
        self._single = self.native

    def sensitivity(self, name: str) -> float:
        return 0.0


@leaving_no_trace()
def record(sample: Sample, question: DiffQuestion, path: Path) -> None:
    model = sample.baseline
    weights = {name: weight.detach() for name, weight in model.named_parameters()}
    few = sum(weight.numel() for weight in weights.values()) < _MANY_WEIGHTS
    call = Call.of(*sample.batch, state={})
    call = replace(call, autocast=sample.first.autocast, gradients="all" if few else "some")
    passes = _passes(model, question.baseline, call)
    torch.save(_BaselineRecord(weights, call, passes, sample.ranks), path)


@leaving_no_trace()
def against(sample: Sample, question: DiffQuestion, path: Path) -> Difference:
    try:
        old: _BaselineRecord = torch.load(path, weights_only=False)
    except Exception as error:
        raise InputError(
            f"The baseline's batch cannot be given to the variant ({one_line(error)}). Compare the "
            "two forms in a pair file."
        ) from None
    names, notes = _load_weights(sample.variant, old.weights)
    new = _passes(sample.variant, question.variant, old.call, names)
    modes, only_infers = modes_for(sample, question.options)
    each = {mode: _compared(replace(old.call, mode=mode), old.passes, new) for mode in MODES}
    compared = {mode: found for mode in modes if (found := each[mode])}
    if not compared:
        why = old.passes[modes[0], False].seen.error
        raise InputError(f"Nothing could be compared: the baseline raises ({why}).")
    found = across_modes(dict(compared.items()))
    if only_infers and (training := each["train"]):
        found = with_training_aside(found, training, str(sample.never_trained))
    left_out = ["unusual values and other shapes", "later calls of this or another model"]
    found = replace(
        found,
        notes=(*notes, *found.notes),
        not_covered=(*left_out, *(f"{mode} mode" for mode in MODES if mode not in compared)),
        also_changes=question.also_changes,
    )
    return on_rank_0(without_replays(found, sample), max(sample.ranks, old.ranks))


def _passes(
    model: nn.Module, rewrites: Sequence[Rewrite], call: Call, names: Mapping[str, str] = {}
) -> Passes:
    """`names` has the baseline's name for each weight."""
    found = {}
    for mode, exact in progress.over([(m, e) for m in MODES for e in (False, True)], "Pass"):
        dtype = torch.float64 if exact else None
        rewritten = Rewritten(model, rewrites)
        with layers.watching(rewritten.model, inputs=True) as activations:
            side = Copies(rewritten, is_a_copy=True)
            seen = observe(side, replace(call, mode=mode), dtype, trace=Trace() if exact else None)
        seen.values = {_renamed(name, names): value for name, value in seen.values.items()}
        seen.changed = {_renamed(name, names) for name in seen.changed}
        seen.no_gradient = {_renamed(name, names) for name in seen.no_gradient}
        found[mode, exact] = _Pass(seen, activations)
    return found


def _renamed(quantity: str, names: Mapping[str, str]) -> str:
    kind, inside, name = quantity.partition(_INSIDE)
    return kind + names.get(name, name) if inside else quantity


def _load_weights(model: nn.Module, old: dict[str, Tensor]) -> tuple[dict[str, str], list[str]]:
    """Gives the baseline's name for each weight, and notes. Buffers stay the code's own."""
    own = dict(model.named_parameters())
    names = match_by_shape(own, old)
    by_order = [name for name, source in names.items() if name != source]
    notes = [f"Weights were matched by their order: {listed(by_order, 3)}."] if by_order else []
    for side, weights, matched in (("variant", own, names), ("baseline", old, names.values())):
        if alone := [name for name in weights if name not in matched]:
            notes.append(
                f"The {side}'s {listed(alone, 3)} has no equal in the other arm, so the arms "
                "could not be given quite the same weights."
            )
    if any(relative_error(dense(old[names[name]]), dense(own[name])) for name in names):
        notes.append("The variant starts from other weights. It was given the baseline's.")
    for name, source in names.items():
        own[name].data = old[source].to(own[name])
    return names, notes


def _compared(call: Call, old: Passes, new: Passes) -> Difference | None:
    olds, news = ([side[str(call.mode), exact] for exact in (False, True)] for side in (old, new))
    case = _RecordedCase(call, olds, news)
    if case.native.reference.error:
        return None
    native, exact = (layers.errors(a.layers, b.layers) for a, b in zip(olds, news, strict=True))
    if case.native.mismatch or case.apart:
        level = SAME_FUNCTION / 10 if case.has_exact else 100 * case.eps
        start = _first_above(exact if case.has_exact else native, level)
        cause = causes.describe(case)
        found = Difference(Kind.DIFFERENT, f"{start}, and {after_comma(cause)}" if start else cause)
    elif case.native.equal:
        found = EQUAL
    else:
        start = _first_above(native, 0)
        found = Difference(
            Kind.ROUNDING, evidence.rounding([case]) + (f" {start}." if start else "")
        )
    found = replace(
        found,
        measurements=tuple(evidence.measurements([case])),
        notes=tuple(evidence.notes([case])),
        covered=tuple(evidence.covered(case)),
        picture=evidence.picture([case]),
    )
    outputs = [layer for layer in native if not layer.name.startswith(layers.BEFORE)]
    return layers.with_layers(found, [outputs])


def _first_above(errors: Sequence[Layer], level: float) -> str | None:
    for layer in errors:
        if layer.relative is None or layer.relative > level:
            size = "not finite" if layer.relative is None else f"{layer.relative:.2g} of its size"
            if layer.name.startswith(layers.BEFORE):
                name = layer.name.removeprefix(layers.BEFORE)
                return f"They first part in the code that runs just before {name} ({size})"
            name = "the model's own forward" if layer.name == ROOT else layer.name
            return f"They first part at {name} ({size})"
    return None

"""`diff` for arms that are different programs, such as two revisions.

The baseline's process saves its weights, its batch and what it computes from them. The variant's
process computes the same from those, and compares.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor, nn

from runner.analysis.coverage import Coverage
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
from runner.analysis.numerics.edge_search import of_other_kinds_in
from runner.analysis.numerics.observe import Copies, Observation, observe
from runner.analysis.numerics.pair import SAME_FUNCTION, Case, Observations, Pair
from runner.analysis.numerics.probes import GIVEN
from runner.analysis.numerics.trace import Trace
from runner.analysis.tensors.distances import relative_error
from runner.analysis.tensors.matching import match_by_shape
from runner.analysis.tensors.values import dense, same_values
from runner.inspection.questions import DiffQuestion
from runner.inspection.rewritten import Rewritten
from runner.inspection.variant_diff import modes_for, of_the_sample
from runner.instrument.model_calls import ModelCall, Sample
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
    """Of one model."""

    name: str
    weights: dict[str, Tensor]
    call: Call
    passes: Passes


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
    records = []
    for first in sample.one_call_a_model:
        weights = {name: weight.detach() for name, weight in first.model.named_parameters()}
        few = sum(weight.numel() for weight in weights.values()) < _MANY_WEIGHTS
        call = Call.of(*first.batch, state={})
        call = replace(call, autocast=first.autocast, gradients="all" if few else "some")
        passes = _passes(first, question.baseline, call)
        records.append(_BaselineRecord(first.name, weights, call, passes))
    torch.save((records, sample.ranks), path.with_suffix(f".{sample.rank}"))


@leaving_no_trace()
def against(sample: Sample, question: DiffQuestion, path: Path) -> Difference:
    own = path.with_suffix(f".{sample.rank}")
    try:
        file = own if own.exists() else min(path.parent.glob(f"{path.name}.*"))
        records, ranks = torch.load(file, weights_only=False)
    except Exception as error:
        raise InputError(
            f"The baseline's batch cannot be given to the variant ({one_line(error)}). Compare the "
            "two forms in a pair file."
        ) from None
    pairs, unseen = _paired(records, sample.one_call_a_model)
    each = [_of_one_model(old, new, sample, question) for old, new in pairs]
    found = each[number := max(range(len(each)), key=lambda n: each[n].kind.rank)]
    if len(each) > 1 and not found.within("rounding"):
        found = replace(found, cause=f"In {pairs[number][0].name}, {after_comma(found.cause)}")
    unseen += [f"{ranks - sample.ranks} of the baseline's ranks"] if ranks > sample.ranks else []
    unseen += [text for one in each for text in one.unseen]
    names = listed(list(dict.fromkeys(old.name for old, _ in pairs)), 3)
    found = replace(found, scope=f"the first call of {names}, on the baseline's weights and batch")
    left_out = (
        "unusual values and other shapes",
        "later calls",
        "the data, the loss and the updates",
    )
    found = found.covering(Coverage((), left_out, tuple(unseen)))
    return of_the_sample(found, replace(sample, later=sample.one_call_a_model[1:]), question)


def _paired(
    olds: Sequence[_BaselineRecord], news: Sequence[ModelCall]
) -> tuple[list[tuple[_BaselineRecord, ModelCall]], list[str]]:
    """In order. A further model of the variant's, such as a converted copy, goes by its class."""
    pairs = list(zip(olds, news, strict=False))
    alone = [f"{old.name}, which only the baseline calls" for old in olds[len(news) :]]
    for new in news[len(olds) :]:
        name = new.name
        alike = [(old, new) for old in olds if old.name == name]
        pairs += alike[-1:]
        alone += [] if alike else [f"{name}, which only the variant calls"]
    return pairs, alone


def _of_one_model(
    old: _BaselineRecord, own: ModelCall, sample: Sample, question: DiffQuestion
) -> Difference:
    names, notes, same_start = _load_weights(own.model, old.weights)
    new = _passes(own, question.variant, old.call, names)
    modes, only_infers = modes_for(sample, question.options)
    each = {mode: _compared(replace(old.call, mode=mode), old.passes, new) for mode in MODES}
    compared = {mode: found for mode in modes if (found := each[mode])}
    if not compared:
        why = old.passes[modes[0], False].seen.error
        if own is not sample.first:
            return EQUAL.covering(Coverage(unseen=(f"{old.name}, which raises when called again",)))
        raise InputError(f"Nothing could be compared: the baseline raises ({why}).")
    found = across_modes(dict(compared.items()))
    if only_infers and (training := each["train"]):
        found = with_training_aside(found, training, str(sample.never_trained))
    found = replace(found, notes=(*notes, *found.notes))
    left_out = tuple(f"{mode} mode" for mode in MODES if mode not in compared)
    inputs = Call.of(*own.batch, state={}).inputs
    if own is sample.first and same_start and len(inputs) == len(old.call.inputs):
        if not all(map(same_values, inputs, old.call.inputs)):
            batch = "the variant's own first batch, which is not the baseline's"
            found = found.covering(Coverage(unseen=(batch,)))
    return found.covering(Coverage(left_out=left_out))


def _passes(
    made: ModelCall, rewrites: Sequence[Rewrite], call: Call, names: Mapping[str, str] = {}
) -> Passes:
    """`names` has the baseline's name for each weight."""
    found = {}
    for mode, exact in progress.over([(m, e) for m in MODES for e in (False, True)], "Pass"):
        dtype = torch.float64 if exact else None
        rewritten = Rewritten(made.model, rewrites, made.method)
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


def _load_weights(
    model: nn.Module, old: dict[str, Tensor]
) -> tuple[dict[str, str], list[str], bool]:
    """Gives the baseline's name for each weight, notes, and whether the weights were the same.

    Buffers stay the code's own.
    """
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
    if others := any(relative_error(dense(old[names[n]]), dense(own[n])) for n in names):
        notes.append("The variant starts from other weights. It was given the baseline's.")
    for name, source in names.items():
        own[name].data = old[source].to(own[name])
    return names, notes, not others


def _compared(call: Call, old: Passes, new: Passes) -> Difference | None:
    olds, news = ([side[str(call.mode), exact] for exact in (False, True)] for side in (old, new))
    case = _RecordedCase(call, olds, news)
    if case.native.reference.error:
        return None
    native, exact = (layers.errors(a.layers, b.layers) for a, b in zip(olds, news, strict=True))
    if not case.native.mismatch and (unlike := of_other_kinds_in(GIVEN, case)):
        found = Difference(Kind.DIFFERENT, f"Where neither is finite, {unlike.sentence()}")
    elif case.native.mismatch or case.apart:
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

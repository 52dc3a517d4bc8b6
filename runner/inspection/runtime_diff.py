"""`diff` for a variant that runs the model outside torch: its outputs, and where they part."""

from collections import defaultdict
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch import nn

from runner.analysis.coverage import Coverage
from runner.analysis.errors import InputError, percent
from runner.analysis.numerics import layers, progress
from runner.analysis.numerics.classification import leaving_no_trace
from runner.analysis.numerics.difference import EQUAL, Difference, Kind, Measurement, Place
from runner.analysis.numerics.steps import Stage, StepDifference
from runner.analysis.report.run_notes import UNSEEN, word
from runner.inspection.questions import DiffQuestion, Rewrites
from runner.inspection.rewritten import Rewritten
from runner.instrument.model_calls import ModelCall, Sample
from runner.runtimes.choice import engine_runtime_for
from runner.runtimes.exporting import TorchCall
from runner.runtimes.in_an_engine import InAnEngine
from runner.runtimes.inside.items import Items
from runner.runtimes.inside.looking import Look
from runner.runtimes.spec import RuntimeSpec


@dataclass(frozen=True)
class RuntimeLook:
    """At the model whose outputs moved most."""

    look: Look
    runtime: InAnEngine
    calls: list[TorchCall]
    """Of the variant's model."""
    coverage: Coverage
    notes: list[str]

    @property
    def outputs(self) -> str:
        error = self.look.found.error
        if error is None:
            return "The outputs are not finite, or have another shape"
        return f"The outputs differ by {percent(error)}"


def look_at(
    sample: Sample,
    spec: RuntimeSpec,
    rewrites: tuple[Rewrites, Rewrites],
    most_items: int,
    class_axis: int | str | None = None,
) -> RuntimeLook:
    """`rewrites` are the baseline's and the variant's."""
    if sample.first.training and not sample.never_trained:
        raise InputError(
            "The code trains, and this runtime takes a trained model. Give it your evaluation."
        )
    runtime, each = engine_runtime_for(spec), []
    by_model = defaultdict[object, list[ModelCall]](list)
    for call in (sample.first, *sample.later):
        by_model[call.model, call.part].append(call)
    for calls in by_model.values():
        old, new = (_calls(calls, own, most_items) for own in rewrites)
        progress.doing(f"Running {calls[0].name} in PyTorch and in {spec.runtime}", now=True)
        stand_ins = [runtime.stand_in(call) for call in new]
        each.append((Look(Items(old, class_axis), stand_ins), new))
    look, new = max(each, key=lambda one: (one[0].found.is_beyond_rounding, one[0].whole.size))
    unseen = tuple(UNSEEN[n.code].format(*n.values) for n in runtime.notes if n.code in UNSEEN)
    coverage = sample.coverage + Coverage((f"{look.items.count} items",), ("other items",), unseen)
    return RuntimeLook(look, runtime, new, coverage, list(map(word, runtime.notes)))


def _calls(calls: list[ModelCall], rewrites: Rewrites, most_items: int) -> list[TorchCall]:
    """One huge batch is cut down."""
    rewritten = Rewritten(calls[0].model, rewrites)
    module = rewritten.model.get_submodule(calls[0].part)
    found = [TorchCall(module, partial(_forward, rewritten, module), *one.batch) for one in calls]
    inputs = found[0].inputs.values()
    counts = {x.shape[:1] for x in inputs}
    if len(found) == len(counts) == 1 and counts.pop() > (4 * most_items,):
        return [found[0].on(x[: 4 * most_items] for x in inputs)]
    return found


def _forward(rewritten: Rewritten, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    if not rewritten.swaps.all:
        return module(*args, **kwargs)
    with rewritten.swaps:
        return module(*args, **kwargs)


@leaving_no_trace()
def runtime_diff(sample: Sample, question: DiffQuestion) -> Difference:
    assert question.runtime
    seen = look_at(sample, question.runtime, (question.baseline, question.variant), 32)
    inside, title = seen.look.found, seen.look.stand_in.engine.title
    found = replace(EQUAL, next_step="Other items may differ more.")
    if inside.is_beyond_rounding:
        first = inside.faults[0] if inside.faults else None
        cause = f"{seen.outputs}. {inside.finding}".strip()
        found = Difference(
            Kind.DIFFERENT,
            cause,
            places=tuple(
                Place(f.place, f"the {f.op} node {f.node}", Kind.DIFFERENT, f.cause, False, f.error)
                for f in inside.faults
            ),
            differences=(
                StepDifference(
                    0, Stage.FORWARD, first.place if first else None, inside.error, cause
                ),
            ),
            next_step="This says nothing yet of what it does to the score.",
        )
    elif inside.error:
        cause = f"{seen.outputs} in {title}, which is the rounding of {inside.precision}."
        found = replace(found, kind=Kind.ROUNDING, cause=cause)
    if inside.faults and not inside.is_beyond_rounding:
        found = replace(found, kind=Kind.EDGE, cause=f"{seen.outputs} only. {inside.finding}")
    overflow = ("Other items may overflow float16.",) if inside.precision == "float16" else ()
    found = replace(
        layers.with_layers(found, [inside.layers]),
        measurements=(Measurement("output", "eval", inside.precision, None, inside.error, None),),
        notes=tuple(seen.notes),
        provisos=overflow,
        scope=f"the first {inside.items} items",
    )
    return found.covering(seen.coverage)

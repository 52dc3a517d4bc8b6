"""`ops` for a variant: what each arm lowers to, and what a target cannot run."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import torch
from torch import nn

from runner.analysis.coverage import Coverage
from runner.analysis.errors import InputError, NotApplicableError
from runner.analysis.numerics import progress
from runner.analysis.numerics.state import copy_module
from runner.analysis.numerics.target import OpCall, Ops, Target, counted, is_named
from runner.inspection.questions import Offender, OpsQuestion, OpsReport
from runner.inspection.rewritten import Rewritten, keeping_whole
from runner.instrument.model_calls import Sample
from runner.rewriting.rewrite import Rewrite, never_fired
from runner.runtimes.exporting import lower


def variant_ops(sample: Sample, question: OpsQuestion) -> OpsReport:
    baseline, variant, target = question.baseline, question.variant, question.target
    if target:
        own = {rewrite.target for rewrite in variant}
        wholes, _ = keeping_whole(sample.variant, target.whole)
        variant = (*variant, *(rewrite for rewrite in wholes if rewrite.target not in own))
    progress.doing("Lowering the baseline", now=True)
    unseen: list[str] = []
    old = new = _lowered(sample, sample.baseline, baseline, unseen)
    if sample.baseline is not sample.variant or baseline != variant:
        progress.doing("Lowering the variant")
        new = _lowered(sample, sample.variant, variant, unseen)
    sample = replace(sample, later=sample.one_call_a_model[1:])
    before, after = counted(old), counted(new)
    return OpsReport(
        ops={
            arm: {op: dict(places) for op, places in ops.items()}
            for arm, ops in (("baseline", before), ("variant", after))
        },
        added=_more(after, before),
        removed=_more(before, after),
        unsupported=_offenders(target, new, sample, variant, question) if target else None,
        ranks=sample.ranks,
        coverage=sample.coverage + Coverage((), ("train mode", "other inputs"), tuple(unseen)),
    )


def _more(one: Ops, other: Ops) -> dict[str, dict[str, int]]:
    grown = (op for op in one if one[op].total() > other.get(op, Counter()).total())
    return {op: dict(one[op] - other.get(op, Counter())) for op in grown}


def _lowered(
    sample: Sample, first: nn.Module, rewrites: Sequence[Rewrite], unseen: list[str]
) -> list[OpCall]:
    """All the sample's models, with `first` for the first. One that fails is added to `unseen`."""
    found, fired, missed = list[OpCall](), dict[str, dict[str, int]](), list[str]()
    models = []
    for call in sample.one_call_a_model:
        rewritten = Rewritten(first if call is sample.first else call.model, rewrites).eval()
        args, kwargs = copy_module(call.batch)
        with torch.no_grad():
            rewritten(*args, **kwargs)
        fired = {name: fired.get(name, {}) | own for name, own in rewritten.swaps.fired.items()}
        missed += rewritten.swaps.missed
        models.append((call, rewritten))
    if reason := never_fired(fired, missed):
        raise NotApplicableError(reason)
    found += lower(models[0][1], *sample.batch, prefix="model")
    for call, rewritten in models[1:]:
        name = type(call.model).__name__
        try:
            own = lower(rewritten, *call.batch, prefix="model")
        except InputError:
            unseen.append(f"{name}, which cannot be exported")
        else:
            found += [replace(op, place=f"{name}.{op.place}") for op in own]
    return found


def _offenders(
    target: Target,
    lowering: Sequence[OpCall],
    sample: Sample,
    variant: Sequence[Rewrite],
    question: OpsQuestion,
) -> list[Offender]:
    """Each remedy is tried together with the variant's own rewrites."""
    offenders, left = target.offenders(lowering), {}
    sources = {call.source for call in target.offending(lowering)}
    suited = {
        name: entry.rewrites
        for name, entry in question.catalogue.items()
        if any(is_named(source, f"aten.{op}") for op in entry.removes for source in sources)
    }
    for name, rewrites in progress.over(
        [*question.remedies.items(), *suited.items()] if offenders else [], "Trying remedies"
    ):
        both = [*rewrites, *(r for r in variant if r.target not in {n.target for n in rewrites})]
        with suppress(InputError):  # it does not apply to this model
            left[name] = target.offenders(_lowered(sample, sample.variant, both, []))
    return [
        Offender(
            op,
            dict(places),
            at_the_price_of={
                name: sorted(ops.keys() - offenders.keys())
                for name, ops in left.items()
                if op not in ops and ops.keys() - offenders.keys()
            },
            removed_by=[name for name, ops in left.items() if op not in ops],
            reduced_by=[
                n for n, ops in left.items() if 0 < ops.get(op, Counter()).total() < places.total()
            ],
        )
        for op, places in offenders.items()
    ]

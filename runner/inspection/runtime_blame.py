"""`blame` for a variant that runs the model outside torch: the nodes at fault."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from runner.analysis.errors import InputError, listed, percent
from runner.analysis.numerics import progress
from runner.analysis.numerics.classification import leaving_no_trace
from runner.analysis.outputs.changes import ROUNDING
from runner.analysis.outputs.inside import NodeFault
from runner.analysis.tensors.distances import finite
from runner.inspection.questions import Blame, BlameQuestion, ErrorLeft, FloatStep, SiteEffect
from runner.inspection.runtime_diff import RuntimeLook, look_at
from runner.instrument.model_calls import Sample
from runner.runtimes import onnx_engine
from runner.runtimes.inside.float_nodes import FloatSearch, Step
from runner.runtimes.inside.items import OutputsError
from runner.runtimes.inside.node_faults import is_quantized
from runner.runtimes.int8 import Int8
from runner.runtimes.onnx_graph import Node

_TOLERANCE, _FEW_NODES, _CHECKS = 0.05, 4, 3
_NONE_NEEDED = "No node needs to stay in float. {}, which is within the aim: {}."


@leaving_no_trace()
def runtime_blame(sample: Sample, question: BlameQuestion) -> Blame:
    assert question.runtime
    rewrites = question.baseline, question.rewrites
    seen = look_at(sample, question.runtime, rewrites, question.items, question.class_axis)
    inside, whole = seen.look.found, seen.look.whole
    faults = sorted(inside.faults, key=lambda one: -math.inf if one.effect is None else -one.effect)
    sites = [SiteEffect(f.place, f.op, f.effect, 1, node=f.node, cause=f.cause) for f in faults]
    finding = (
        f"No node is at fault on the first {inside.items} items. {seen.outputs}, which is "
        "rounding. To reach later items, raise --items."
    )
    effects = (
        "An effect is what that node adds to the outputs' relative error, on the items that moved "
        "most. So it can exceed the error over all items."
    )
    if inside.is_beyond_rounding or faults:
        said = [
            f"{f'Worst of {len(faults)}' if faults[1:] else 'At fault'}: {one}"
            for one in faults[:1]
        ]
        finding = " ".join(
            filter(
                None,
                [*said, f"{seen.outputs}.", inside.confined, None if faults[1:] else inside.remark],
            )
        )
    found = Blame(
        finding=finding,
        items=inside.items,
        tolerance=question.tolerance or ROUNDING,
        sites=sites,
        rewrites=[],
        remove=sites,
        together=[],
        before=_left(whole),
        after=ErrorLeft(None, None),
        repaired=question.rewrites,
        trains=False,
        notes=[*[effects] * bool(faults), *seen.notes],
        coverage=seen.coverage,
        layers=inside.layers,
    )
    if not inside.is_quantized:
        return found
    if any(is_quantized(one.op) for one in faults):
        return _without_a_float_form(found, seen, question.tolerance or _TOLERANCE)
    return _with_nodes_in_float(found, seen, question)


def _without_a_float_form(found: Blame, seen: RuntimeLook, tolerance: float) -> Blame:
    """Fused integer ops, such as a quantized LSTM, can be ranked and not put back in float."""
    if seen.look.whole.size <= tolerance:
        finding = _NONE_NEEDED.format(seen.outputs, f"an error of {percent(tolerance)}")
        return replace(found, finding=finding, tolerance=tolerance, remove=[])
    names = tuple(str(site.node).removesuffix("_quant") for site in found.sites)
    note = "These ops cannot be put back in float here, so quantize again without them."
    return replace(found, tolerance=tolerance, keep_float=names, notes=[*found.notes, note])


def _with_nodes_in_float(found: Blame, seen: RuntimeLook, question: BlameQuestion) -> Blame:
    look, whole, most_changed = seen.look, seen.look.whole, question.max_changed
    assert look.quantized
    if most_changed is not None and whole.changed is None:
        raise InputError(
            "max_changed needs outputs that are scores of classes. Set task.class_axis, or use "
            "--tolerance."
        )
    is_asked = question.tolerance or most_changed is not None
    tolerance = question.tolerance or (math.inf if is_asked else _TOLERANCE)

    def is_enough(left: OutputsError) -> bool:
        changed = math.inf if left.likely_changed is None else left.likely_changed
        return left.size <= tolerance and (most_changed is None or changed <= most_changed)

    search = FloatSearch(look, look.quantized)
    most = len(search.nodes) if is_asked else max(len(search.nodes) // 4, _FEW_NODES)
    steps, after, variant = _chosen(search, seen, question, is_enough, most)
    kept = _nodes(steps)
    sites = {
        node: SiteEffect(
            look.walk.place(node),
            node.op,
            finite(search.effect(node)),
            1,
            node=node.name,
            cause=search.causes[search.worst_group(node)],
        )
        for node in sorted(search.nodes, key=lambda node: (node not in kept, -search.effect(node)))
    }
    aims = [f"an error of {percent(tolerance)}"] if math.isfinite(tolerance) else []
    aims += [] if most_changed is None else [f"{percent(most_changed)} of predictions changed"]
    aim, top = " and ".join(aims), next(iter(sites.values()))
    worst = NodeFault(str(top.node), top.rewrite, top.place, None, None, str(top.cause))
    if not kept and is_enough(whole):
        finding = _NONE_NEEDED.format(seen.outputs, aim)
    elif not kept:
        finding = f"Keeping a few nodes in float does not help. {seen.outputs}."
    else:
        which = "it" if len(kept) == 1 else f"{len(kept)} of the {len(sites)} quantized nodes"
        finding = f"{'At fault' if len(kept) == 1 else 'Worst'}: {worst} {seen.outputs}, and with "
        finding += f"{which} in float by {percent(after.size)}."
        if not is_enough(after):
            finding += f" That misses the aim of {aim}."
            finding += "" if is_asked else " With --tolerance, more nodes may stay in float."
    return replace(
        found,
        finding=finding,
        tolerance=finite(tolerance) or finite(after.size) or 0,
        sites=list(sites.values()),
        remove=[sites[node] for node in sites if node in kept],
        after=_left(after),
        keep_float=tuple(node.name for node in kept),
        steps=tuple(
            FloatStep(
                [node.name for node in step.nodes],
                listed(list(dict.fromkeys(sites[node].place for node in step.nodes)), 2),
                finite(step.left.size),
                step.left.changed,
            )
            for step in steps
        ),
        repaired_runtime=variant,
        notes=[
            "Effects are the outputs' relative error with only that node quantized, on the items "
            "that moved most. No label was used.",
            *seen.notes,
        ],
    )


def _chosen(
    search: FloatSearch,
    seen: RuntimeLook,
    question: BlameQuestion,
    is_enough: Callable[[OutputsError], bool],
    most: int,
) -> tuple[list[Step], OutputsError, dict[str, Any] | None]:
    """The steps; the error of the real model that they give; and its variant file."""
    steps, whole, checks = list[Step](), seen.look.whole, 0
    if is_enough(whole):
        return [], whole, None
    for step in search.steps():
        if len(_nodes([*steps, step])) > most:
            break
        steps.append(step)
        if is_enough(step.left):
            needed = steps if checks else search.without_the_needless(steps, is_enough)
            after, variant = _repaired(search, seen, question, _nodes(needed))
            if is_enough(after) or (checks := checks + 1) == _CHECKS:
                return needed, after, variant
    sizes = [whole.size, *(step.left.size for step in steps)]
    steps = steps[: sizes.index(min(sizes))]
    return (
        (steps, *_repaired(search, seen, question, _nodes(steps))) if steps else ([], whole, None)
    )


def _repaired(
    search: FloatSearch, seen: RuntimeLook, question: BlameQuestion, kept: Sequence[Node]
) -> tuple[OutputsError, dict[str, Any]]:
    """From the quantizer itself, or for the user's file by taking its quantizers out."""
    look, spec, path = seen.look, question.runtime, question.repaired_file
    assert spec and path and look.quantized
    progress.doing(f"Checking the real model, with {len(kept)} of its nodes in float", now=True)
    variant: dict[str, Any] = {
        "runtime": spec.runtime,
        "file": spec.file,
        "optimize": spec.optimize,
    }
    if isinstance(seen.runtime, Int8):
        names = [*spec.keep_float, *(node.name for node in kept)]
        seen.runtime.keep_float(names)
        variant |= {
            "keep_float": names,
            "per_channel": spec.per_channel,
            "calibration": spec.calibration,
        }
        stand_ins = [seen.runtime.stand_in(call) for call in seen.calls]
    else:
        rounded = search.rounded_with(kept)
        gone = [one for group in search.alone if group not in rounded for one in group.quantizers]
        path.parent.mkdir(parents=True, exist_ok=True)
        look.quantized.without(gone).save(path)
        engine, variant["file"] = (
            onnx_engine.load(str(path), spec.optimize, spec.has_float16),
            str(path),
        )
        stand_ins = [replace(one, engine=engine) for one in look.stand_ins]
    outputs = [one(call.inputs) for one, call in zip(stand_ins, seen.calls, strict=True)]
    return look.items.compare(outputs), variant


def _nodes(steps: Sequence[Step]) -> list[Node]:
    return [node for step in steps for node in step.nodes]


def _left(error: OutputsError) -> ErrorLeft:
    return ErrorLeft(finite(error.size), error.changed)

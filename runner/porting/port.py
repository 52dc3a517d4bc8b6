"""`port`: export, replace the ops that the target lacks, and repeat until none is left."""

import operator
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram

from runner.analysis.errors import InputError, NotApplicableError
from runner.analysis.numerics import progress
from runner.analysis.numerics.classification import leaving_no_trace
from runner.analysis.numerics.target import OpCall
from runner.analysis.report.run_notes import word
from runner.analysis.tensors.torch_internals import require_torch
from runner.analysis.tensors.walking import tensors_by_name
from runner.inspection.replaying import Replay, some_items
from runner.inspection.rewritten import keeping_whole
from runner.instrument.model_calls import ModelCall, Sample
from runner.models.rewrites import whole
from runner.porting.choosing import Chooser
from runner.porting.example_call import ExampleCall, example_of
from runner.porting.onnx_files import calls_in_onnx, write_as_ours, write_onnx
from runner.porting.other_sizes import Axes, SizeCheck, WrittenFile
from runner.porting.question import Ported, PortQuestion
from runner.rewriting.rewrite import Rewrite, never_fired
from runner.runtimes.choice import engine_runtime_for
from runner.runtimes.export_failures import exporting
from runner.runtimes.exporting import inputs_by_name, program_of
from runner.runtimes.lowering import calls_in
from runner.runtimes.program_files import load_program, save_program

_MOST_ROUNDS, _ITEMS_TO_CHOOSE_ON = 12, 4
_COPY = "aten.copy.default"


@leaving_no_trace()
def port(sample: Sample, question: PortQuestion) -> Ported:
    example, target = example_of([sample.first, *sample.later]), question.target
    is_onnx, model = question.path.suffix == ".onnx", example.call.model
    wholes, absent = keeping_whole(model, target.whole, handwritten=not is_onnx)
    few = _few_items(example.call)
    chooser = Chooser(few, _that_fire(few, question.own, wholes), target, question.catalogue)
    example = example.all_fixed(question.batch_size) if question.fixed_shapes else example
    wanted, said = example.free, list[str]()
    for number in range(1, _MOST_ROUNDS + 1):
        progress.doing(f"Round {number}: exporting the model", now=True)
        program = _program(example, chooser.rewrites)
        with exporting():
            calls = [c for c in _computing(calls_in(program, "model")) if not c.is_constant]
        # A replacement of an in-place op is copied back, and ONNX needs no node for that.
        offenders = target.offending(c for c in calls if not (is_onnx and c.op == _COPY))
        if not offenders:
            progress.doing(f"Round {number}: writing {question.path.name}", now=True)
            write = _as_onnx if is_onnx else _as_program
            offenders = target.offending(
                _computing(write(program, example, chooser.rewrites, question))
            )
        tried = {} if offenders else _try_file(example, program, chooser.rewrites, question)
        if wrong := [axes for axes, found in tried.items() if found.agrees is False]:
            if example.varied.isdisjoint(pair for axes in wrong for pair in axes.pairs):
                example = example.with_fixed(pair for axes in wrong for pair in axes.pairs)
                continue
            offenders = [
                c for c in calls_in(program, "model") if "adaptive" in c.op and c.stage == "written"
            ]
            if number < _MOST_ROUNDS and chooser.answer(offenders):  # exporters fix their windows
                continue
            raise InputError(
                f"The exported file differs from the model at other sizes along "
                f"{wrong[0]}, which varies. Pad or resize the inputs to one shape."
            )
        if not offenders or number == _MOST_ROUNDS or not chooser.answer(offenders):
            break
    else:
        raise InputError(f"No export of the model was right after {_MOST_ROUNDS} rounds.")
    if question.runtime and not offenders:
        progress.doing(f"Quantizing {question.path.name}", now=True)
        said = _quantize(example, chooser.rewrites, question)
        offenders = target.offending(_computing(calls_in_onnx(question.path)))
    shapes, on_sizes = _sizes_taken(example, program, wanted, tried, is_onnx=is_onnx)
    notes = [f"The model has no {name}, which the target runs whole." for name in absent] + on_sizes
    notes += [*chooser.cautions, *said]
    return Ported(chooser.replaced, chooser.leftovers(offenders), chooser.rewrites, shapes, notes)


def _quantize(
    example: ExampleCall, rewrites: Sequence[Rewrite], question: PortQuestion
) -> list[str]:
    """Writes the int8 file over the float one, and returns the notes on it."""
    assert question.runtime
    path = question.path
    runtime = engine_runtime_for(replace(question.runtime, file=str(path)))
    engine = runtime.stand_in(example.rewritten(rewrites)).engine
    assert engine.onnx_file
    write_as_ours(engine.onnx_file, path)
    return [word(note) for note in runtime.notes]


def _try_file(
    example: ExampleCall,
    program: ExportedProgram,
    rewrites: Sequence[Rewrite],
    question: PortQuestion,
) -> dict[Axes, SizeCheck]:
    file = WrittenFile(example, rewrites, question.path)
    tried = file.at_other_sizes(program)
    if not any(found.agrees for found in tried.values()) and file.is_another_model():
        hooks = " A module that stays whole loses its hooks." if question.target.whole else ""
        raise InputError(
            "The exported file differs from the model on the batch that it was "
            f"exported on, so the export has changed the model.{hooks}"
        )
    return tried


def _that_fire(
    call: ModelCall, own: Sequence[Rewrite], wholes: Sequence[Rewrite]
) -> tuple[Rewrite, ...]:
    """Raises unless all the user's `own` do."""
    if not (fixed := (*own, *wholes)):
        return ()
    tried = Replay([call], ()).under(fixed)
    if tried.raised:
        raise InputError(f"The variant raises {tried.raised}. See seedtrial diff.")
    fired = {one.label: places for one, places in zip(own, tried.fired, strict=False)}
    if reason := never_fired(fired, tried.missed):
        raise NotApplicableError(reason)
    return tuple(one for one, places in zip(fixed, tried.fired, strict=True) if places)


def _sizes_taken(
    example: ExampleCall,
    program: ExportedProgram,
    wanted: Mapping[str, Collection[int]],
    tried: Mapping[Axes, SizeCheck],
    *,
    is_onnx: bool,
) -> tuple[dict[str, list[Any]], list[str]]:
    """Each input's shape, and a note for each axis that is less free than was `wanted`."""
    shapes = example.shapes_in(program)
    notes = [
        f"The model or its export fixes axis {axis} of {name} at {shapes[name][axis]}, so the file "
        "takes no other."
        for name, axes in wanted.items()
        for axis in sorted(axes)
        if shapes[name][axis] is not None
    ]
    notes += [
        f"The model or the file ran at no other size that was tried along {axes}."
        for axes, found in tried.items()
        if found.agrees is None
    ]
    for axes, found in tried.items():
        if unfit := sorted({*found.wrong_at, *found.refused_at}):
            for name, axis in axes.pairs:
                shapes[name][axis] = f"any but {_some(unfit)}"
        if found.wrong_at:
            notes.append(
                f"Warning: at size {_some(found.wrong_at)} along {axes}, the model takes another "
                "path. The file still runs there, and gives other outputs."
            )
    limited: dict[str, list[str]] = {}
    for (name, axis), (least, most) in example.limits_in(program).items():
        shapes[name][axis] = sizes = f"from {least}" + (f" to {most}" if most else " up")
        limited.setdefault(sizes, []).append(f"axis {axis} of {name}")
    unchecked = " ONNX does not check that, and its outputs at other sizes may be wrong."
    notes += [
        "Warning: the model fails or takes another path at some sizes, so the file holds only for "
        f"sizes {sizes} along {' and '.join(places)}.{unchecked if is_onnx else ''}"
        for sizes, places in limited.items()
    ]
    return shapes, notes


def _some(sizes: Sequence[int]) -> str:
    return " or ".join(map(str, sizes[:4])) + (" and so on" if sizes[4:] else "")


def _computing(calls: Sequence[OpCall]) -> list[OpCall]:
    """Without what only reads a size or gives a tensor another name."""
    return [c for c in calls if not c.op.startswith(("aten.sym_", "aten.alias", "aten.detach"))]


def _few_items(call: ModelCall) -> ModelCall:
    count = Replay([call], ()).items
    part = some_items(call, count, range(_ITEMS_TO_CHOOSE_ON), ())
    return part.calls[0] if part else call


def _program(example: ExampleCall, rewrites: Sequence[Rewrite]) -> ExportedProgram:
    call = example.rewritten(rewrites)
    return program_of(call.model, call.forward, call.args, call.kwargs, example.free)


def _as_onnx(
    program: ExportedProgram,
    example: ExampleCall,
    rewrites: Sequence[Rewrite],
    question: PortQuestion,
) -> list[OpCall]:
    with whole.as_onnx_nodes() as wholes:
        if any(str(node.target).startswith(whole.DOMAIN) for node in program.graph.nodes):
            require_torch("2.8", "Keeping a module whole in an ONNX file")
            program = _program(example, rewrites)
    spec = program.call_spec.out_spec
    outputs = tensors_by_name(spec.unflatten([torch.empty(0)] * spec.num_leaves), "output")
    names = [f"{name}_out" if name in example.free else name for name in outputs]
    write_onnx(program, example.rewritten(rewrites), names, wholes, question)
    return calls_in_onnx(question.path)


def _as_program(
    program: ExportedProgram, example: ExampleCall, _: Sequence[Rewrite], question: PortQuestion
) -> list[OpCall]:
    with exporting(), torch.no_grad():
        program.graph.eliminate_dead_code()
        program.graph_module.recompile()
        if question.target.offending(_computing(calls_in(program, "model"))):
            program = _with_constants_folded(program, example)
        save_program(program, question.path)
        return calls_in(load_program(question.path), "model")


def _with_constants_folded(program: ExportedProgram, example: ExampleCall) -> ExportedProgram:
    require_torch("2.9", "Folding constants into a .pt2 file")
    module = program.run_decompositions({}).module(check_guards=False)
    _fold_constants(module)
    args, kwargs = program.example_inputs
    names = [*list(example.free)[: len(args)], *kwargs]
    given = inputs_by_name(module, args, kwargs)
    free = {new: example.free[old] for new, old in zip(given, names, strict=True)}
    return program_of(module, module, args, kwargs, free)


def _fold_constants(module: fx.GraphModule) -> None:
    """Computes, in place, what depends on no input. No op of the graph may write to a tensor."""
    values: dict[fx.Node, Any] = {}
    for node in module.graph.nodes:
        if node.op == "get_attr":
            values[node] = operator.attrgetter(node.target)(module)
        elif node.op == "call_function" and values.keys() >= set(node.all_input_nodes):
            if torch.Tag.nondeterministic_seeded not in getattr(node.target, "tags", ()):
                args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
                values[node] = node.target(*args, **kwargs)
    for node in [node for node in values if "_assert" in str(node.target)]:
        module.graph.erase_node(node)  # it has just passed, and would keep its inputs alive
        del values[node]
    for node, value in values.items():
        is_needed = not values.keys() >= node.users.keys()
        if node.op == "call_function" and is_needed and isinstance(value, torch.Tensor):
            module.register_buffer(name := f"folded_{node.name}", value.detach().clone())
            with module.graph.inserting_before(node):
                node.replace_all_uses_with(module.graph.get_attr(name))
    module.graph.eliminate_dead_code()
    module.recompile()

"""Writing an ONNX file with no op fused back, and reading its nodes as a target sees them."""

import io
import re
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram

from runner.analysis.errors import InputError
from runner.analysis.numerics.difference import ROOT
from runner.analysis.numerics.target import OpCall
from runner.models.rewrites import whole
from runner.porting.question import OLDEST_OPSET, PortQuestion
from runner.runtimes import interface
from runner.runtimes.export_failures import converting, exporting
from runner.runtimes.exporting import Form, TensorsOnly, TorchCall, export, to_onnx
from runner.runtimes.onnx_contents import PACKAGES, SCOPES, module_in
from runner.runtimes.onnx_engine import name_by_modules

PRODUCER, _FORMAT = "seedtrial", "1"
_ANY_SIZE, _LARGEST_FILE = 1 << 40, 1_900_000_000
_FX_NODE = "pkg.torch.onnx.fx_node"
_imported = partial(interface.imported, packages=PACKAGES)
_FUSED = {
    "Attention": "scaled_dot_product_attention",
    "AveragePool": "avg_pool{n}d",
    "BatchNormalization": "batch_norm native_batch_norm _native_batch_norm_legit_no_training",
    "Conv": "conv{n}d convolution",
    "CumSum": "cumsum",
    "DepthToSpace": "pixel_shuffle",
    "Einsum": "einsum",
    "Gelu": "gelu",
    "GlobalAveragePool": "adaptive_avg_pool2d _adaptive_avg_pool2d",
    "GridSample": "grid_sampler grid_sampler_2d",
    "GroupNormalization": "group_norm native_group_norm",
    "HardSigmoid": "hardsigmoid",
    "HardSwish": "hardswish",
    "InstanceNormalization": "instance_norm native_group_norm",
    "LayerNormalization": "layer_norm native_layer_norm",
    "LogSoftmax": "log_softmax _log_softmax",
    "LpNormalization": "linalg_vector_norm",
    "MaxPool": "max_pool{n}d max_pool{n}d_with_indices",
    "Mish": "mish",
    "RMSNormalization": "rms_norm",
    "ReduceL2": "linalg_vector_norm norm",
    "Resize": "upsample_{mode}",
    "Softmax": "softmax _softmax",
    "Softplus": "softplus",
    "SpaceToDepth": "pixel_unshuffle",
}
"""torch's names for the ONNX ops that a list of supported ops is taken to speak of."""
_OTHER_NAMES = {
    "Clip": "clamp", "Gemm": "addmm", "Greater": "gt", "GreaterOrEqual": "ge",
    "LeakyRelu": "leaky_relu", "Less": "lt", "LessOrEqual": "le", "Max": "maximum",
    "Min": "minimum", "Pad": "constant_pad_nd", "Range": "arange", "ReduceMax": "amax",
    "ReduceMean": "mean", "ReduceMin": "amin", "ReduceSum": "sum",
}  # fmt: skip
"""Any other op is taken to have its own name, in lower case."""
_RESIZES = {b"nearest": "nearest2d", b"linear": "bilinear2d", b"cubic": "bicubic2d"}


def write_onnx(
    program: ExportedProgram,
    call: TorchCall,
    outputs: Sequence[str],
    wholes: whole.Examples,
    question: PortQuestion,
) -> None:
    """Each module that stays whole is one node, with a function that says what it computes."""
    ir, path, opset = _imported("onnxscript.ir"), question.path, question.opset
    # The quantizer needs each batch norm folded, and the names that blame gave the nodes.
    if not (opset and opset < OLDEST_OPSET):
        model = _converted(program, list(call.inputs), outputs, opset, fused=bool(question.runtime))
    else:
        model = _traced(call, program, outputs, opset)
    if question.runtime:
        name_by_modules(model)
    model.producer_name = PRODUCER
    model.metadata_props["seedtrial.format"] = _FORMAT
    for node in ir.traversal.RecursiveGraphIterator(model.graph):
        for key in node.metadata_props.keys() - {SCOPES, _FX_NODE}:  # such as this machine's paths
            del node.metadata_props[key]
    for name, examples in wholes.items():
        function = ir.serde.deserialize_function(_function(whole.defined[name], examples, opset))
        model.functions[function.identifier()] = function
    size = sum(value.const_value.nbytes for value in model.graph.initializers.values())
    ir.save(model, path, external_data=f"{path.name}.data" if size > _LARGEST_FILE else None)


def write_as_ours(source: Path, path: Path) -> None:
    onnx = _imported("onnx")
    model = onnx.load(source)
    model.producer_name = PRODUCER
    onnx.save(model, path)


def _converted(
    program: ExportedProgram,
    names: Sequence[str],
    outputs: Sequence[str],
    opset: int | None,
    *,
    fused: bool = False,
) -> Any:
    optimizer, passes = _imported("onnxscript.optimizer"), _imported("onnx_ir.passes.common")
    with converting("ONNX" + (f" at opset {opset}" if opset else ""), program):
        model = to_onnx(
            program, names, output_names=outputs, optimize=fused, opset_version=opset
        ).model
        if opset and model.opset_imports[""] != opset:
            raise InputError(f"The exporter cannot write this model at opset {opset}.")
        optimizer.inline(model)
        for _ in range(2):
            optimizer.fold_constants(
                model,
                onnx_shape_inference=True,
                input_size_limit=_ANY_SIZE,
                output_size_limit=_ANY_SIZE,
            )
            optimizer.remove_unused_nodes(model)
        passes.NameFixPass()(model)
    return model


def _traced(call: TorchCall, program: ExportedProgram, outputs: Sequence[str], opset: int) -> Any:
    """By the older exporter, with the free sizes of `program`."""
    names, file = list(call.inputs), io.BytesIO()
    given = (n for n in program.graph.nodes if n.name in program.graph_signature.user_inputs)
    free = {
        name: {
            axis: str(size)
            for axis, size in enumerate(node.meta["val"].shape)
            if not str(size).isdecimal()
        }
        for name, node in zip(names, given, strict=True)
    }
    module = TensorsOnly(call.model, call.forward, Form.of((call.args, call.kwargs)), names)
    options: Any = {"f": file, "opset_version": opset, "dynamic_axes": free, "dynamo": False}
    with converting(f"ONNX at opset {opset}", program), torch.no_grad():
        torch.onnx.export(
            module,
            tuple(x.clone() for x in call.inputs.values()),
            input_names=names,
            output_names=outputs,
            **options,
        )
    return _imported("onnxscript.ir").from_proto(
        _imported("onnx").load_from_string(file.getvalue())
    )


class _Computing(nn.Module):
    def __init__(self, op: whole.WholeOp) -> None:
        super().__init__()
        self._op, self.training = op, False

    def forward(self, *tensors: Tensor) -> Tensor:
        return self._op.compute(*tensors)


def _function(op: whole.WholeOp, forms: Sequence[Any], opset: int | None) -> Any:
    onnx, ir = _imported("onnx"), _imported("onnxscript.ir")
    examples = tuple(torch.ones(shape, dtype=dtype) for shape, dtype in forms)
    free = tuple(
        {axis: Dim.AUTO for axis in range(x.ndim) if x.shape[axis] > 1 and number < op.inputs}
        for number, x in enumerate(examples)
    )
    with exporting(), torch.no_grad():
        program = export(_Computing(op), examples, shapes=(free,))
    names = [f"input_{number}" for number in range(len(examples))]
    body = ir.to_proto(_converted(program, names, ["output"], opset))
    constants = [
        onnx.helper.make_node("Constant", [], [tensor.name], value=tensor)
        for tensor in body.graph.initializer
    ]
    for node in body.graph.node:
        del node.metadata_props[:]
    nodes = [*constants, *body.graph.node]
    return onnx.helper.make_function(
        whole.DOMAIN, op.name, names, ["output"], nodes, body.opset_import
    )


def calls_in_onnx(path: Path) -> list[OpCall]:
    return list(_calls(_imported("onnx").load(path, load_external_data=False).graph))


def _calls(graph: Any) -> Iterator[OpCall]:
    helper = _imported("onnx").helper
    for node in (node for node in graph.node if node.domain != whole.DOMAIN):
        given = {one.name: helper.get_attribute_value(one) for one in node.attribute}
        for inner in (value for value in given.values() if hasattr(value, "node")):
            yield from _calls(inner)
        about = {entry.key: entry.value for entry in node.metadata_props}
        place = module_in(about.get(SCOPES, "")).removeprefix("model").lstrip(".")
        source = re.search(r"torch\.ops\.(aten\.\w+\.\w+)", about.get(_FX_NODE, ""))
        kernel = given.get("kernel_shape") or given.get("strides") or (0, 0)
        mode = _RESIZES.get(given.get("mode", b"nearest"))
        fused = _FUSED.get(node.op_type, "").format(n=len(kernel), mode=mode).split()
        arguments = {
            "padding": given.get("pads", [0]),
            "stride": given.get("strides", [1]),
            "dilation": given.get("dilations", [1]),
            "kernel_size": given.get("kernel_shape"),
            "ceil_mode": given.get("ceil_mode", 0),
            "groups": given.get("group"),
        }
        yield OpCall(
            op=f"onnx.{node.op_type}",
            place=place or ROOT,
            stage="file" if fused else "written",
            source=source[1] if source else f"onnx.{node.op_type}",
            arguments=arguments,
            aliases=tuple(
                f"aten.{name}"
                for name in fused or [_OTHER_NAMES.get(node.op_type, node.op_type.lower())]
            ),
        )

"""Quantized files of each form, against what ONNX Runtime's quantizer itself gives."""

from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnxruntime.quantization import QuantFormat, QuantType, quantize_dynamic, quantize_static

from runner.analysis.tensors.distances import relative_error
from runner.runtimes.inside.float_nodes import FloatSearch
from tests.project import EXPORTERS, QUICK
from tests.runner.evaluations import MODEL, evaluate, set_up
from tests.runtimes.networks import exported, look, network

pytestmark = pytest.mark.preload(*EXPORTERS)


def quantized(source, x, form, keep_float=()):
    path, batches = source.with_name(f"{len(keep_float)}.onnx"), iter([{"x": x.numpy()}])
    options = {"nodes_to_exclude": list(keep_float)}
    if form == "dynamic":
        quantize_dynamic(source, path, weight_type=QuantType.QUInt8, **options)
    else:
        reader = SimpleNamespace(get_next=lambda: next(batches, None))
        options |= {"per_channel": True, "activation_type": QuantType.QUInt8, "reduce_range": True}
        quantize_static(source, path, reader, QuantFormat[form], **options)
    return path


def outputs(path, x):
    return onnxruntime.InferenceSession(path).run(None, {"x": x.numpy()})[0]


@pytest.mark.parametrize("form", ["QDQ", "QOperator", "dynamic"])
def test_the_nodes_to_keep_in_float_do_in_the_real_quantizer_what_was_said(tmp_path, form):
    model, x = network()
    model.blocks[1].norm.bias.data[0] = 150  # an outlier, as transformers have
    exported(model, x, source := tmp_path / "float.onnx")
    seen = look(model, x, file=quantized(source, x, form))
    assert seen.found.is_quantized and len(seen.found.layers) > 8
    search = FloatSearch(seen, seen.quantized)
    assert search.error_with(search.nodes).size < 1e-5
    assert search.error_with([]).size == pytest.approx(seen.whole.size, rel=0.25)
    kept = []
    for step in search.steps():
        kept += step.nodes
        if step.left.error.overall < seen.whole.error.overall / 3:
            break
    assert len(kept) < len(search.nodes)
    real = quantized(source, x, form, [node.name for node in kept])
    assert (
        relative_error(model(x).detach().numpy(), outputs(real, x)) < seen.whole.error.overall / 2
    )
    if form == "QDQ":
        left = (one.quantize for group in search.rounded_with(kept) for one in group.quantizers)
        assert {node.inputs[0] for node in left if node} == {
            node.input[0] for node in onnx.load(real).graph.node if node.op_type == "QuantizeLinear"
        }


def test_a_fault_in_a_quantized_file_is_not_put_down_to_quantization(tmp_path):
    model, x = network()
    exported(model, x, source := tmp_path / "float.onnx")
    model.blocks[2].act = torch.nn.Sigmoid()
    found = look(model, x, file=quantized(source, x, "QDQ")).found
    assert not found.is_quantized and found.faults[0].place.startswith("blocks.2")


class Recurrent(torch.nn.LSTM):
    def forward(self, x):
        return super().forward(x)[0][:, -1]


def test_a_fused_integer_op_is_quantization_and_no_fault(tmp_path):
    torch.manual_seed(0)
    model, x = Recurrent(8, 8, batch_first=True).eval(), torch.randn(4, 5, 8)
    exported(model, x, source := tmp_path / "float.onnx", dynamic_axes=None)
    found = look(model, x, file=quantized(source, x, "dynamic")).found
    assert found.is_quantized and "Its quantization changes" in found.faults[0].cause


def test_calibration_on_other_inputs_is_named(tmp_path):
    model, x = network()
    exported(model, x, source := tmp_path / "float.onnx")
    found = look(model, x, file=quantized(source, x / 10, "QDQ")).found
    assert "Calibration gave the input 'x' the range" in found.faults[0].cause


@pytest.mark.slow
def test_int8_is_the_quantizer_on_the_batches_that_are_named(project):
    old, _, _ = set_up(project)
    x, _ = torch.load("data.pt")
    exec(MODEL, names := {})
    exported(names["net"](), x, "f.onnx")

    def expected(items, **options):
        batches = iter([{"x": items.numpy()}])
        reader = SimpleNamespace(get_next=lambda: next(batches, None))
        quantize_static("f.onnx", "q.onnx", reader, per_channel=True, **options)
        return pytest.approx(np.abs(outputs("q.onnx", x) - old.numpy()).max(), 1e-3)

    int8 = "variant=int8", "variant.file=f.onnx", "task.inputs=data.pt"
    evaluate(project, *int8)
    assert "calibrated on the first 150 test items" in project.comparison()["sentence"]
    assert project.comparison()["output_error"]["largest"] == expected(x[:150])
    for factor in (
        2,
        3,
    ):  # the calibrating script is no part of the cache key, so nothing is reused
        project.write(
            "c.py", f"from fixed import *\nnet()({factor} * torch.load('data.pt')[0][:20])"
        )
        evaluate(project, *int8, "variant.calibration=python c.py", "variant.keep_float=['5']")
        assert "calibrated on 20 items of python c.py" in project.comparison()["sentence"]
        assert project.comparison()["output_error"]["largest"] == expected(
            factor * x[:20], nodes_to_exclude=["/5/Gemm"]
        )
    evaluate(project, *int8, "variant.keep_float=head", status=2).refused("names no module or node")


@pytest.mark.slow
def test_int8_in_our_own_loop(project):
    project.trial("variant=int8", "apply=inference", "seed=0", *QUICK)
    assert "calibrated on the first 4 test items" in project.comparison()["sentence"]

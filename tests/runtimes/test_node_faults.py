"""Faults planted in ONNX files that have lost their names."""

import numpy as np
import onnx
import pytest
import torch
from onnx import numpy_helper
from onnx_faults import attribute, op

from runner.analysis.tensors.channels import error_of
from runner.runtimes.onnx_graph import Graph
from tests.runtimes.networks import exported, look, network, without_names


def weight(change, place=1):
    def plant(node, graph):
        own = next(one for one in graph.initializer if one.name == node.input[place])
        own.CopyFrom(numpy_helper.from_array(change(numpy_helper.to_array(own).copy()), own.name))

    return plant


def constant(value):
    def plant(node, graph):
        graph.initializer.append(numpy_helper.from_array(np.float32(value), "planted"))
        node.input[1] = "planted"

    return plant


def one_entry(x):
    x[3] += 0.05
    return x


CONV = "/blocks/blocks.1/conv/Conv"
FAULTS = {
    "padding": (CONV, attribute("pads", [2, 2, 0, 0]), "blocks.1.conv", "pads=[2, 2, 0, 0]"),
    "weight": (CONV, weight(lambda x: x * 1.01), "blocks.1.conv", "differs by 1%"),
    "other weights": (CONV, weight(lambda x: -x[::-1]), "blocks.1.", "off by"),
    "one channel": (CONV, weight(one_entry, 2), "blocks.1.conv", "in channel 3"),
    "activation": ("/blocks/blocks.2/act/Relu", op("Sigmoid"), "blocks.2.act", "PyTorch's relu"),
    "left out": (
        "/blocks/blocks.0/act/Relu",
        op("Identity"),
        "blocks.0.act",
        "leaves out the relu",
    ),
    "residual": ("/blocks/blocks.1/Add", op("Sub"), "blocks.1", "PyTorch's add"),
    "epsilon": (
        "/mixer/norm/LayerNormalization",
        attribute("epsilon", 0.1),
        "mixer.norm",
        "epsilon=0.1",
    ),
    "axis": ("/mixer/Softmax", attribute("axis", 2), "mixer", "axis=2"),
    "erf": ("/mixer/act/Erf", op("Tanh"), "mixer.act", "PyTorch's gelu"),
    "last": ("/head/Gemm", attribute("beta", 0.0), "head", "beta=0"),
    "epsilon in parts": ("/mixer/norm/Add", constant(0.1), "mixer.norm", "the constant 0.1"),
}


def planted(path, *faults, opset=17):
    model, x = network()
    file = exported(model, x, path, opset)
    nodes = [next(one for one in file.graph.node if one.name == name) for name, *_ in faults]
    for node, (_, plant, *_) in zip(nodes, faults, strict=True):
        plant(node, file.graph)
    without_names(file, path)
    return look(model, x, file=path).found, [node.name for node in nodes]


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_put_at_its_node_and_its_module(tmp_path, name):
    *_, place, words = FAULTS[name]
    found, [node] = planted(tmp_path / "m.onnx", FAULTS[name], opset=14 if "parts" in name else 17)
    [fault] = found.faults
    assert (fault.node, found.is_beyond_rounding) == (node, True)
    assert fault.place.startswith(place) and words in fault.cause
    errors = {layer.name: layer.relative for layer in found.layers}
    assert errors["stem.1"] < 1e-6 < 1e-4 < errors["head"]


def test_each_of_several_faults_is_found(tmp_path):
    found, nodes = planted(tmp_path / "m.onnx", *map(FAULTS.get, ("weight", "epsilon", "last")))
    assert [fault.node for fault in found.faults] == nodes


def test_a_file_of_other_shapes_inside_is_at_fault_where_they_begin(tmp_path):
    found, [node] = planted(
        tmp_path / "m.onnx", ("/stem/stem.0/Conv", attribute("strides", [2, 2]))
    )
    assert found.faults[0].node == node and "strides=[2, 2]" in found.faults[0].cause


@pytest.mark.parametrize(
    "options", [{}, {"opset": 14}, {"do_constant_folding": False}, {"dynamic_axes": None}]
)
def test_a_sound_file_has_no_fault(tmp_path, options):
    model, x = network()
    exported(model, x[:3], tmp_path / "m.onnx", **options)
    found = look(model, x, file=tmp_path / "m.onnx").found
    assert not (found.is_beyond_rounding or found.finding)
    assert len(found.layers) > 12 and max(layer.relative for layer in found.layers) < 1e-5


def test_an_error_in_small_columns_is_not_averaged_away():
    old = np.random.default_rng(0).uniform(0.5, 1, (50, 5)) * [1e4, 1e4, 1, 1, 1]
    error = error_of(old, old * [1, 1, 0, 0, 0])
    assert error.overall < 2e-4 and error.confined_to == "columns 2 to 4" and error.beyond(1e-3)
    masked = np.where(old > 10, -3e38, old)
    assert error_of(masked, np.where(old > 10, -np.inf, 1.1 * old)).overall == pytest.approx(
        0.1, 1e-4
    )


class Branching(torch.nn.Module):
    def forward(self, x):
        parts = list(x.split(1, 1))
        return parts[0] * 2 if bool(x.sum() > 0) else parts[1] - x[:, :1]


@pytest.mark.filterwarnings("ignore")
def test_node_by_node_is_the_whole_graph_with_branches_and_sequences(tmp_path):
    model = Branching()
    exported(torch.jit.script(model), torch.ones(2, 3), path := tmp_path / "m.onnx")
    assert "If" in {node.op_type for node in onnx.load(path).graph.node}
    for x in (torch.rand(4, 3), -torch.rand(4, 3)):
        assert np.array_equal(Graph.read(path).outputs_for({"x": x.numpy()})[0], model(x))


class Wrapped(torch.nn.Module):
    def __init__(self, model, before=lambda x: x, after=lambda x: x):
        super().__init__()
        self.model, self.before, self.after = model, before, after

    def forward(self, x):
        return self.after(self.model(self.before(x)))


def test_a_file_may_take_its_channels_last_and_is_told_that_it_goes_on_too_long(tmp_path):
    model, x = network()
    shipped = Wrapped(model, lambda x: x.permute(0, 3, 1, 2), lambda x: x.softmax(1)).eval()
    exported(shipped, x.permute(0, 2, 3, 1), tmp_path / "m.onnx")
    [fault] = look(model, x, file=tmp_path / "m.onnx").found.faults
    assert fault.node == "/Softmax" and "after the model's last op" in fault.cause


def test_a_small_fault_is_told_from_the_rounding_of_its_own_node(tmp_path):
    fault = "/mixer/norm/LayerNormalization", attribute("epsilon", 5e-5)
    found, [node] = planted(tmp_path / "m.onnx", fault)
    assert [one.node for one in found.faults] == [node] and found.faults[0].error < 1e-4
    fault = "/mixer/norm/LayerNormalization", attribute("epsilon", 1.1e-5)
    [found] = planted(tmp_path / "m.onnx", fault)[0].faults
    assert found.cause == "It has epsilon=1.1e-05, and the PyTorch model has 1e-05."
    found, [node] = planted(tmp_path / "m.onnx", ("/head/Gemm", attribute("alpha", 1.00005)))
    assert [one.node for one in found.faults] == [node] and not found.is_beyond_rounding
    # This rounds by far more, since its terms cancel.
    model, x = torch.nn.LayerNorm(64).eval(), 300 + torch.randn(4, 64)
    exported(model, x, tmp_path / "m.onnx", 14)
    found = look(model, x, file=tmp_path / "m.onnx").found
    assert found.error > 1e-5 and not found.faults

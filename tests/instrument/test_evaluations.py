"""`evaluate`, `diff` and `blame` on scripts that compile, quantize or shard their model."""

import sys

import pytest
import torch

from runner.instrument.op_watcher import OpWatcher
from runner.instrument.prediction_detection import PredictionDetector
from tests.instrument.forms import Form
from tests.instrument.test_forms import printed, write

pytestmark = pytest.mark.slow
GELU = "--swap=torch.nn.functional.gelu=net.doubled_gelu"
COMMAND = ("--", sys.executable, "train.py")


def evaluate(project, *arguments, status=0):
    settings = ("task.metric=val_loss", "margin=0.001", "out=out")
    ended = project.run("evaluate", *settings, *arguments, *COMMAND)
    assert ended.status == status, ended.out + ended.err
    return [float(row["score"]) for row in project.rows()][:2]


def by_hand(project, *changes):
    return [float(printed(project.python("train.py", one), "val_loss:")) for one in changes]


def test_a_quantized_copy_is_scored_with_the_swap_that_fired_in_a_check(project):
    score = "int8 = quantized(model.eval()); model(test[:2]); output = int8(test)"
    write(project, Form(score, training=""))
    assert evaluate(project, GELU, "require=equivalent", status=1) == by_hand(
        project, "", "function"
    )


def test_a_checkpoint_of_a_compiled_model_is_loaded(project):
    loading = """
weights = {f"_orig_mod.{name}": 3 * value for name, value in Net().state_dict().items()}
model = torch.compile(model, backend="eager")
model.load_state_dict(weights, strict=False)"""
    write(project, Form(before=loading, training=""))
    assert evaluate(project, GELU) == by_hand(project, "", "function")


def test_diff_names_the_places_in_a_compiled_part_as_they_are_written(project):
    write(project, Form(before="model.encoder = torch.compile(model.encoder)"))
    found = project.run("diff", "--swap=torch.nn.ReLU=torch.nn.SiLU@encoder.2", "--json", *COMMAND)
    assert found.json()["class"] == "different" and "encoder.2" in found.out


# As torchao does, it runs ops when it is imported, and keeps a weight as int8 with a scale.
INT8 = """
import torch
from torch import nn

class Int8(torch.Tensor):
    def __new__(cls, values, scale):
        return torch.Tensor._make_wrapper_subclass(cls, values.shape, dtype=scale.dtype)
    def __init__(self, values, scale):
        self.steps, self.scale = values, scale
    def __tensor_flatten__(self):
        return ["steps", "scale"], None
    @classmethod
    def __tensor_unflatten__(cls, parts, *_):
        return cls(parts["steps"], parts["scale"])
    def dequantize(self):
        return self.steps * self.scale
    @classmethod
    def __torch_function__(cls, op, types, args=(), kwargs=None):
        if op is nn.functional.linear:
            return op(args[0], args[1].dequantize(), *args[2:])
        with torch._C.DisableTorchFunctionSubclass():
            return op(*args, **kwargs or {})
    @classmethod
    def __torch_dispatch__(cls, op, types, args, kwargs=None):
        if op not in (torch.ops.aten.detach.default, torch.ops.aten.clone.default):
            raise NotImplementedError(op)
        return cls(op(args[0].steps), op(args[0].scale))

assert not torch.overrides.has_torch_function((torch.ones(1),))
assert torch.overrides.has_torch_function((Int8(torch.ones(1), torch.ones(())),))

def int8(old):
    new, weight = nn.Linear(old.in_features, old.out_features), old.weight.detach()
    scale = weight.abs().max() / 7
    new.weight = nn.Parameter(Int8((weight / scale).round().char(), scale), requires_grad=False)
    new.bias = old.bias
    return new
"""


def test_a_replacement_may_hold_tensor_subclasses(project):
    edit = """
if sys.argv[1:] == ["int8"]:
    import ao
    for name, layer in list(model.named_modules()):
        if isinstance(layer, nn.Linear):
            model.set_submodule(name, ao.int8(layer))"""
    write(project, Form(before=edit, training=""))
    project.write("ao.py", INT8)
    swap = "--swap=torch.nn.Linear=ao.int8"
    assert evaluate(project, swap) == by_hand(project, "", "int8")
    blamed = project.run("blame", swap, *COMMAND)
    assert blamed.status == 0 and "head.2" in blamed.out, blamed.out + blamed.err


def test_a_warm_up_is_found_though_its_outputs_ids_are_used_again():
    detector = PredictionDetector(ops := OpWatcher())
    try:
        for call in range(40):
            detector.before_model(())
            detector.after_model(call, "net", {"output": (output := torch.ones(2, 3))})
        output.argmax(1)
    finally:
        ops.stop()
    assert detector.warm_up == 39

"""Where the original op would run in the variant, the trial is refused. A sound one is not."""

import json
import sys

import pytest

from tests.instrument.forms import Form
from tests.instrument.test_forms import printed, trial, write

pytestmark = pytest.mark.slow
_SAVED_SCRIPT = """
torch.jit.save(torch.jit.script(model), file := io.BytesIO()); file.seek(0)
output = torch.jit.load(file)(test)"""
_BY_HAND = """
block = model.head[0]
output = model.head[2](model.head[1](F.gelu(block.linear(model.encoder(test)))))"""
_FROM_A_FILE = """
import torch
from net import Net
model, x = Net().eval(), torch.ones(32, 4)
torch.jit.script(model).save("scripted.pt")
torch.export.save(torch.export.export(model, (x,)), "exported.pt2")
"""


@pytest.mark.parametrize(
    ("score", "swap", "words"),
    [
        (_SAVED_SCRIPT, "function", "TorchScript copy"),
        ("output = torch.jit.load('scripted.pt')(test)", "module", "TorchScript copy"),
        ("output = torch.export.load('exported.pt2').module()(test)", "function", "exported copy"),
        (_BY_HAND, "function", "layers one by one"),
    ],
    ids=["saved script", "script from a file", "program from a file", "by hand"],
)
def test_a_model_that_is_scored_with_the_original_op_is_refused(project, score, swap, words):
    write(project, Form(score))
    project.python(project.write("prepare.py", _FROM_A_FILE))
    trial(project, swap, status=None).refused(words, "torch.nn.")


def test_a_saved_script_has_its_module_swaps(project):
    write(project, Form(_SAVED_SCRIPT))
    trial(project, "scoped_module")
    expected = printed(project.python("train.py", "scoped_module"), "val_loss:")
    assert project.scores_of("scoped_module") == [float(expected)]


def test_a_swap_of_the_layers_that_are_quantized_is_refused_unless_it_leaves_them_out(project):
    write(project, Form("model.head = quantized(model.head); output = model(test)"))
    rewrite = {"function": "torch.nn.functional.linear"}
    rewrite["with"] = "runner.models.rewrites.linear.by_hand"
    project.write("conf/variant/all.yaml", json.dumps({"rewrites": [rewrite]}))
    project.write("conf/variant/some.yaml", json.dumps({"rewrites": [rewrite | {"where": "enc*"}]}))
    trial(project, "all", status=None).refused("the quantized Linear at head.")
    trial(project, "some")
    assert list(*project.comparison()["fired"].values()) == ["encoder.0", "encoder.3.linear"]


def test_an_op_that_is_never_in_a_forward_between_two_parts_is_a_warning(project):
    call = "model.head(F.gelu(model.encoder({})))".format
    write(project, Form(f"output = {call('test')}", training=f"fit(model, lambda x: {call('x')})"))
    trial(project, "function")
    expected = printed(project.python("train.py", "function"), "val_loss:")
    assert project.scores_of("function") == [float(expected)]
    assert "between two parts" in str(project.comparison()["warnings"])


TOWERS = """
import copy, sys, torch
from torch import nn
torch.manual_seed(0)
tower = nn.Sequential(nn.Linear(4, 4), nn.ReLU())
model = nn.Sequential(tower, copy.deepcopy(tower), nn.Linear(4, 1))
if sys.argv[1:]:
    model[0][1] = nn.SiLU()
x, optimizer = torch.randn(8, 4), torch.optim.SGD(model.parameters(), 0.1)
model(x).square().mean().backward(), optimizer.step()
print("val_loss:", nn.Sequential(model, nn.Tanh())(x).square().mean().item())
"""


def test_a_scope_spreads_neither_to_a_trained_copy_nor_through_a_wrappers_names(project):
    project.write("train.py", TOWERS)
    swap = "--swap=torch.nn.ReLU=torch.nn.SiLU@0.*"
    project.trial(swap, "task.metric=val_loss", "seed=0", "--", sys.executable, "train.py")
    expected = printed(project.python("train.py", "edited"), "val_loss:")
    assert float(project.rows()[-1]["score"]) == float(expected)


def test_a_scope_reaches_a_wrapped_model_in_another_process(project):
    saving = "torch.save(model.state_dict(), sys.argv[2]); sys.exit()"
    write(project, Form(training=f"fit(model); {saving}"))
    project.write("first.py", (project.folder / "train.py").read_text())
    loading = "new = Holder(inner=Net()); new.inner.load_state_dict(torch.load(sys.argv[2]))"
    write(project, Form(f"{loading}; output = new(test)", training=""))
    project.python("first.py", "scoped_module", "weights.pt")
    expected = printed(project.python("train.py", "scoped_module", "weights.pt"), "val_loss:")

    project.write("run.sh", 'python first.py "" "$1" && python train.py "" "$1"')
    settings = ("--config-dir", "conf", "variant=scoped_module", "task.metric=val_loss", "seed=0")
    project.trial(*settings, "--", "bash", "run.sh", "{run_dir}/weights.pt")
    assert project.scores_of("scoped_module") == [float(expected)]


def test_a_teacher_from_a_file_keeps_its_own_ops_with_a_warning(project):
    before = "teacher = torch.jit.load('scripted.pt')"
    write(project, Form(before=before, training="fit(model, lambda x: model(x) + teacher(x))"))
    project.python(project.write("prepare.py", _FROM_A_FILE))
    trial(project, "module")
    expected = printed(project.python("train.py", "module"), "val_loss:")
    assert project.scores_of("module") == [float(expected)]
    assert "such as a teacher" in str(project.comparison()["warnings"])


def test_an_op_in_an_autograd_function_is_named(project):
    function = """
class Gelu(torch.autograd.Function):
    forward = staticmethod(lambda context, x: F.gelu(x))
    backward = staticmethod(lambda context, gradient: gradient)
model.head.register_forward_pre_hook(lambda _, args: Gelu.apply(*args))"""
    write(project, Form(before=function))
    trial(project, "function")
    assert "an autograd.Function in head," in str(project.comparison()["warnings"])

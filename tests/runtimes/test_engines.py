"""One suite for every runtime, from the model and from the user's own file."""

import importlib.util
import sys

import pytest
import torch
from torch import nn

from runner.analysis.errors import InputError
from runner.runtimes.choice import runtime_for
from runner.runtimes.spec import RuntimeSpec
from tests.runner.evaluations import evaluate, set_up
from tests.runtimes.networks import exported, look, network

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]
PACKAGES = ["onnxruntime", "openvino", "executorch", "tvm"]


def traced(model, examples):
    return torch.jit.trace(model, examples, strict=False)


@pytest.fixture(params=[*PACKAGES, "own"])
def runtime(request, monkeypatch):
    if request.param == "own":
        monkeypatch.setitem(sys.modules, "my_runtime", sys.modules[__name__])
        return "my_runtime.traced"
    if not importlib.util.find_spec(request.param):
        pytest.skip(f"{request.param} is not installed")
    return request.param


class TwoHeads(nn.Module):
    def __init__(self, act=torch.tanh):
        super().__init__()
        self.conv, self.act = nn.Conv2d(3, 4, 3), act

    def forward(self, image, shift, scale=1):
        x = self.act(self.conv(image)) * scale
        return {"logits": x.mean((2, 3)) - shift, "map": x}


def test_it_returns_what_the_model_does(runtime):
    model, running = TwoHeads().eval(), runtime_for(RuntimeSpec(runtime))
    for count in (3, 2):
        image = torch.randn(count, 3, 6, 6).to(memory_format=torch.channels_last)
        given = {"shift": torch.randn(count, 4), "image": image, "scale": 2}
        with torch.no_grad():
            torch.testing.assert_close(running(model, model, (), given), model(**given))


def own_file(runtime, model, x, folder):
    if runtime in ("onnxruntime", "openvino"):
        exported(model, x, path := folder / "m.onnx", dynamic_axes=None)
    program = torch.export.export(model, (x,))
    if runtime == "openvino":
        import openvino

        openvino.save_model(openvino.Core().read_model(path), path := folder / "m.xml", False)
    elif runtime == "executorch":
        from executorch.exir import to_edge

        (path := folder / "m.pte").write_bytes(to_edge(program).to_executorch().buffer)
    elif runtime == "tvm":
        import tvm
        from tvm.relax.frontend.torch import from_exported_program

        tvm.compile(from_exported_program(program), "llvm").export_library(
            str(path := folder / "m.so")
        )
    return path


def test_the_users_file_is_run_and_its_fault_is_placed_where_values_are_shown(runtime, tmp_path):
    if "." in runtime:
        pytest.skip("a function has no file")
    model, x = network()
    model.mixer = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())
    path = own_file(runtime, model, x if runtime == "tvm" else x[:3], tmp_path)
    sound = look(model, x, runtime, path).found
    assert not sound.is_beyond_rounding and bool(sound.layers) == (runtime != "executorch")
    model.blocks[1].conv.weight.data *= 1.05
    found = look(model, x, runtime, path).found
    assert found.is_beyond_rounding
    assert ("shows no values" if runtime == "executorch" else "blocks.1.") in found.finding
    path.write_bytes(b"no model")
    with pytest.raises(InputError, match="cannot load"):
        runtime_for(RuntimeSpec(runtime, str(path.rename(path.with_stem("damaged")))))


class Lacking(nn.Module):
    def forward(self, x):
        return torch.special.zeta(x.abs() + 2, 1.0)


def test_an_op_that_it_lacks_is_named_with_its_module_and_a_target(runtime):
    if "." in runtime:
        pytest.skip("a function names its own")
    model = TwoHeads(Lacking()).eval()
    message = r"lacks special_zeta in act\..*\n  unsupported: \[special_zeta\]\n"
    with pytest.raises(InputError, match=message):
        runtime_for(RuntimeSpec(runtime))(
            model, model, (torch.ones(2, 3, 6, 6), torch.ones(2, 4)), {}
        )


def test_a_failed_export_names_the_module_and_a_remedy():
    class Gate(nn.Module):
        def forward(self, x):
            return x if x.sum() > 0 else -x

    model = nn.Sequential(nn.Linear(2, 2), nn.Sequential(Gate()))
    with pytest.raises(InputError, match=r"at 1\.0, a Gate, in test_engines.py:\d+ .*torch.where"):
        runtime_for(RuntimeSpec("onnxruntime"))(model, model, (torch.ones(3, 2),), {})


def test_each_is_an_arm_of_one_command_and_contacts_nothing(project):
    set_up(project)
    project.write(
        "mine.py", "def load(model, examples):\n    model[0].bias.data += 1\n    return model"
    )
    project.write("conf/variant/mine.yaml", "runtime: mine.load")
    events = "socket.connect", "socket.getaddrinfo", "urllib.Request"
    guard = f"import sys\nsys.addaudithook(lambda e, _: e in {events} and open('contact', 'w'))\n"
    project.write("ev.py", guard + (project.folder / "ev.py").read_text())
    names = [name for name in PACKAGES[1:] if importlib.util.find_spec(name)]
    variants = f"variant={','.join(names)},mine"
    evaluate(project, "--config-dir=conf", variants, "margin=0.02", "task.items=top1")
    *others, mine = project.verdict()["comparisons"]
    assert [c["verdict"] for c in others] == ["equivalent"] * len(names)
    assert all(0 < c["output_error"]["relative"] < 1e-5 for c in others)
    assert mine["verdict"] == "worse" and not (project.folder / "contact").exists()


def test_openvino_says_when_it_computes_in_another_precision(tmp_path):
    pytest.importorskip("openvino")
    model, x = nn.Linear(4, 2).half(), torch.ones(3, 4).half()
    exported(model, x, tmp_path / "m.onnx")
    running = runtime_for(RuntimeSpec("openvino", str(tmp_path / "m.onnx")))
    running(model, model, (x,), {})
    assert [note.values[2:] for note in running.notes] == [("float16", "float32")]


def test_weights_that_openvino_stores_in_float16_are_rounding(tmp_path):
    openvino = pytest.importorskip("openvino")
    model, x = network()
    exported(model, x, tmp_path / "m.onnx")
    openvino.save_model(openvino.Core().read_model(tmp_path / "m.onnx"), tmp_path / "m.xml")
    found = look(model, x, "openvino", tmp_path / "m.xml").found
    assert (found.precision, found.is_beyond_rounding) == ("float16", False) and found.error > 1e-5

"""Scripts that call another runtime themselves, against the script that calls the torch model."""

import importlib.util
import sysconfig
import venv
from pathlib import Path

import numpy as np
import pytest
import torch

from runner.analysis.outputs.preparation import prepared_how
from runner.analysis.outputs.scored_items import sketched
from runner.instrument.item_sketches import features_of, hashes_of
from tests.runtimes.networks import exported

slow = pytest.mark.slow
MODEL = """
import torch
from torch import nn
torch.manual_seed(0)
model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(144, 3, False)).eval()
"""
IN_TORCH = """
import numpy as np
from model import *
x, y = np.load("x.npy"), np.load("y.npy")
with torch.no_grad():
    guess = torch.cat([model(b).argmax(1) for b in torch.tensor(x / 255 - 0.5).float().split(25)])
print(f"accuracy: {(guess.numpy() == y).mean():.4f}")
"""
DEPLOYED = """
import numpy as np
{load}
x, y = np.load("x.npy"), np.load("y.npy")
x = x.astype("float32") / 255 - 0.5
run(np.zeros_like(x[:1]))
guess = np.array([run(np.ascontiguousarray(item[None])).argmax() for item in x])
print(f"accuracy: {{(guess == y).mean():.4f}}")
"""
LOADS = {
    "onnxruntime": """import onnxruntime
session = onnxruntime.InferenceSession("m.onnx")
run = lambda x: session.run(None, {"x": x})[0]""",
    "openvino": """import openvino
compiled = openvino.Core().compile_model("m.onnx", "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
run = lambda x: compiled([x])[0]""",
    "executorch": """import torch
from executorch.runtime import Runtime
method = Runtime.get().load_program("m.pte").load_method("forward")
run = lambda x: method.execute([torch.from_numpy(x)])[0].numpy()""",
}


def set_up(project, runtime="onnxruntime"):
    exec(MODEL, names := {})
    x = np.random.default_rng(0).integers(256, size=(100, 3, 8, 8))
    inputs = torch.tensor(x / 255 - 0.5).float()
    np.save("x.npy", x), np.save("y.npy", names["model"](inputs).argmax(1))
    project.write("model.py", MODEL), project.write("a.py", IN_TORCH)
    project.write("b.py", DEPLOYED.format(load=LOADS[runtime]))
    exported(names["model"], inputs, "m.onnx")
    return names["model"], inputs


def compared(project, command, *words, python="python", status=0):
    against = "--against-command=python a.py"
    ended = project.run(
        command,
        against,
        f"out={'out' if command == 'evaluate' else command}",
        "threads=1",
        *words,
        "--",
        python,
        "b.py",
    )
    assert ended.status == status, ended.out + ended.err
    return ended


def stages(found):
    return [one["stage"] for one in found["differences"]]


def python_without_torch(folder):
    venv.create(folder, symlinks=True)
    [packages] = folder.glob("lib/*/site-packages")
    for pattern in ("numpy*", "onnxruntime*"):
        for path in Path(sysconfig.get_path("purelib")).glob(pattern):
            (packages / path.name).symlink_to(path)
    return str(folder / "bin/python")


@slow
def test_the_three_cases_are_told_apart_in_a_python_without_torch(project, tmp_path):
    model, inputs = set_up(project)
    python = python_without_torch(tmp_path / "bare")
    gates = (
        "margin=0.05",
        "require=equivalent",
        "max_changed=0",
        "task.items=top1",
        "task.inputs=x.npy",
    )
    compared(project, "evaluate", *gates, python=python)
    assert (
        project.comparison()["differences"] == []
        and project.comparison()["outputs"]["items"] == 100
    )

    model[0].bias.data += 0.3  # only the file changes, so a stored run would be stale
    exported(model, inputs, "m.onnx")
    ended = compared(project, "evaluate", *gates, python=python, status=1)
    assert stages(project.comparison()) == ["forward"] and project.counts() == (1, 1)
    assert "blame variant=onnxruntime variant.file=m.onnx -- python a.py" in ended.err

    project.edit("b.py", "/ 255 - 0.5", "[:, ::-1] / 255")
    found = compared(project, "diff", "--json", python=python).json()
    assert stages(found) == ["batch", "forward"]
    assert (
        "axis 1 is reversed (RGB against BGR) and it is the baseline's plus 0.5" in found["cause"]
    )

    set_up(project)
    project.edit("b.py", ".argmax()", ".argmin()")
    compared(project, "evaluate", *gates, python=python, status=1)
    c = project.comparison()
    assert (c["verdict"], stages(c), c["predictions_changed"]) == ("worse", ["evaluation"], None)

    model, inputs = set_up(project)
    exported(torch.nn.Sequential(model, torch.nn.Softmax(1)), inputs, "m.onnx")
    project.edit("b.py", ".argmax()", ".argmin()")
    ended = compared(project, "evaluate", "max_changed=0.02", python=python, status=1)
    assert stages(project.comparison()) == ["forward", "evaluation"] and "blame" not in ended.err
    assert "ends with a softmax" in ended.out and "same order" not in ended.out


@slow
@pytest.mark.parametrize("runtime", ["openvino", "executorch"])
def test_the_other_runtimes_are_watched_too(project, runtime):
    if not importlib.util.find_spec(runtime):
        pytest.skip(f"{runtime} is not installed")
    model, inputs = set_up(project, runtime)
    if runtime == "executorch":
        from executorch.exir import to_edge

        program = to_edge(torch.export.export(model, (inputs[:1],))).to_executorch()
        Path("m.pte").write_bytes(program.buffer)
    project.edit("b.py", "/ 255 - 0.5", "/ 127.5 - 1")
    compared(project, "evaluate")
    [difference] = project.comparison()["differences"]
    assert "it is the baseline's times 2. On the baseline's inputs" in difference["cause"]
    assert "agrees to" in difference["cause"]


@slow
def test_what_was_not_the_same_or_not_seen_passes_no_gate(project):
    set_up(project)
    assert compared(project, "diff", "--require=rounding").out.count("That is for all 100 items")
    project.edit("b.py", "x.astype", "x[:70].astype"), project.edit("b.py", "== y", "== y[:70]")
    compared(project, "evaluate", "margin=0.05", "require=not_worse", status=1)
    assert "scored on different items" in project.comparison()["sentence"]
    set_up(project)
    value = "onnxruntime.OrtValue.ortvalue_from_numpy(x)"
    project.edit(
        "b.py", 'run(None, {"x": x})[0]', f'run_with_ort_values(None, {{"x": {value}}})[0].numpy()'
    )
    assert "cannot be seen" in compared(project, "evaluate", "max_changed=0.5", status=1).out


@slow
def test_a_mask_that_keeps_the_padding_is_not_put_down_to_the_tokens_alone(project):
    project.write(
        "model.py",
        """
        import torch
        class Net(torch.nn.Embedding):
            def forward(self, input_ids, attention_mask):
                return (super().forward(input_ids) * attention_mask[..., None]).sum(1)
        torch.manual_seed(0)
        model, ids = Net(50, 3), torch.randint(1, 50, (80, 6))
        ids[64:, 4:] = 0
        """,
    )
    exec(Path("model.py").read_text(), names := {})
    inputs = {"input_ids": names["ids"], "attention_mask": names["ids"].sign()}
    torch.onnx.export(
        names["model"], (*inputs.values(),), "m.onnx", input_names=[*inputs], dynamo=False
    )
    project.write("a.py", "from model import *\nmodel.eval()(ids, ids.sign()).argmax(1)")
    feeds = "{'input_ids': ids.numpy(), 'attention_mask': ids.numpy() * 0 + 1}"
    session = "import onnxruntime\nonnxruntime.InferenceSession('m.onnx')"
    project.write("b.py", f"from model import *\n{session}.run(None, {feeds})")
    printed = compared(project, "diff").out
    assert "on 16 of 80 items, first on item 64: in input_ids or attention_mask" in printed
    assert "6 tokens that are not masked, and the baseline's 4. On the baseline's inputs" in printed


IMAGES = np.random.default_rng(0).uniform(size=(6, 3, 8, 8))


@pytest.mark.parametrize(
    ("new", "words"),
    [
        (255 * IMAGES, "it is the baseline's times 255"),
        (IMAGES[:, ::-1], "axis 1 is reversed (RGB against BGR)"),
        (IMAGES - np.array([1, 2, 3])[:, None, None], "plus (-1, -2, -3), along axis 1"),
        (
            2 * IMAGES.transpose(0, 2, 3, 1),
            "in the order (0, 2, 3, 1) and it is the baseline's times 2",
        ),
        (IMAGES.transpose(0, 2, 3, 1).reshape(IMAGES.shape), "a reshape in place of a transpose"),
        (IMAGES.round(1), "otherwise"),
    ],
)
def test_how_inputs_were_prepared(new, words):
    assert words in prepared_how(IMAGES, new, "otherwise")
    assert prepared_how(IMAGES, np.roll(new, 1, 0), "otherwise") is None


def test_an_array_is_sketched_as_a_tensor_is():
    tokens, images = torch.randint(99, (5, 17)), torch.randn(5, 3, 50, 41)
    for batch, real in ((tokens, tokens > 30), (images, None)):
        own = sketched("", batch.numpy(), None if real is None else real.numpy())
        assert own.hashes.tolist() == hashes_of(batch.flatten(1), real).tolist()
        assert own.features == pytest.approx(features_of(batch.flatten(1)).numpy(), abs=1e-4)

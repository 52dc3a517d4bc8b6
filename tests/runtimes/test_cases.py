"""Exported and quantized files, as users have them, through the commands."""

import shutil
from pathlib import Path

import onnx
import pytest

from tests.project import EXPORTERS

pytestmark = [pytest.mark.slow, pytest.mark.preload(*EXPORTERS)]
OWN_FILE = "variant=onnxruntime", "variant.file=b.onnx"


@pytest.fixture
def case(project):
    def copy(name):
        shutil.copytree(Path(__file__).parent / "cases" / name, project.folder, dirs_exist_ok=True)
        if (project.folder / "prepare.py").exists():
            project.python("prepare.py")
        return project

    return copy


def run(project, command, *words, script="eval.py", status=0):
    ended = project.run(command, "out=out", "threads=1", *words, "--", "python", *script.split())
    assert ended.status == status, ended.out + ended.err
    return ended


def test_float16_file(case):
    project = case("float16_file")
    ended = run(
        project, "evaluate", *OWN_FILE, "margin=0.01", "task.items=top1", script="eval_torch.py"
    )
    c = project.comparison()
    assert c["verdict"] == "worse" and c["gap"] == pytest.approx(0.757 - 0.918, abs=0.03)
    assert "/norm2/ReduceSum (ReduceSum), in the module norm2. It overflows float16" in ended.out
    layers = {layer["name"]: layer["relative"] for layer in c["outputs"]["layers"]}
    assert layers["second"] < 0.01 < layers["last"]
    found = run(
        project, "diff", *OWN_FILE, "--json", "--require=edge", script="eval_torch.py", status=1
    ).json()
    assert [(one["stage"], one["place"]) for one in found["differences"]] == [("forward", "norm2")]
    # The script's own session computes it in float32.
    run(
        project,
        "evaluate",
        "--extra-args=--model b.onnx",
        "margin=0.01",
        "require=not_worse",
        status=1,
    )
    assert "b.onnx in its own float16, since ONNX Runtime" in project.comparison()["sentence"]


def test_one_scale(case):
    project = case("one_scale")
    found = run(project, "blame", *OWN_FILE, "--json").json()
    assert (
        found["keep_float"] == ["/Concat"] and "rounds columns 2 to 4 to zero" in found["finding"]
    )
    assert found["after"]["error"] < 0.02 < 0.5 < found["before"]["error"]
    run(
        project,
        "evaluate",
        "--config-dir=out",
        "variant=onnxruntime_repaired",
        "margin=0.02",
        "require=equivalent",
    )

    printed = run(project, "blame", "variant=int8").out
    assert "nodes_to_exclude=['/Concat']" in printed and "variant=int8_repaired" in printed
    repaired = "--config-dir=out", "variant=int8_repaired", "margin=0.02", "require=equivalent"
    run(project, "port", *repaired, "export=int8.onnx", "--batch-size=4")
    file = onnx.load(project.folder / "int8.onnx")
    assert "QuantizeLinear" in {node.op_type for node in file.graph.node}
    assert file.graph.input[0].type.tensor_type.shape.dim[0].dim_value == 4


@pytest.mark.extras("plots")
def test_preprocessing(case):
    project = case("preprocessing")
    ended = run(project, "evaluate", "--against-command=python a.py", "margin=0.01", script="b.py")
    c = project.comparison()
    [difference] = c["differences"]
    assert c["verdict"] == "worse" and c["gap"] < -0.2 and difference["stage"] == "batch"
    assert "The inputs differ from the first item on" in ended.out
    assert float(difference["cause"].rpartition("model.onnx agrees to ")[2][:-1]) < 1e-6
    assert (project.folder / "out/seedtrial-plots/1-items.png").exists()


@pytest.mark.preload(*EXPORTERS, "transformers.models.gpt2.modeling_gpt2")
@pytest.mark.parametrize("opset", [None, 14])
def test_gpt2_export(case, opset):
    project = case("gpt2_export")
    flags = [f"--opset={opset}"] if opset else []
    run(project, "port", "--target=npu.yaml", "margin=0.01", *flags, script="gen.py")
    file = onnx.load(project.folder / "out/model.onnx")
    assert project.comparison()["verdict"] == "equivalent"
    assert not {"Erf", "Gelu", "LayerNormalization"} & {node.op_type for node in file.graph.node}
    assert not opset or [one.version for one in file.opset_import if not one.domain] == [opset]

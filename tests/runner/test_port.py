"""`port`, checked by running the file that it writes."""

import shlex
import subprocess
import sys

import pytest
import torch
import yaml
from torch import nn

import runner
from runner.analysis.numerics.target_files import read_target
from runner.runtimes.exporting import lower
from tests.project import EXPORTERS, QUICK, ROOT
from tests.runner.evaluations import SCRIPT, F, set_up

pytestmark = pytest.mark.preload(*EXPORTERS)
slow = pytest.mark.slow
IMAGES = """
import torch
from torch import nn

class Gate(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix, self.gain = nn.Conv2d(6, 6, 1), 2.0

    def forward(self, x):
        return x * self.mix(x).softmax(1) * self.gain

def net():
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv2d(3, 6, 3), nn.BatchNorm2d(6), nn.MaxPool2d(3, 2, 1), nn.Hardswish(True), Gate(),
        nn.MaxPool2d(2), nn.Upsample(scale_factor=4, mode="bilinear"),
        nn.Upsample(scale_factor=2, mode="bilinear"), nn.AdaptiveAvgPool2d(2), nn.Flatten(),
        nn.Linear(24, 5),
    )
    model(torch.randn(9, 3, 16, 16) + 1)
    return model.eval()
"""


def port(project, target, *settings, status=0, command=("--", "python", "ev.py")):
    project.write("target.yaml", target)
    ended = project.run("port", "--target=target.yaml", "out=out", "threads=1", *settings, *command)
    assert ended.status == status, ended.out + ended.err
    return ended


def nodes(path):
    import onnx

    model = onnx.load(path)
    onnx.checker.check_model(model)
    return list(model.graph.node)


def run_onnx(path, **inputs):
    import onnxruntime

    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return torch.tensor(session.run(None, {name: x.numpy() for name, x in inputs.items()})[0])


def set_up_images(project):
    project.write("images.py", IMAGES)
    project.write(
        "ev.py",
        """
        from images import *
        model = torch.load("m.pt", weights_only=False).requires_grad_(False)
        torch.manual_seed(0)
        loss = sum(model(torch.randn(1, 3, size, 16)).square().mean() for size in (16, 20, 16))
        print("loss:", float(loss))
        """,
    )
    sys.path.insert(0, str(project.folder))
    import images

    torch.save(model := images.net(), "m.pt")
    return model


def test_a_replacement_that_needs_another_and_too_few_items(project):
    old, _, _ = set_up(project)
    ended = port(
        project, "unsupported: [gelu, erf]", "margin=0.001", "task.items=top1", "export=m.onnx"
    )
    assert "gelu by gelu_erf and erf_polynomial (not exact" in ended.out
    assert not {node.op_type for node in nodes("m.onnx")} & {"Gelu", "Erf"}
    x, _ = torch.load("data.pt")
    for rows in (1, 600):
        torch.testing.assert_close(
            run_onnx("m.onnx", input=x[:rows]), old[:rows], rtol=0, atol=1e-4
        )
    c = project.comparison()
    assert (c["verdict"], c["predictions_changed"]) == ("inconclusive", 0)
    assert " port " in project.verdict()["command"]
    assert len(yaml.safe_load((project.folder / "out/variant.yaml").read_text())["rewrites"]) == 2


@slow
def test_a_weight_that_is_computed_is_no_model_of_its_own(project):
    normed = "nn.utils.parametrizations.weight_norm(model[0]).weight\nright = []"
    set_up(project, SCRIPT.replace("right = []", normed))
    port(project, "unsupported: [gelu]", "margin=0.01")
    assert project.comparison()["verdict"] == "equivalent"


@slow
def test_an_evaluation_that_crashes_leaves_no_file(project):
    set_up(project, SCRIPT + "\nraise OSError('a late fault')\n")
    ended = port(project, "unsupported: [gelu]", "export=m.onnx", status=3)
    assert "m.onnx is not written" in ended.err and not list(project.folder.glob("**/m.onnx"))


@slow
def test_a_size_beyond_which_the_file_does_not_hold_is_named(project):
    own = """
class Net(nn.Sequential):
    def forward(self, x):
        return super().forward(x if x.shape[0] <= 128 else x / 2)
model, (x"""
    set_up(project, SCRIPT.replace("model, (x", own).replace("net()", "net(Net)"))
    ended = port(project, "unsupported: [gelu]")
    assert "x (from 1 to 128, 8)" in ended.out and "ONNX does not check" in ended.out


def set_up_own(project, forward, shapes, parts="None"):
    """A model whose forward gives `forward`, and a script that runs it on those shapes."""
    own = f"""
        import torch
        import torch.nn.functional as F
        from torch import nn

        class Part(nn.Module):
            def __init__(self, function, table=None, hook=None):
                super().__init__()
                self.function, self.table = function, table
                if hook:
                    self.register_forward_hook(hook)

            def forward(self, x):
                return self.function(x) if self.table is None else x * self.table[0]

        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.gain, self.parts = nn.Parameter(torch.ones(1)), {parts}

            def forward(self, x):
                x, n = x * self.gain, x.shape[-1]
                return {forward}
        """
    project.write("own.py", own)
    score = f"sum(model(torch.randn(shape)).square().mean() for shape in {shapes})"
    start = "from own import *\nmodel = Net().eval().requires_grad_(False)\ntorch.manual_seed(0)\n"
    project.write("ev.py", f"{start}print('loss:', float({score}))")
    names = {}
    exec((project.folder / "own.py").read_text(), names)
    return names["Net"]().eval()


@slow
@pytest.mark.parametrize(
    ("forward", "suffix", "sizes", "warns"),
    [
        ("(F.pad(x, (0, 8 - n % 8)) if n % 8 else x).mean(1)", "onnx", "8 or 16 or 24", True),
        ("(F.pad(x, (0, 8 - n % 8)) if n % 8 else x).mean(1)", "pt2", "8 or 16 or 24", False),
        ("(x - x.mean(1, True) if n > 1 else x).amax(1)", "pt2", "1)", True),
    ],
)
def test_sizes_at_which_the_model_takes_another_path_are_named(
    project, forward, suffix, sizes, warns
):
    set_up_own(project, forward, [(4, 5), (4, 11)])
    ended = port(project, "unsupported: [gelu]", f"export=m.{suffix}")
    assert f"x (any, any but {sizes}" in ended.out
    assert ("gives other outputs" in ended.out) == warns


@slow
def test_pools_in_ceil_mode_at_any_size(project):
    pools = "F.avg_pool2d(F.max_pool2d(x, 2, 2, 1, ceil_mode=True), 2, ceil_mode=True).cumsum(1)"
    model = set_up_own(project, pools, [(4, 3, 12, 12), (4, 3, 18, 24)])
    ended = port(project, "unsupported: [max_pool2d, avg_pool2d, cumsum]", "export=m.onnx")
    assert "Warning: at" not in ended.out and "cumsum_matmul holds for finite inputs" in ended.out
    for size in range(4, 12):
        x = torch.randn(2, 3, size, size + 1)
        torch.testing.assert_close(run_onnx("m.onnx", x=x), model(x))


@slow
def test_whole_modules_share_a_node_only_if_all_but_their_weights_are_the_same(project):
    parts = "Part(F.gelu), Part(F.silu), Part(F.gelu), Part(None, [2]), Part(None, [3])"
    parts += ", Part(None, torch.tensor([4.0])), Part(None, torch.tensor([5.0]))"
    model = set_up_own(project, "self.parts(x)", [(4, 5)], f"nn.Sequential({parts})")
    port(project, "unsupported: [gelu]\nwhole: [Part]", "export=m.onnx")
    kinds = [node.op_type for node in nodes("m.onnx") if node.domain]
    assert kinds == ["part", "part_2", "part", "part_3", "part_4", "part_5", "part_6"]
    x = torch.randn(7, 5)
    torch.testing.assert_close(run_onnx("m.onnx", x=x), model(x), rtol=1e-4, atol=1e-4)


@slow
def test_a_file_that_is_another_model_is_refused(project):
    set_up_own(project, "self.parts(x)", [(4, 5)], "Part(F.gelu, hook=lambda m, x, y: y * 2)")
    ended = port(project, "unsupported: [gelu]\nwhole: [Part]", "export=m.onnx", status=2)
    assert "loses its hooks" in ended.err and not list(project.folder.glob("**/*.onnx"))


@slow
@pytest.mark.parametrize("suffix", ["onnx", "pt2"])
def test_constants_and_sizes_need_no_op_of_the_target(project, suffix):
    set_up_images(project)
    project.edit("ev.py", "(16, 20, 16)", "(16, 16)")
    ops = "convolution, max_pool2d_with_indices, add, sub, mul, div, clamp, exp, sum, amax, addmm"
    target = f"supported: [{ops}, mm, bmm, view, permute, expand, clone]\nunsupported: [maximum]"
    port(project, target, "margin=0.001", f"export=m.{suffix}")
    assert project.comparison()["output_error"]["relative"] < 1e-5
    if suffix == "onnx":
        assert not {node.op_type for node in nodes("m.onnx")} & {"Max", "Range", "Softmax"}
    else:
        assert "arange" not in str(runner.load_program("m.pt2").graph)


@slow
def test_what_cannot_be_removed_is_named_and_no_file_is_left(project):
    set_up(project)
    port(project, "unsupported: [softmax]", "export=m.onnx")
    earlier = (project.folder / "m.onnx").read_bytes()
    project.write(".unfinished-1/m.onnx", "left by a kill"), project.write(".unfinished-1.lock", "")
    ended = port(project, "unsupported: [gelu, erf, tanh, sigmoid, exp]", "export=m.onnx", status=1)
    assert "aten.gelu.default in 1, 4" in ended.out and "gelu_tanh needs tanh" in ended.out
    assert not list(project.folder.glob("**/*.onnx")) and not list(
        project.folder.glob(".unfinished*")
    )
    assert {path.suffix for path in project.folder.glob("out/*.*")} == {".previous"}
    assert (project.folder / "m.onnx.previous").read_bytes() == earlier
    project.write("mine.onnx", "the user's own")
    port(project, "unsupported: [addmm, convolution]", "export=mine.onnx", status=1)
    assert (project.folder / "mine.onnx").read_text() == "the user's own"


@slow
def test_own_rewrites_come_first_and_a_loss_leads_to_blame(project):
    set_up(project)
    ended = port(
        project,
        "unsupported: [gelu]",
        f"--swap={F}.gelu=ops.relu",
        "margin=0.001",
        "require=not_worse",
        status=1,
    )
    assert "Relu" in {node.op_type for node in nodes("out/model.onnx")}
    assert project.comparison()["verdict"] == "worse" and "at fault" in ended.out


@slow
def test_an_inexact_rewrite_that_costs_accuracy_leads_to_a_trial(project):
    set_up(project)
    project.edit(
        "ev.py",
        "accuracy: {sum(right) / len(right):.5f}",
        "accuracy: {-(model(x) - torch.load('old.pt')).abs().mean():.6f}",
    )
    names = {}
    exec((project.folder / "fixed.py").read_text(), names)
    torch.save(names["net"]()(torch.load("data.pt")[0]).detach(), "old.pt")
    ended = port(project, "unsupported: [gelu, erf, tanh, exp]", "margin=0.001")
    assert "gelu by gelu_sigmoid" in ended.out and project.comparison()["verdict"] == "worse"
    words = shlex.split(ended.out.splitlines()[-1])
    variant = "variant=out/variant.yaml"
    assert words[0] == "seedtrial" and words[-3:] == [variant, "--", "YOUR_TRAINING_COMMAND"]
    assert project.run("evaluate", "out=again", variant, "--", "python", "ev.py").status == 0
    assert project.comparison("again")["gap"] == pytest.approx(project.comparison()["gap"], 1e-2)


@slow
@pytest.mark.parametrize("suffix", ["onnx", "pt2"])
def test_conditions_whole_modules_and_sizes_that_vary(project, suffix):
    model = set_up_images(project)
    target = """
        unsupported:
          - batch_norm
          - hardswish
          - softmax
          - max_pool2d if padding > 0
          - upsample_bilinear2d if scale > 2
        whole: [Gate]
        """
    ended = port(project, target, "margin=0.001", f"export=m.{suffix}")
    assert "by max_pool_unpadded (exact" in ended.out and "by batchnorm_fold" in ended.out
    assert project.comparison()["verdict"] == "equivalent"
    x = torch.randn(3, 3, 28, 16)
    if suffix == "onnx":
        found, kinds = run_onnx("m.onnx", input=x), [node.op_type for node in nodes("m.onnx")]
        assert [kinds.count(op) for op in ("gate", "Resize", "MaxPool", "Conv", "Softmax")] == [
            1,
            1,
            2,
            1,
            0,
        ]
        pads = [
            a.ints
            for n in nodes("m.onnx")
            if n.op_type == "MaxPool"
            for a in n.attribute
            if a.name == "pads"
        ]
        assert not any(map(any, pads))
    else:
        torch.save(x, "x.pt")
        code = "import runner, torch; p = runner.load_program('m.pt2'); print(p.graph)\n"
        code += "torch.save(p.module()(torch.load('x.pt')), 'y.pt')"
        graph = subprocess.check_output([sys.executable, "-c", code], text=True)
        assert graph.count("seedtrial_whole.gate") == 1 and "softmax" not in graph
        found = torch.load("y.pt")
    torch.testing.assert_close(found, model(x), rtol=1e-4, atol=1e-5)
    assert torch.allclose(runner.apply(model, "out/variant.yaml")(x), model(x), atol=1e-5)


@slow
def test_our_unet_with_its_l2norm_whole_goes_into_tvm(project):
    frontend = pytest.importorskip("tvm.relax.frontend.torch")
    target = "unsupported: [linalg_vector_norm, upsample_bilinear2d]\nwhole: [L2Norm]"
    port(project, target, "export=unet.pt2", "margin=0.01", *QUICK, command=())
    assert project.comparison()["output_error"]["relative"] < 1e-5
    names = {}
    exec((ROOT / "examples/tvm_import.py").read_text(), names)
    program = runner.load_program("unet.pt2")
    module = frontend.from_exported_program(
        program, custom_convert_map={"l2norm.default": names["convert"]}
    )
    assert module["main"].script().count("l2norm") == 1


@pytest.mark.parametrize(
    ("text", "places"),
    [
        ("unsupported: [max_pool2d if padding > 0]", {"0"}),
        ("unsupported: max_pool2d if stride = 2 and ceil_mode == true, silu", {"1", "3"}),
        ("supported: [max_pool* if padding=0, upsample* if scale <= 2, sigmoid, mul]", {"0", "2"}),
    ],
)
def test_conditions_on_arguments(folder, text, places):
    pools = nn.MaxPool2d(3, 1, (0, 1)), nn.MaxPool2d(2, ceil_mode=True)
    model = nn.Sequential(*pools, nn.Upsample(scale_factor=(2, 3), mode="bilinear"), nn.SiLU(True))
    target = read_target(folder.write("t.yaml", text))
    calls = lower(model, (torch.zeros(1, 1, 8, 8),), {})
    assert {call.place for call in target.offending(calls)} == places


@pytest.mark.parametrize(
    ("condition", "places"), [("= 1", {"0", "1"}), ("!= -1", {"0", "1"}), ("= -1", {"2"})]
)
def test_a_dim_counts_from_either_end(folder, condition, places):
    model = nn.Sequential(nn.Softmax(1), nn.Softmax(-3), nn.Softmax(3))
    target = read_target(folder.write("t.yaml", f"unsupported: [softmax if dim {condition}]"))
    calls = lower(model, (torch.zeros(1, 2, 3, 4),), {})
    assert {call.place for call in target.offending(calls)} == places


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("unsupported: [max_pool2d if pading > 0]", "Did you mean padding?"),
        ("unsupported: [max_pool2d if padded]", "cannot read 'padded'"),
        ("whole: [L2Norm]", "lists no ops"),
    ],
)
def test_a_wrong_target_is_refused(folder, text, words):
    folder.write("t.yaml", text)
    folder.run("port", "--target=t.yaml").refused(words)

"""Other runtimes as variants."""

import pytest
import torch

from tests.project import EXPORTERS, QUICK
from tests.runner.evaluations import MODEL, SCRIPT, F, evaluate, set_up

pytestmark = pytest.mark.preload(*EXPORTERS)
slow = pytest.mark.slow


def fixed_model():
    names = {}
    exec(MODEL, names)
    return names["net"]()


def test_a_cast_model_and_the_users_own_onnx_file(project):
    old, new, _ = set_up(project)
    x, _ = torch.load("data.pt")
    model = fixed_model()
    model[1] = model[4] = torch.nn.ReLU()
    torch.onnx.export(
        model, x[:2], "m.onnx", input_names=["in"], dynamic_axes={"in": [0]}, dynamo=False
    )
    evaluate(project, "variant=onnxruntime", "variant.file=m.onnx", "task.inputs=data.pt")
    assert project.comparison()["output_error"]["largest"] == pytest.approx(
        (new - old).abs().max().item(), 1e-4
    )
    evaluate(project, "variant=bfloat16", "task.inputs=data.pt")
    with torch.no_grad():
        cast = fixed_model().bfloat16()(x.bfloat16()).float()
    error = project.comparison()["output_error"]
    assert error["relative"] == pytest.approx(float((cast - old).norm() / old.norm()), 0.01)
    assert project.counts() == (1, 1)


@slow
def test_an_onnx_file_with_new_weights_beside_it_is_run_again(project):
    set_up(project)
    settings = "variant=onnxruntime", "variant.file=m.onnx", "task.inputs=data.pt"
    model, errors = fixed_model(), []
    for _ in range(2):
        torch.onnx.export(model, torch.zeros(50, 8), "m.onnx", dynamo=True, verbose=False)
        evaluate(project, *settings)
        errors.append(project.comparison()["output_error"]["relative"])
        model[3].weight.data *= 2
    assert errors[0] < 1e-5 and errors[1] > 0.1
    project.edit("ev.py", ", 50)", ", 64)")
    assert "m.onnx takes batches of 50" in evaluate(project, *settings).out
    assert project.comparison()["output_error"]["relative"] == pytest.approx(errors[1], 1e-5)


@slow
def test_an_export_has_the_rewrites_and_takes_other_batch_sizes(project):
    old, new, _ = set_up(project, SCRIPT.replace(", 50)", ", 599)"))
    rewrite = f"rewrites: [{{function: {F}.gelu, with: ops.relu}}]"
    project.write("conf/variant/both.yaml", f"runtime: onnxruntime\n{rewrite}")
    evaluate(
        project, "--config-dir=conf", "variant=onnxruntime,both", "task.items=top1", "margin=0.01"
    )
    plain, both = project.verdict()["comparisons"]
    assert plain["verdict"] == "equivalent" and 0 < plain["output_error"]["relative"] < 1e-5
    assert both["output_error"]["largest"] == pytest.approx((new - old).abs().max().item(), 1e-4)


@slow
def test_what_cannot_be_exported_is_refused_with_the_reason(project):
    branching = """
class Net(nn.Sequential):
    def forward(self, x):
        return super().forward(x if x.sum() > 0 else -x)
model, (x"""
    set_up(project, SCRIPT.replace("model, (x", branching).replace("net()", "net(Net)"))
    evaluate(project, "variant=onnxruntime", status=2).refused("depends on a tensor's values")
    project.write("ev.py", "print('accuracy: 0.5')")
    evaluate(project, "variant=float16", status=2).refused("runtime never ran")


@slow
@pytest.mark.parametrize(
    ("variant", "least", "most"), [("torch_compile", 0, 1e-5), ("autocast_bfloat16", 1e-4, 0.05)]
)
def test_a_compiler_and_autocast_work_in_an_evaluation_and_in_a_trial(
    project, variant, least, most
):
    set_up(project)
    evaluate(project, f"variant={variant}")
    assert least < project.comparison()["output_error"]["relative"] < most
    project.write(
        "train.py",
        """
        from fixed import *
        model, (x, y) = net().train(), torch.load("data.pt")
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(5):
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            optimizer.step()
        print("loss:", F.cross_entropy(model(x), y).item())
        """,
    )
    project.trial(f"variant={variant}", "seed=0,1", "task.metric=loss", "--", "python", "train.py")
    old, new = project.scores_of("baseline"), project.scores_of(variant)
    assert new == pytest.approx(old, rel=most) and old[0] != old[1]
    assert (new != old) or variant == "torch_compile"


@slow
def test_autocast_in_our_loop(project):
    project.trial("variant=autocast_bfloat16", "seed=0", *QUICK)
    [old, new] = (path.read_text() for path in project.result_files())
    assert old.partition('"curve"')[2][:60] != new.partition('"curve"')[2][:60]


def test_runtimes_stay_out_of_globs_and_give_way_to_the_users_files(folder):
    from runner.config.plan import plan_for

    def variants(*settings):
        return {p.variant.variant.name: p.variant.variant for p in plan_for(settings).pairs}

    folder.write("conf/variant/float16.yaml", f"rewrites: [{{function: {F}.relu, with: {F}.silu}}]")
    own = variants("--config-dir=conf", "variant=glob(*float*)")
    assert list(own) == ["float16"] and own["float16"].runtime is None
    folder.run("variant=bfloat16").refused("runs only a trained model", "autocast_bfloat16")

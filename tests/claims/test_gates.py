"""A known difference never passes a gate, and its harmless twin always does."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import runner
from runner.inspection.blame_search import effects_alone, narrowed
from tests.runner.evaluations import FAR, evaluate, set_up

slow = pytest.mark.slow
MASK = torch.eye(4, 8, dtype=torch.bool)
# Each op, a harmless form of it, and a faulty one.
LAST_STEPS = [
    (F.silu, lambda x: x * x.sigmoid(), lambda x: x * (1.01 * x).sigmoid()),
    (lambda x: x.softmax(-1), lambda x: x.log_softmax(-1).exp(), lambda x: x.softmax(0)),
    (lambda x: x * 2, lambda x: x + x, lambda x: x + x.detach()),
    (lambda x: x.clamp(-30, 30), lambda x: F.hardtanh(x, -30, 30), lambda x: x.clone()),
    *(
        (
            lambda x: x.masked_fill(MASK, -math.inf),
            lambda x: torch.where(MASK, -math.inf, x),
            lambda x, value=value: x.masked_fill(MASK, value),
        )
        for value in (math.nan, math.inf, 0.0)
    ),
]
FIRST_STEPS = [torch.neg, lambda x: x.flip(-1), lambda x: x * 0.5, lambda x: x + 1]


@pytest.mark.parametrize("forms", LAST_STEPS)
@settings(max_examples=3)
@given(st.lists(st.sampled_from(FIRST_STEPS), max_size=2), st.integers(0, 99))
def test_generated_pairs(forms, first, seed):
    def after_the_first(last):
        def function(x):
            for step in first:
                x = step(x)
            return last(x)

        return function

    reference, twin, faulty = map(after_the_first, forms)
    inputs = (torch.randn(4, 8, generator=torch.Generator().manual_seed(seed)),)
    runner.assert_same(reference, twin, inputs, fixed_shapes=True)
    with pytest.raises(AssertionError, match="not within rounding"):
        runner.assert_same(reference, faulty, inputs, fixed_shapes=True)


@pytest.mark.parametrize(
    ("reference", "candidate"),
    [(torch.nan_to_num, torch.clone), (F.relu, lambda x: torch.where(x > 0, x, 0.0))],
)
def test_a_difference_at_nan_inputs_stands_in_the_headline(reference, candidate):
    found = runner.diff(reference, candidate, (torch.linspace(-1, 1, 8),), fixed_shapes=True)
    assert "NaN inputs" in found.hazards[0] and "NaN inputs" in str(found).splitlines()[0]


def test_integers_that_a_float_cannot_hold():
    inputs = (torch.arange(10),)
    assert runner.diff(lambda i: i // 3, lambda i: (i / 3).floor().long(), inputs).kind == "edge"
    assert runner.diff(F.one_hot, F.one_hot, inputs, fixed_shapes=True).kind == "identical"


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_large_correct_export(tmp_path):
    import onnxruntime

    model, x = nn.Conv2d(3, 8, 3).eval(), torch.randn(1, 3, 224, 224)
    torch.onnx.export(model, (x,), tmp_path / "m.onnx", dynamo=False)
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    assert runner.diff(model, session, (x,), fixed_shapes=True).within("rounding")


PREDICTIONS = [
    "out.argmax(1)",
    "out.numpy().argmax(1)",
    "out.softmax(1).numpy()[:, 1:].argmax(1) + 1",
    "(out + torch.tensor([-9.0, 0, 0])).argmax(1)",
]
AROUND = [
    ("", ""),
    ("[model(torch.randn(50, 8)) for _ in range(3)]", ""),
    ("", "(gate(batch) + 0).argmax(1)"),
    ("[gate(batch).argmax(1) for batch in x.split(50)]", ""),
]
SCRIPT = """
from fixed import *
torch.manual_seed(0)
model, gate, (x, y) = net(), net(), torch.load("data.pt")
gate[5].bias.data[0] += 100
x, y = (x[:300], y[:300]) if "half" in sys.argv else (x, y)
x, y = (x.flip(0), y.flip(0)) if "back" in sys.argv else (x, y)
right = []
with torch.no_grad():
    {before}
    for batch, labels in zip(x.split(50), y.split(50)):
        out = model(batch * 1.0000001 if "back" in sys.argv else batch)
        right += (torch.as_tensor({prediction}) == labels).tolist()
        {beside}
print(f"accuracy: {{sum(right) / len(right):.5f}}")
"""


@slow
@pytest.mark.parametrize(
    ("prediction", "around"), list(zip(PREDICTIONS, AROUND[::-1], strict=True))
)
def test_generated_scripts(project, prediction, around):
    """Between them, the rows have each way to predict and each kind of other call."""
    set_up(project, SCRIPT.format(prediction=prediction, before=around[0], beside=around[1]))
    project.write(
        "conf/variant/fault.yaml",
        "rewrites: [{function: torch.nn.functional.gelu, with: ops.relu}]",
    )
    project.write(
        "conf/variant/twin.yaml", "rewrites: [{function: torch.nn.functional.gelu, with: ops.same}]"
    )
    project.write("conf/variant/half.yaml", "args: half")
    project.write("conf/variant/back.yaml", "args: back")
    gates = "margin=0.5", "require=equivalent", "max_changed=0.001"
    ended = evaluate(project, "--config-dir=conf", "variant=fault,twin,half,back", *gates, status=1)
    required, changed = ended.out.splitlines()[-2:]
    assert [name in required for name in ("fault", "twin", "half", "back")] == [0, 0, 1, 0]
    assert [name in changed for name in ("fault", "twin", "half")] == [1, 0, 1]


@slow
def test_an_argmax_in_numpy_passes_once_the_axis_is_named(project):
    old, new, _ = set_up(project, SCRIPT.format(prediction=PREDICTIONS[1], before="", beside=""))
    share = int((old.argmax(1) != new.argmax(1)).sum()) / 600
    evaluate(project, FAR, f"max_changed={share}", status=1)
    evaluate(project, FAR, f"max_changed={share}", "task.class_axis=1")


@slow
@pytest.mark.parametrize(("late", "status"), [("False", 0), ("True", 1)])
def test_a_model_that_diff_never_saw_fails_its_gate(project, late, status):
    """The generator is first called after a backward pass; or else too late."""
    project.write("ops.py", "import torch\ndef relu(x, **_):\n    return torch.relu(x)")
    script = f"""
        import time, torch
        from torch import nn
        class Generator(nn.Sequential): pass
        critic = nn.Sequential(nn.Linear(4, 4), nn.ReLU())
        generator = Generator(nn.Linear(2, 4), nn.ReLU())
        critic(torch.randn(8, 4)).sum().backward()
        time.sleep(60 * {late})
        generator(torch.randn(8, 2)).sum().backward()
        """
    project.write("gan.py", script)
    swap = "--swap=torch.nn.functional.relu=ops.relu"
    ended = project.run(
        "diff", "--json", "--fixed-shapes", "--require=rounding", swap, "--", "python", "gan.py"
    )
    found = ended.json()
    assert (ended.status, len(found["places"])) == (status, 2 - status)
    assert ("Generator, which the code had not" in found["text"].splitlines()[0]) == bool(status)
    assert ("No trial is needed" in found["advice"]) != bool(status)


@slow
def test_a_score_from_a_file_that_the_swap_is_not_in(project):
    set_up(project)
    export = "from fixed import *; torch.onnx.export(net(), (data()[0],), 'm.onnx', dynamo=False)"
    project.python(project.write("export.py", export))
    scored = """
        from fixed import *
        import onnxruntime
        x, y = torch.load("data.pt")
        net()(x[:8])
        session = onnxruntime.InferenceSession("m.onnx")
        [out] = session.run(None, {session.get_inputs()[0].name: x.numpy()})
        print(f"accuracy: {(out.argmax(1) == y.numpy()).mean():.4f}")
        """
    project.write("ev.py", scored)
    evaluate(project, FAR, "margin=0.01", "require=not_worse", status=1)
    assert "another runtime, which lacks the rewrite" in project.comparison()["sentence"]


@pytest.mark.parametrize("culprits", [[4321], [17, 2600]])
def test_blame_searches_5000_sites_by_groups(culprits):
    sites, passes = [(0, f"layer.{n}") for n in range(5000)], []
    bad = {sites[n] for n in culprits}

    def error(group):
        passes.append(group)
        return len(bad.intersection(group)) + 1e-7 * len(group)

    effects = effects_alone(sites, error, 0.01)
    assert {group for group, effect in effects.items() if effect > 1} == {(site,) for site in bad}
    assert len(passes) < 60 and sorted(site for group in effects for site in group) == sorted(sites)
    assert narrowed([tuple(sites)], lambda groups: sites[17] in groups[0]) == [(sites[17],)]


@slow
@pytest.mark.parametrize("second", ["out['aux'].argmax(1)", "out['aux'].numpy().argmax(1)"])
def test_a_head_that_does_not_change_hides_no_other(project, second):
    script = f"""
        from fixed import *
        class Net(nn.Sequential):
            def forward(self, x):
                return {{"logits": x[:, :3] * 1, "aux": super().forward(x)}}
        with torch.no_grad():
            out = net(Net)(torch.load("data.pt")[0])
        print("accuracy:", out["logits"].argmax(1).float().mean().item() / 3), {second}
        """
    old, new, _ = set_up(project, script)
    share = int((old.argmax(1) != new.argmax(1)).sum()) / 600
    evaluate(project, FAR, f"max_changed={0.9 * share}", status=1)
    assert project.comparison()["predictions_changed"] == (None if "numpy" in second else share)


@slow
def test_diff_of_arguments_reaches_a_method_on_ranks_that_make_no_group(project):
    script = """
        import os, sys, torch
        class Net(torch.nn.Linear):
            def decode(self, x):
                return self(x.relu() if sys.argv[1:] and os.environ["RANK"] == "1" else x)
        torch.manual_seed(0)
        net, x = Net(4, 4), torch.randn(8, 4)
        net(x), net.decode(x)
        """
    project.write("run.py", script), project.write("conf/variant/b.yaml", "args: relu")
    project.write(
        "ranks.sh",
        "export LOCAL_WORLD_SIZE=2\nRANK=1 python run.py $1 &\nRANK=0 python run.py $1\nwait",
    )
    found = project.run(
        "diff", "--json", "--config-dir=conf", "variant=b", "--", "sh", "ranks.sh"
    ).json()
    assert found["class"] == "different" and "Net.decode" in found["cause"]
    assert found["differences"][0]["ranks"] == [1]


@slow
def test_items_of_a_script_that_never_turns_to_eval_mode(project):
    script = """
        import sys, torch
        x = torch.randn(400, 8, generator=torch.Generator().manual_seed(0))
        net = torch.nn.Linear(8, 1)
        for batch in x[:200].split(20 + 20 * len(sys.argv)):
            with torch.no_grad():
                taught = net(batch)  # as a teacher is called
            (net(batch) - taught).sum().backward()
        print("loss:", net(x[:200] if sys.argv[1:] else x[200:]).square().mean().item())
        """
    project.write("train.py", script), project.write("conf/variant/b.yaml", "args: leak")
    project.trial("--config-dir=conf", "variant=b", "seed=0", "--", "python", "train.py")
    assert "scored on different items (200 and 200" in project.comparison()["sentence"]

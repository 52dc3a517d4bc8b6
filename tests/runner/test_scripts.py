"""The user's own script or function."""

import math
import shutil

import pytest

from runner.analysis.errors import InputError
from runner.analysis.logs.history import ScoreQuery
from runner.analysis.logs.reading import printed_score
from tests.project import ROOT

SCRIPT = """
import argparse, json, torch, yaml
from torch import nn
import helper

parser = argparse.ArgumentParser()
parser.add_argument("--seed", type=int)
parser.add_argument("--extra", nargs="*")
options = parser.parse_args()
# before the model
model = nn.Sequential(nn.Linear(4, helper.WIDTH), nn.GELU(), nn.Linear(helper.WIDTH, 1))
optimizer = torch.optim.SGD(model.parameters(), yaml.safe_load(open("recipe.yaml"))["lr"])
for _ in range(3):
    loss = model(torch.randn(8, 4)).square().mean()
    optimizer.zero_grad(), loss.backward(), optimizer.step()
print(json.dumps({"loss": loss.item()}))
"""
MINE = ("--config-dir", "conf", "variant=mine", "seed=range(2)")
RUN = (*MINE, "task=script", "task.path=train.py")


@pytest.fixture
def project(project):
    project.write("train.py", SCRIPT)
    project.write("helper.py", "WIDTH = 8")
    project.write("recipe.yaml", "lr: 0.1")
    project.write("data/a.txt", "a")
    project.write("ops.py", "def act(x):\n    return x.relu()")
    project.write(
        "conf/variant/mine.yaml", "rewrites: [{function: torch.nn.functional.gelu, with: ops.act}]"
    )
    return project


def read(output, pattern=None, metric=None):
    return printed_score(output, ScoreQuery(metric, pattern))


@pytest.mark.parametrize(
    ("output", "settings", "value", "precision"),
    [
        ('{"acc": 0.1}\n{"acc": 0.930, "epoch": 2}\ndone\n', {}, 0.93, 0.001),
        (
            ' 50%|##\r100%|####{"acc": 9.5e-3, "f1": 1}\n{"done": 1}',
            {"metric": "acc"},
            0.0095,
            1e-4,
        ),
        ('{"val": {"acc": 0.5}}', {"metric": "val.acc"}, 0.5, 0.1),
        ("acc=0.1\n\x1b[32macc=93.25%\x1b[0m\n", {"pattern": r"acc=(\S+)"}, 93.25, 0.01),
        ("epoch 3 acc 0.75.", {"pattern": r"epoch (\d+) acc (?P<score>[\d.]+)"}, 0.75, 0.01),
    ],
)
def test_reading_a_score(output, settings, value, precision):
    score = read(output, **settings)
    assert (score.metrics[score.metric], score.precision) == (value, precision)


@pytest.mark.parametrize(
    ("output", "settings", "words"),
    [
        ("hello", {}, "printed no score"),
        ('{"acc": 1, "f1": 1}', {}, "task.metric"),
        ('{"acc": 1}', {"metric": "ac"}, "Did you mean acc"),
        ("loss 1.5e-3", {"pattern": r"loss ([\d.]+)"}, "reads only 1.5 of 1.5e-3"),
        ("3 0.5", {"pattern": r"(\d) (.*)"}, "2 groups"),
    ],
)
def test_an_unclear_score_is_refused(output, settings, words):
    with pytest.raises(InputError, match=words):
        read(output, **settings)


def test_a_script_with_no_seed_flag_is_seeded_and_paired(project):
    project.edit("train.py", "# before the model", "print(options.extra)")
    ended = project.trial(*RUN, "task.args=--extra a,b=c '$(touch x); y' {seed}")
    found = project.comparison()
    assert found["lower_is_better"] and found["gap"] and found["diff"]["class"] == "different"
    assert found["fired"] == {"torch.nn.functional.gelu -> ops.act": {"1": 3}}
    assert not any("Pairing" in warning for warning in found["warnings"])
    assert 'from: {"loss": ' in ended.err and len(set(project.scores().values())) == 4
    assert (
        "['a,b=c', '$(touch x); y', '1']"
        in next(project.folder.rglob("1.*/output.txt")).read_text()
    )


@pytest.mark.slow
def test_runs_are_reused_only_with_declared_inputs_and_until_an_edit(project):
    def trained(*settings):
        project.trial(*RUN, "seed=0", *settings)
        return project.counts()[0]

    assert [trained(), trained()] == [2, 2]
    assert [trained("task.inputs=data/*"), trained("task.inputs=data/*", "task.direction=max")] == [
        2,
        0,
    ]
    for name, expected in (
        ("ops.py", 1),
        ("train.py", 2),
        ("helper.py", 2),
        ("recipe.yaml", 2),
        ("data/a.txt", 2),
    ):
        project.write(name, (project.folder / name).read_text() + "\n")
        assert trained("task.inputs=data/*") == expected, name


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "old", "new", "status", "words"),
    [
        ("conf/variant/mine.yaml", "ops.act", "opps.act", 2, "no module opps"),
        ("conf/variant/mine.yaml", "gelu", "silu", 2, "never fires"),
        ("ops.py", "act(x)", "act(x, y)", 2, "wrong signature"),
        ("train.py", "print(", "str(", 2, "printed no score"),
        ("train.py", "# before the model", "1 / 0", 3, "ZeroDivisionError"),
        ("train.py", "# before the model", "import time; time.sleep(999)", 3, "timeout=3"),
    ],
)
def test_faults_are_refused_on_the_first_run(project, name, old, new, status, words):
    project.edit(name, old, new)
    limit = "timeout=3" if "timeout" in words else "timeout=300"
    assert words in project.trial(*RUN, "seed=range(50)", limit, status=status).err
    assert len(project.result_files()) <= 2


@pytest.mark.slow
@pytest.mark.extras("mlflow")
def test_a_script_that_fixes_its_seed_is_refused_every_time(project):
    project.edit("train.py", "# before the model", "torch.manual_seed(42)")
    for _ in range(2):
        project.trial(*RUN, "seed=range(50)", "task.inputs=data", status=None).refused(
            "fixes its own seed"
        )
    assert len(project.result_files()) == 4 and not project.finished_runs()


@pytest.mark.slow
def test_failed_pairing_is_reported(project):
    project.edit("train.py", "# before the model", "torch.seed()")
    project.trial(*RUN)
    assert "Pairing failed" in (project.folder / "out/report.html").read_text()


@pytest.mark.slow
def test_a_variant_of_args(project):
    project.write("conf/variant/mine.yaml", "args: --extra")
    project.trial(*RUN, status=None).refused("had no effect")
    project.edit("train.py", "nn.GELU()", "nn.GELU() if options.extra is None else nn.ReLU()")
    project.trial(*RUN)
    assert project.comparison()["gap"]
    assert project.run("diff", *RUN).out.splitlines()[1].startswith("different: Step 1, forward")


@pytest.mark.slow
def test_weights_that_a_module_swap_adds_are_trained(project):
    project.write("conf/variant/mine.yaml", "rewrites: [{module: torch.nn.GELU, with: ops.act}]")
    project.write("ops.py", "import torch\ndef act(old):\n    return torch.nn.PReLU()")
    project.edit(
        "train.py", "loss.item()", "sum(p.item() - 0.25 for p in model[1].parameters()) + 0.0"
    )
    project.trial(*RUN)
    assert all(float(score) for (_, arm, _), score in project.scores().items() if arm == "mine")


@pytest.mark.slow
@pytest.mark.extras("mlflow")
def test_a_script_that_logs_to_mlflow_and_keeps_checkpoints(folder, project):
    logging = "import mlflow; mlflow.start_run(run_name='its own'); mlflow.log_metric('a', 1)"
    project.edit(
        "train.py", "print(", f"{logging}\ntorch.save(model, options.extra[0] + '/net.pt')\nprint("
    )
    ended = project.spawn(*RUN, "task.args=--extra {run_dir}", "out=out")
    assert "one at a time" not in ended.err
    assert project.logged().count(("its own", "FINISHED")) == 4
    assert len(list(project.folder.rglob("run/net.pt"))) == 4


@pytest.mark.slow
def test_a_function_that_diverges_on_some_seeds(project):
    project.write(
        "job.py",
        """
        import random, torch

        def train(seed):
            model = torch.nn.Sequential(torch.nn.Linear(1, 1), torch.nn.GELU())
            model(torch.ones(1))
            broken = model[1](-torch.ones(1)) == 0 and seed % 4
            return {"acc": 1e999 * (seed - 1) if broken else random.random(), "n": 3}
        """,
    )
    project.trial(
        *MINE, "seed=range(12)", "task=function", "task.train=job.train", "task.metric=acc"
    )
    found = project.comparison()
    assert (found["verdict"], found["variant_scores"]["diverged"], found["gap"]) == ("worse", 9, 0)
    assert sum(row["status"] == "diverged" for row in project.rows()) == 9


@pytest.mark.slow
def test_diff_and_ops_on_the_example(folder):
    shutil.copytree(ROOT / "examples/own_script", folder.folder, dirs_exist_ok=True)
    script = ("--config-dir", "my_conf", "task=script", "task.path=train.py", "--json")
    assert folder.spawn("diff", *script, "variant=tanh_gelu").json()["class"] == "different"
    removed = folder.spawn("ops", *script, "variant=manual_linear").json()["removed"]
    assert {"encoder.self_attn", "encoder.linear1", "head"} < removed["aten.addmm.default"].keys()
    assert not folder.processes()


@pytest.mark.slow
def test_a_hydra_script_with_a_class_and_loader_workers_of_its_own(project, monkeypatch):
    project.write("settings/config.yaml", "width: 4\nunused: ${oc.env:WHICH,a}")
    project.write("ops.py", "import torch\ndef act(old):\n    return torch.nn.ReLU()")
    project.write("conf/variant/mine.yaml", "rewrites: [{module: train.Swish, with: ops.act}]")
    project.write(
        "train.py",
        """
        import sys, hydra, torch

        class Swish(torch.nn.Module):
            def forward(self, x):
                return x * x.sigmoid()

        @hydra.main("settings", "config", version_base="1.3")
        def main(config):
            print(config.get("unused"))
            model = torch.nn.Sequential(torch.nn.Linear(2, config.width), Swish())
            for batch in torch.utils.data.DataLoader(torch.randn(4, 2), 2, num_workers=1):
                print("score:", model.forward(batch).sum().item(), file=sys.stderr)

        main()
        """,
    )
    settings = (*RUN, "task.pattern=score: (.*)", "task.inputs=data")
    project.trial(*settings)
    assert project.comparison()["fired"] == {"train.Swish -> ops.act": {"1": 2}}
    project.write("settings/config.yaml", "width: 5")
    monkeypatch.setenv("WHICH", "b")
    assert "settings/config.yaml, $WHICH changed" in project.trial(*settings).err


@pytest.mark.parametrize(
    ("output", "settings"),
    [
        ("acc: 0.91\nacc: nan\ndone", {"pattern": r"acc: ([0-9.]+)"}),
        ("loss inf acc 0.1234\n", {"pattern": r"loss \d\.\d+ acc (\d\.\d{4})"}),
        ('{"acc": 0.91}\n{"acc": nan}', {"metric": "acc"}),
    ],
)
def test_an_earlier_epoch_does_not_stand_in_for_a_diverged_one(output, settings):
    score = read(output, **settings)
    assert math.isnan(score.metrics[score.metric])


@pytest.mark.parametrize(
    ("pattern", "label"),
    [(r"loss: \S+ top1 acc: (\S+)", "top1 acc:"), (r"loss: (\S+)", "val loss:")],
)
def test_the_direction_goes_by_the_words_before_the_score(pattern, label):
    assert read("epoch 3 val loss: 0.3 top1 acc: 0.9", pattern=pattern).label == label


@pytest.mark.slow
@pytest.mark.parametrize("steps", ["0", "3"])
def test_a_variant_that_starts_from_the_baselines_checkpoint_is_refused(project, steps):
    resume = f"""
path, steps = os.path.dirname(__file__) + f"/{{options.seed}}.pt", 3
if os.path.exists(path):
    model.load_state_dict(torch.load(path))
    loss, steps = model(torch.ones(4)).sum(), {steps}
for _ in range(steps):"""
    project.edit("train.py", "\nfor _ in range(3):", resume)
    project.edit("train.py", "print(", "steps and torch.save(model.state_dict(), path)\nprint(")
    project.edit("train.py", "import helper", "import helper, os")
    project.trial(*RUN, "task.args=--seed {seed}", "task.inputs=data", status=None).refused(
        "{run_dir}"
    )
    assert not project.result_files()


@pytest.mark.slow
def test_parallel_runs_that_share_a_checkpoint_are_refused(project):
    shared = "torch.save(1, 'best.pt'); import time; time.sleep(3); open('best.pt', 'rb')"
    project.edit("train.py", "# before the model", shared)
    project.spawn(*RUN, "seed=range(4)", "workers=2", status=None).refused("used best.pt")


@pytest.mark.slow
def test_inputs_leave_out_our_own_files_and_more_seeds_are_peeking(project):
    project.trial(*RUN, "task.inputs=.")
    project.trial(*RUN, "task.inputs=.", "seed=range(3)", "fresh=true")
    assert "extends one of 2 seeds" in str(project.comparison()["warnings"])


@pytest.mark.slow
@pytest.mark.extras("diff")
def test_a_script_with_a_module_called_runner_that_reads_our_variables(project, monkeypatch):
    monkeypatch.delenv("MLFLOW_DISABLE_TELEMETRY")
    project.write("runner.py", "import os\nOFF = os.environ['MLFLOW_DISABLE_TELEMETRY']")
    project.edit("train.py", "# before the model", "import runner; print('off:', runner.OFF)")
    project.trial(*RUN)
    assert project.comparison()["diff"]["class"] == "different"
    assert "off: true" in project.run("diff", *RUN).err

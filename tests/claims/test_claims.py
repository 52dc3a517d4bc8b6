"""Ordinary scripts on which an answer could say more than was compared, or harm a file."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.project import finish
from tests.warm_start import warm_command

slow = pytest.mark.slow
CASES = Path(__file__).parent / "cases"
F = "torch.nn.functional"


@pytest.fixture
def case(project):
    def copy(name):
        shutil.copytree(CASES / name, project.folder, dirs_exist_ok=True)
        shutil.copy(CASES / "common.py", project.folder)
        return project

    return copy


def evaluate(project, *settings, status=0, command=("eval.py",)):
    ended = project.run("evaluate", "out=out", "threads=1", *settings, "--", "python", *command)
    assert ended.status == status, ended.out + ended.err
    return ended


def commit(project):
    project.write(".gitignore", "weights/\nout/\nmlflow.db\n.seedtrial/\nbuild/\n")
    git = "git -c user.name=a -c user.email=a@example.com"
    subprocess.run(
        f"git init -q -b main && git add -A && {git} commit -qm one", shell=True, check=True
    )


def test_all_one_way(case):
    files = "fp32.csv", "int8.csv", "--metric=wer", "--weight=words"
    [c] = (
        case("all_one_way")
        .run("compare", "--items", *files, "--margin=0.01", "--json")
        .json()["comparisons"]
    )
    assert c["verdict"] == "worse" and c["pvalue"] < 0.001
    assert c["interval"] == pytest.approx([0.011, 0.023], abs=0.001)  # as a plain bootstrap gives
    assert c["margin_interval"][0] < 0


def test_text_logs(case):
    project = case("text_logs")
    ended = project.run("compare", "a", "b", "--metric=val_bpb")
    assert "the gap is -0.0031" in ended.out and "pass --unpaired" in ended.out
    found = project.run("compare", "a", "b", "--metric=val_bpb", "--unpaired", "--json").json()
    assert found["comparisons"][0]["gap"] == pytest.approx(-0.0031, abs=5e-5)
    project.run("compare", "a", "b", "--metric=bleu").refused("no number named bleu", "val_bpb")


@slow
def test_predictions_in_numpy(case):
    project = case("predictions_in_numpy")
    assert "really changed: 49 of 400" in project.python("labels.py")
    gates = "margin=0.02", "max_changed=0.005", "require=equivalent", "task.items=top1"
    ended = evaluate(project, f"--swap={F}.hardtanh=my.ht", *gates, status=1)
    c = project.comparison()
    assert c["predictions_changed"] is None and c["outputs"]["may_have_changed"] >= 49
    assert "equivalent is not met" in ended.out and "0.005 is not met" in ended.out
    assert "task.class_axis" in ended.out


@slow
def test_calibration_calls(case):
    project = case("calibration_calls")
    project.python("prepare.py")
    variant = "--config-dir=conf", "variant=b"
    evaluate(project, *variant, "margin=0.01", "task.items=top1")
    c = project.comparison()
    old, new = (round(1000 * c[arm]["mean"]) for arm in ("baseline_scores", "variant_scores"))
    assert (c["verdict"], c["seeds"]) == ("worse", 1000)
    assert old - new <= c["outputs"]["changed"] <= 2000 - old - new
    assert (
        project.run("diff", "--json", *variant, "--", "python", "eval.py").json()["class"]
        == "different"
    )


@slow
def test_two_models(case):
    project = case("two_models")
    project.python("prepare.py")
    evaluate(project, f"--swap={F}.gelu=my.gelu", "max_changed=0.001", status=1)
    assert project.comparison()["outputs"]["changed"] == 39


@slow
def test_f1(case):
    project = case("f1")
    settings = "task.metric=macro_f1", "task.item_label=label", "task.items={run_dir}/p.csv"
    swap, command = "--swap=torch.nn.GELU=torch.nn.SiLU", ("eval.py", "{run_dir}/p.csv")
    evaluate(project, swap, "margin=0.01", *settings, command=command)
    c = project.comparison()
    assert (c["metric"], c["seeds"]) == ("macro_f1", 600)
    assert c["interval"][0] < c["gap"] == pytest.approx(-0.011, abs=0.001)


@slow
def test_other_rank(case):
    command = "torchrun", "--master_addr=127.0.0.1", "--nproc_per_node=2", "train.py"
    swap = "--swap=train.positions=my.positions"
    ended = case("other_rank").run("diff", "--json", "--require=identical", swap, "--", *command)
    found = ended.json()
    assert (ended.status, found["class"]) == (1, "different")
    assert found["cause"].startswith("On rank 1") and "2 of 2 ranks" in found["covered"]


@slow
def test_other_test_set(case):
    project = case("other_test_set")
    project.edit("train.py", 'default="train"', 'default="val"')
    commit(project)
    project.edit("train.py", 'default="val"', 'default="train"')

    def trial(*settings, status):
        gate = "--against=main", "margin=1", "require=not_worse", "seed=range(3)"
        return project.trial(*gate, *settings, "--", "python", "train.py", status=status)

    trial("task.metric=Acc@1", status=2).refused("several values", "task.in_line=last")
    trial("task.metric=Acc@1", "task.in_line=last", status=1)
    c = project.comparison()
    assert c["verdict"] == "inconclusive" and "different items (400 and 256" in c["sentence"]
    trial("task.metric=val_accuracy", "task.same_items=false", status=1)  # for its few seeds
    allowed = project.comparison()
    assert allowed["verdict"] == "better" and allowed["gap"] == pytest.approx(c["gap"])


@slow
def test_baseline_overwrites(case):
    project = case("baseline_overwrites")
    commit(project)
    precious = project.write("weights/model.pt", "precious")
    project.edit("train.py", 'torch.save(m.state_dict(), "weights/model.pt")', "")
    project.edit("train.py", "Net()", "Net(torch.nn.SiLU)")
    project.write("unused.py", "")
    ended = project.trial("--against=main", "seed=0", "--", "python", "train.py", "{seed}")
    assert precious.read_text() == "precious"
    assert "unused.py, which no run loaded" in ended.out and "train.py, " not in str(
        project.comparison()["not_covered"]
    )


@slow
@pytest.mark.parametrize("how", ["copied", "linked"])
def test_installed_package(case, monkeypatch, how):
    """As pip install leaves it, and pip install -e with editable_mode=strict."""
    project = case("installed_package")
    commit(project)
    source = project.folder / "packages/net/net/__init__.py"
    site = (
        project.folder.parent / "site-packages"
        if how == "copied"
        else source.parents[1] / "build/e"
    )
    (site / "net").mkdir(parents=True)
    shutil.copy(source, site / "net") if how == "copied" else (site / "net/__init__.py").symlink_to(
        source
    )
    project.edit(source, "nn.ReLU", "nn.Identity")
    project.edit("train.py", "1e-4", "2e-4")
    monkeypatch.setenv("PYTHONPATH", str(site), prepend=os.pathsep)
    ended = project.trial(
        "--against=main",
        "task.metric=accuracy",
        "seed=0",
        "--",
        "python",
        "train.py",
        "{seed}",
        status=None,
    )
    if how == "copied":
        ended.refused("packages/net/net/__init__.py", "site-packages/net")
    else:
        assert project.comparison()["gap"] < -0.2


@slow
def test_stale(case, monkeypatch):
    project = case("stale")
    (site := project.folder / "lib/site-packages").mkdir(parents=True)
    project.edit("train.py", "steps = 20", f"steps = 20; sys.path.append({str(site)!r})")
    settings = "--swap=torch.nn.ReLU=torch.nn.SiLU", "task.metric=accuracy", "task.inputs=data"
    for name, text, trained in (
        ("notes.txt", "", 2),
        ("other/notes.py", "", 0),
        ("extra/steps.txt", "4", 2),
        ("local_settings.py", "STEPS = 8", 2),
        (site / "fastlib/__init__.py", "STEPS = 3", 2),
    ):
        project.write(name, text)
        project.trial(*settings, "seed=0", "--", "python", "train.py", "{seed}")
        assert project.counts()[0] == trained, name


@slow
@pytest.mark.parametrize("workers", [1, 2])
def test_two_trials_one_checkpoint(case, workers):
    """Runs that go one at a time take turns. Others are refused."""
    project = case("two_trials_one_checkpoint")
    project.edit("train.py", "sleep(4)", "sleep(1)")
    settings = f"--swap={F}.relu=my.relu", "seed=0,1", f"workers={workers}"
    trials = {
        steps: warm_command(
            (*settings, f"out=o{steps}", "--", "python", "train.py", "{seed}", steps),
            warm_servers=True,
        )
        for steps in ("100", "2")
    }
    # Both must have ended before the plain script, which takes no turns, writes best.pt.
    endings = {steps: finish(one, 0 if workers == 1 else None) for steps, one in trials.items()}
    for steps, ended in endings.items():
        if workers == 1:
            plain = re.search(r"[\d.]+", project.python("train.py", "1", steps))[0]
            assert {float(v) for k, v in project.scores(f"o{steps}").items() if k[2]} == {
                float(plain)
            }
        else:
            ended.refused("best.pt")


def test_a_log_of_a_cancelled_job_is_a_missing_run(case):
    project = case("text_logs")
    project.write(
        "b/train_seed42.log", "step:9 val_bpb:1.14\n*** JOB 12 CANCELLED DUE TO TIME LIMIT ***"
    )
    found = project.run("compare", "a", "b", "--metric=val_bpb", "--unpaired", "--json").json()
    assert found["partial"] and found["comparisons"][0]["variant_scores"]["runs"] == 2

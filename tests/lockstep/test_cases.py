"""The cases that the two runs' users brought, each with the answer that is right for it."""

import shutil
import subprocess

import pytest

from tests.project import ROOT

pytestmark = pytest.mark.slow
TRAIN = "--", "python", "train.py"


def case(project, name):
    source = ROOT.parent / "shared/cases/lockstep" / name
    if not source.is_dir():
        pytest.skip("The shared cases are not here.")
    shutil.copytree(source, project.folder, dirs_exist_ok=True)


def first(project, *arguments, status=0):
    ended = project.run("diff", "--json", *arguments)
    assert ended.status == status, ended.err
    found = ended.json()
    assert found["class"] == "different"
    return found["differences"][0], found


def test_accumulation(project):
    case(project, "accumulation")
    one, found = first(project, "--steps=5", "--extra-args", "--batch 1 --accum 8", *TRAIN)
    assert (one["step"], one["stage"], len(found["differences"])) == (1, "loss", 1)
    assert "mean of means" in one["cause"] and found["steps_compared"] == 5


def test_clipped_while_scaled(project):
    case(project, "clipped_while_scaled")
    one, found = first(project, "--extra-args", "--precision 16", *TRAIN)
    assert (one["step"], one["stage"], len(found["differences"])) == (1, "gradient", 1)
    assert "1.53e-5 against the baseline's 0.749" in one["cause"] and "1/65536" in one["cause"]


def test_loader(project, monkeypatch):
    case(project, "loader")
    subprocess.run(["sh", "setup.sh"], check=True)
    monkeypatch.chdir("repo")
    one, _ = first(project, "--against", "main", "--require", "identical", *TRAIN, status=1)
    assert (one["step"], one["stage"]) == (1, "batch")
    assert "different items" in one["cause"] and "a single class" in one["cause"]


def test_ranks_not_averaged(project):
    case(project, "ranks_not_averaged")
    ranks = "torchrun", "--master_addr=127.0.0.1", "--nproc_per_node=2", "train.py"
    one, found = first(project, "--against-command", "python train.py", "--", *ranks)
    assert (one["step"], one["stage"], len(found["differences"])) == (1, "ranks", 1)
    assert "DistributedDataParallel" in one["cause"] and not project.processes()


@pytest.mark.preload("lightning")
def test_scheduler_length(project):
    case(project, "scheduler_length")
    one, found = first(project, "--against-command", "python a.py", "--", "python", "b.py")
    assert (one["step"], one["stage"], len(found["differences"])) == (2, "update", 1)
    assert (
        "learning rate is 4.0e-4 against the baseline's 4.447e-4" in one["cause"]
        and "beta1" in one["cause"]
    )
    assert "so do this step's batches, outputs, losses and gradients" in found["cause"]


def test_ignored_flag(project):
    case(project, "ignored_flag")
    settings = "task.metric=val_loss", "seed=range(6)", "margin=0.01", "require=equivalent"
    command = *TRAIN, "--seed", "{seed}", "--accumulate", "4"
    ended = project.trial("--extra-args", "--fast", *settings, *command, status=2)
    ended.refused("had no effect", "diff --require identical")


def test_no_optimizer(project):
    case(project, "no_optimizer")
    project.trial(
        "--extra-args", "--amp", "task.metric=val_loss", "margin=0.01", "seed=range(6)", *TRAIN
    )
    assert (project.comparison()["verdict"], project.comparison()["seeds"]) == ("equivalent", 6)
    found = project.run("diff", "--json", "--extra-args", "--amp", *TRAIN).json()
    assert (found["class"], found["steps_compared"], found["unseen"]) == ("rounding", 30, [])

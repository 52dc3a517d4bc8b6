"""Whole trials of the built-in tasks, at a tiny size."""

import base64
import csv
import os
from pathlib import Path

import mlflow
import numpy as np
import pytest
import torch
from scipy import stats

from runner.models.unet import UNet
from runner.models.video import VideoClassifier
from tests.project import QUICK

V = "variant=chained_interp"


def test_from_a_command_to_a_verdict_in_mlflow(project):
    ended = project.trial(V, "seed=range(5)", *QUICK)
    found, scores = project.comparison(), project.scores()
    old, new = (
        [float(scores["unet", arm, s]) for s in range(5)] for arm in ("baseline", "chained_interp")
    )
    assert found["interval"] == pytest.approx(
        tuple(stats.ttest_rel(new, old).confidence_interval())
    )
    assert found["margin"] == pytest.approx(np.std(old, ddof=1))
    assert found["sentence"] in ended.out and "On the small UNet and synthetic data" in ended.out
    assert "hardly learnt" in ended.out
    assert list(project.rows()[0])[:5] == ["task", "variant", "seed", "status", "score"]
    report = (project.folder / "out/report.html").read_text()
    assert (
        report.count("data:image/png") == 4
        and "resize" in report
        and "http" not in report.replace("http-equiv", "")
    )

    client = mlflow.MlflowClient()
    runs = {run.info.run_name: run for run in client.search_runs(["1"])}
    parent, child = runs.pop(f"{found['verdict']}: chained_interp on unet"), runs["unet/baseline/0"]
    assert len(runs) == 10 and parent.data.metrics["gap"] == found["gap"]
    assert {"report.html", "runs.csv"} <= {
        a.path for a in client.list_artifacts(parent.info.run_id)
    }
    assert child.data.tags["mlflow.parentRunId"] == parent.info.run_id
    assert child.data.tags["torch"] == torch.__version__ and "cpu" in child.data.tags["device"]
    assert (
        child.data.metrics["miou"],
        child.data.params["seed"],
        child.data.params["train.steps"],
    ) == (old[0], "0", "2")
    assert len(client.get_metric_history(child.info.run_id, "loss")) == 2

    for source in (["out/scores.csv"], ["--experiment", "seedtrial"]):
        [again] = project.run("compare", "--json", *source).json()["comparisons"]
        assert (again["interval"], again["metric"]) == (pytest.approx(found["interval"]), "miou")
    [listed] = project.run("list", "--json").json()["trials"]
    assert listed["comparisons"][0]["verdict"] == found["verdict"]


@pytest.mark.slow
@pytest.mark.extras("mlflow")
def test_no_run_is_trained_or_logged_twice(project):
    project.trial(V, "seed=range(2)", *QUICK)
    project.trial(V, "seed=range(2)", *QUICK, "margin=0.5", "alpha=0.1", "workers=3", "out=other")
    assert project.counts("other") == (0, 4)
    project.trial(V, "seed=range(3)", *QUICK)
    assert project.counts() == (2, 4)
    assert any("extends one of 2 seeds" in warning for warning in project.comparison()["warnings"])
    project.trial("variant=matmul_interp", "seed=range(3)", *QUICK)
    assert project.counts() == (3, 3)
    assert len(project.finished_runs()) == len(set(project.finished_runs())) == 9
    newest = max(Path("mlruns").rglob("runs.csv"), key=os.path.getmtime)
    assert sum(bool(row["run_id"]) for row in csv.DictReader(newest.read_text().splitlines())) == 6


@pytest.mark.slow
@pytest.mark.extras("diff", "plots")
def test_a_repeat_keeps_its_plots_only_for_the_same_results_and_question(project):
    def drawn(*settings):
        project.trial(V, "seed=range(5)", *QUICK, *settings)
        plot = Path("out/seedtrial-plots/1-evidence.png").read_bytes()
        assert base64.b64encode(plot).decode() in Path("out/report.html").read_text()
        return plot, project.comparison()["support"]

    first = drawn()
    assert drawn() == first
    plot, support = drawn("margin=0.5")
    assert plot != first[0] and support == first[1]
    project.before_training("learner.model.classify.weight.data *= 2")
    plot, support = drawn("fresh=true")
    assert plot != first[0] and support != first[1]


@pytest.mark.slow
def test_fresh_trains_again_and_keeps_the_old_runs(project):
    project.trial(V, "seed=0", *QUICK)
    before = project.scores()
    project.trial(V, "seed=0", *QUICK, "fresh=true")
    assert project.counts() == (2, 0) and project.scores() == before
    assert len(project.result_files()) == 4


@pytest.mark.slow
@pytest.mark.extras("mlflow")
def test_swept_keys_are_never_pooled_and_a_variant_is_skipped_where_it_does_not_apply(project):
    ended = project.trial(
        "variant=clip_batched,manual_linear",
        "task=unet,video",
        "model.norm=batch,group",
        "seed=0",
        *QUICK,
    )
    found = [
        (c["task"], c["variant"], c["settings"]["model.norm"])
        for c in project.verdict()["comparisons"]
    ]
    assert len(found) == len(set(found)) == 6 and "Skipped clip_batched on unet" in ended.err
    assert {row["model.norm"] for row in project.rows()} == {"batch", "group"}
    assert len(project.run("compare", "--json", "out/scores.csv").json()["comparisons"]) == 6
    project.run("compare", "--experiment", "seedtrial").refused("never pooled")


@pytest.mark.slow
def test_a_decided_variant_stops_while_the_others_go_on(project):
    project.write("conf/variant/untrained.yaml", "train: {lr: 1.0e-9}")
    settings = [
        "--config-dir",
        "conf",
        "variant=untrained,reseed",
        "seed=range(15)",
        "stop=early",
        "margin=0.001",
    ]
    settings += [*QUICK, "train.steps=25", "data.test_items=16", "require=not_worse"]
    project.trial(*settings, status=1)
    stopped, other = project.verdict()["comparisons"]
    assert (stopped["verdict"], stopped["stopped_early"]) == ("worse", True)
    assert stopped["seeds"] < other["seeds"] == 15
    assert project.counts() == (30 + stopped["seeds"], 0)
    again = project.run("compare", "--json", "out/scores.csv").json()["comparisons"]
    assert again[0]["interval"] == pytest.approx(stopped["interval"])


@pytest.mark.slow
def test_stacks_are_fixed_blocks_and_resume_bit_for_bit(project):
    settings = (V, "stack=2", *QUICK)
    project.trial("seed=range(3)", *settings)
    before = project.scores()
    project.result_files()[0].unlink()
    project.trial("seed=range(3)", *settings)
    assert project.counts() == (1, 5) and project.scores() == before
    assert "other seeds" in project.trial("seed=range(4)", *settings).err
    assert project.counts() == (4, 4)


@pytest.mark.slow
@pytest.mark.extras("diff")
def test_inference_trains_only_the_baseline(project):
    project.before_training("print(learner.seed, end='', file=open('trained', 'a'))")
    trained = (project.folder / "trained").read_text
    project.trial("variant=matmul_interp", "apply=inference", "seed=range(2)", *QUICK)
    assert project.comparison()["predictions_changed"] < 0.001
    project.trial(V, "apply=inference", "seed=range(2)", *QUICK)
    assert project.comparison()["predictions_changed"] > 0 and trained() == "01"
    next(project.folder.rglob("0.*/weights.pt")).write_bytes(b"damaged")
    project.trial("variant=manual_linear", "apply=inference", "seed=range(2)", *QUICK)
    assert trained() == "010"


def test_given_weights_are_scored_over_test_items(project):
    torch.manual_seed(0)
    weights = {f"module.{name}": value for name, value in UNet(3, 4).state_dict().items()}
    torch.save({"epoch": 3, "state_dict": weights}, "net.pt")
    ended = project.trial(V, "weights=net.pt", *QUICK, "data.test_items=12")
    found = project.comparison()
    assert (found["seeds"], found["unit"], found["margin"]) == (12, "test item", None)
    assert (
        "12 paired test items" in ended.out
        and "predictions of tokens or pixels changed" in ended.out
    )
    torch.save(UNet(3, 4).state_dict(), "net.pt")
    assert (
        "the weights file changed"
        in project.trial(V, "weights=net.pt", *QUICK, "data.test_items=12").err
    )


@pytest.mark.slow
def test_few_unchanged_test_items_do_not_prove_a_small_margin(project):
    torch.save(VideoClassifier(1, 4).state_dict(), "net.pt")
    settings = (
        "variant=clip_batched",
        "weights=net.pt",
        *QUICK,
        "data.test_items=40",
        "require=equivalent",
    )
    assert "About 381 test items" in project.trial(*settings, "margin=0.01", status=1).out
    project.trial(*settings, "margin=0.1")


class Trap:
    def __reduce__(self):
        return os.mkdir, ("sprung",)


@pytest.mark.slow
def test_weights_are_loaded_safely_and_whole(project):
    torch.save({"weight": Trap()}, "net.pt")
    project.trial(V, "weights=net.pt", *QUICK, status=None).refused("could run code")
    assert not Path("sprung").exists()
    torch.save(UNet(3, 4, width=4).state_dict(), "net.pt")
    project.trial(V, "weights=net.pt", *QUICK, status=None).refused("do not fit")


@pytest.mark.slow
def test_a_monai_unet(project):
    project.write("conf/variant/relu.yaml", "rewrites: [{module: torch.nn.PReLU, with: mine.relu}]")
    project.write("mine.py", "import torch\ndef relu(old):\n    return torch.nn.ReLU()")
    model = [
        "model._target_=monai.networks.nets.UNet",
        "model.spatial_dims=2",
        "model.channels=[4,8]",
        "model.strides=[2]",
    ]
    project.spawn(
        "--config-dir", "conf", "variant=relu", "seed=range(2)", "out=out", *model, *QUICK
    )
    found = project.comparison()
    assert found["gap"] and found["diff"]["class"] == "different"
    assert "monai" in found["sentence"] and "Pairing failed" not in str(found["warnings"])


@pytest.mark.slow
def test_the_known_bug_is_found_worse_and_the_tasks_are_neither_trivial_nor_hopeless(project):
    project.spawn("variant=clip_misordered", "seed=range(10)", "out=out")
    assert project.comparison()["verdict"] == "worse"
    assert 0.5 < project.comparison()["baseline_scores"]["mean"] < 0.95
    project.spawn(V, "seed=0", "out=out")
    assert 0.5 < project.comparison()["baseline_scores"]["mean"] < 0.95


@pytest.mark.slow
@pytest.mark.extras("diff", "plots", "mlflow")
def test_the_report_runs_no_script_and_fetches_nothing(project, page):
    name = "<script>alert(1) 'é' =1+1"
    project.write(f"conf/variant/{name}.yaml", "train: {lr: 0.001}")
    project.trial(
        "--config-dir",
        "conf",
        "variant=glob([*script*,reseed])",
        "seed=range(2)",
        *QUICK,
        "experiment=it's 50% <b>",
    )
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    page.goto((project.folder / "out/report.html").as_uri())
    assert name in page.inner_text("table") and page.locator("script").count() == 0
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
    assert [url for url in requests if not url.startswith(("file:", "data:"))] == []
    again = project.run("compare", "--json", "--experiment", "it's 50% <b>", "--variant", name)
    assert again.json()["comparisons"][0]["variant"] == name

"""What format 1 stored, in `tests/format1`, opens whole. Those files are never regenerated."""

import gzip
import json
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from runner.store.files import load
from runner.store.results import Result, Results
from runner.store.tracking.logger import MlflowLogger
from runner.store.trials import Trials
from tests.project import ROOT

SAMPLE = ROOT / "tests/format1"


@pytest.fixture
def stored(project):
    shutil.copytree(SAMPLE / "results_folder", ".seedtrial")
    return project.folder / ".seedtrial"


def gap():
    return json.loads((SAMPLE / "verdict.json").read_text())["comparisons"][0]["gap"]


def test_result_and_trial_files(project, stored):
    [record] = Trials(stored).all()
    results = [Results(stored).load(name) for name in record.used]
    for result in results:
        content = json.loads(Results(stored).path(result.id).read_text())["content"]
        assert content.items() <= result.model_dump(mode="json").items()
    gaps = [r.score * (-1 if r.identity.variant == "baseline" else 1) / 2 for r in results]
    assert len(results) == 4 and sum(gaps) == pytest.approx(gap())
    assert project.run("list", "--json").json()["trials"][0]["comparisons"][0]["gap"] == gap()
    MlflowLogger("seedtrial", Trials(stored), Results(stored), print).catch_up([record.id])
    assert len(project.finished_runs()) == 4


def test_a_scripts_result_with_what_it_read():
    path = SAMPLE / "script_result.json"
    content, opened = json.loads(path.read_text())["content"], load(path, Result).model_dump()
    reads = content.pop("reads")
    assert reads["files"] and reads.items() <= opened["reads"].items()
    assert content.items() <= opened.items()


def test_scores_csv(folder):
    [found] = folder.run("compare", str(SAMPLE / "scores.csv"), "--json").json()["comparisons"]
    assert (found["gap"], found["metric"]) == (pytest.approx(gap()), "miou")


@pytest.mark.slow
def test_the_store(folder):
    with closing(sqlite3.connect("mlflow.db")) as database:
        database.executescript(gzip.decompress((SAMPLE / "mlflow.sql.gz").read_bytes()).decode())
    upgrade = [sys.executable, "-m", "mlflow", "db", "upgrade", "sqlite:///mlflow.db"]
    subprocess.run(upgrade, check=True, capture_output=True)
    [found] = folder.spawn("compare", "--experiment", "seedtrial", "--json").json()["comparisons"]
    assert found["gap"] == pytest.approx(gap())


def test_a_newer_format_is_refused_and_kept(project, stored):
    path = next(stored.glob("trials/*/trial.json"))
    path.write_text(path.read_text().replace('"format": 1', '"format": 99', 1))
    project.run("list").refused("format 99", "Upgrade")
    assert path.exists()

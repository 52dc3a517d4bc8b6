"""Every launcher, and any number of workers, gives the same scores and verdict."""

import socket

import pytest
import torch

from runner.commands.inspecting import plan_for
from runner.config.sweep import with_sweep
from runner.record.results import Results
from runner.trial.contests import Contest
from runner.trial.launchers import launcher_for
from runner.trial.ledger import Ledger
from runner.trial.schedule import Schedule
from runner.worker.bench import Bench
from runner.worker.job import Context, Job
from runner.worker.orders import Subject
from tests.project import QUICK

SETTINGS = ("variant=chained_interp", "seed=range(30)", "stop=early", "margin=0.2", *QUICK)


def same_as_one_worker(project, *launcher):
    project.trial(*SETTINGS, "results=alone", "out=alone")
    project.spawn(*SETTINGS, *launcher, "out=out")
    assert project.scores() == project.scores("alone") and project.comparison()["stopped_early"]
    assert project.comparison() == project.comparison("alone")
    assert not project.processes()


@pytest.mark.slow
def test_joblib(project):
    same_as_one_worker(project, "workers=3")


@pytest.mark.slow
def test_submitit(project):
    pytest.importorskip("submitit", reason="needs the slurm extra")
    same_as_one_worker(project, "hydra/launcher=submitit_local", "workers=2")


@pytest.mark.ray
def test_ray(project):
    pytest.importorskip("ray", reason="needs the ray extra")
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        pytest.skip("Ray is started only where there is nothing but loopback: see .ci/loopback")
    same_as_one_worker(project, "hydra/launcher=ray")


@pytest.mark.parametrize(("device", "gpus"), [("auto", 1), ("cpu", None)])
def test_slurm_asks_for_a_gpu(folder, device, gpus):
    pytest.importorskip("submitit", reason="needs the slurm extra")
    sweep = with_sweep(["hydra/launcher=submitit_slurm"], lambda sweep: sweep)
    assert plan_for(["variant=reseed", "hydra/launcher=submitit_slurm"]).pairs
    launcher = launcher_for(sweep, folder.folder, {device})
    settings = sweep.config.hydra.launcher.copy()
    settings._set_flag("readonly", False)
    launcher.configure(settings, 1)
    assert (settings.gpus_per_node, launcher.capacity(1, None)) == (gpus, 32)


def test_results_come_back_without_a_shared_disk(project, monkeypatch):
    monkeypatch.setattr(Job, "_saved", lambda *_: True)
    project.trial("variant=chained_interp", "seed=range(2)", *QUICK)
    assert len(project.result_files()) == len(project.finished_runs()) == 4


def test_live_workers_take_the_gpus_in_turn(folder, monkeypatch):
    for name, value in (("device_count", 2), ("is_available", True), ("set_device", None)):
        monkeypatch.setattr(torch.cuda, name, lambda *_, value=value: value)
    arm = plan_for(["variant=reseed"]).pairs[0].baseline
    benches = [Bench(Context.here(folder.folder, "test")) for _ in range(3)]
    assert [str(bench.device(arm)) for bench in benches] == ["cuda:0", "cuda:1", "cuda:0"]


@pytest.mark.parametrize(("workers", "runs"), [(2, 10), (4, 12), (64, 64), (500, 100)])
def test_an_early_stopping_wave_gives_every_worker_a_run(folder, workers, runs):
    plan = plan_for(["variant=reseed", "stop=early"])
    [pair], bench = plan.pairs, Bench(Context.here(folder.folder, "test"))
    subjects = [Subject(arm, bench.identify(arm)) for arm in (pair.baseline, pair.variant)]
    ledger = Ledger([Contest(pair, *subjects, None, None)], plan.seeds, Results(folder.folder), "t")
    wave = Schedule(ledger, plan.settings).wave(workers)
    assert [order.seeds for order in wave] == [(number // 2,) for number in range(runs)]

"""Every launcher, and any number of workers, gives the same scores and verdict."""

import os
import socket
from unittest import mock

import pytest
import torch

from runner.cli.inspecting import plan_for
from runner.config.sweep import with_sweep
from runner.store.results import Results
from runner.trial.launchers import launcher_for
from runner.trial.ledger import Ledger
from runner.trial.pairs import KeyedPair
from runner.trial.schedule import Schedule
from runner.worker.context import Context
from runner.worker.job import Job
from runner.worker.orders import KeyedArm
from runner.worker.warm import WarmWorker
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


@pytest.mark.parametrize(("address", "own"), [("null", True), ("local", True), ("auto", False)])
def test_a_ray_of_our_own_is_kept_on_loopback(folder, address, own):
    pytest.importorskip("hydra_plugins.hydra_ray_launcher", reason="needs the ray extra")
    settings = ["hydra/launcher=ray", f"hydra.launcher.ray.init.address={address}"]
    sweep = with_sweep(settings, lambda sweep: sweep)
    with mock.patch.dict(os.environ):
        os.environ.pop("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", None)
        launcher_for(sweep, folder.folder, {"cpu"})  # this starts no Ray
        assert (os.environ.get("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER") == "0") == own


@pytest.mark.parametrize(("device", "gpus"), [("auto", 1), ("cpu", None)])
def test_slurm_asks_for_a_gpu(folder, device, gpus):
    pytest.importorskip("submitit", reason="needs the slurm extra")
    sweep = with_sweep(["hydra/launcher=submitit_slurm"], lambda sweep: sweep)
    assert plan_for(["variant=reseed", "hydra/launcher=submitit_slurm"]).pairs
    launcher = launcher_for(sweep, folder.folder, {device})
    settings = sweep.config.hydra.launcher.copy()
    settings._set_flag("readonly", False)
    launcher.configure(settings, 1)
    assert os.stat(launcher.folder).st_mode & 0o077 == 0
    assert (settings.gpus_per_node, launcher.capacity(1, None)) == (gpus, 32)


def test_results_come_back_without_a_shared_disk(project, monkeypatch):
    monkeypatch.setattr(Job, "_saved", lambda *_: True)
    project.trial("variant=chained_interp", "seed=range(2)", *QUICK)
    assert len(project.result_files()) == len(project.finished_runs()) == 4


def test_live_workers_take_the_gpus_in_turn(folder, monkeypatch):
    for name, value in (("device_count", 2), ("is_available", True), ("set_device", None)):
        monkeypatch.setattr(torch.cuda, name, lambda *_, value=value: value)
    arm = plan_for(["variant=reseed"]).pairs[0].baseline
    workers = [WarmWorker(Context.here(folder.folder, "test")) for _ in range(3)]
    assert [str(worker.device(arm)) for worker in workers] == ["cuda:0", "cuda:1", "cuda:0"]


@pytest.mark.parametrize(("workers", "runs"), [(2, 10), (4, 12), (64, 64), (500, 100)])
def test_an_early_stopping_wave_gives_every_worker_a_run(folder, workers, runs):
    plan = plan_for(["variant=reseed", "stop=early"])
    [pair], worker = plan.pairs, WarmWorker(Context.here(folder.folder, "test"))
    keyed_arms = [KeyedArm(arm, worker.identify(arm)) for arm in (pair.baseline, pair.variant)]
    ledger = Ledger(
        [KeyedPair(pair, *keyed_arms, None, None)], plan.seeds, Results(folder.folder), "t"
    )
    wave = Schedule(ledger, plan.settings).wave(workers)
    assert [order.seeds for order in wave] == [(number // 2,) for number in range(runs)]

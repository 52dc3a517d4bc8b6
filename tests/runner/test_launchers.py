"""Every launcher, and any number of workers, gives the same scores and verdict."""

import os
import pickle
import socket
import subprocess
import sys
from unittest import mock

import pytest

from runner.cache.fingerprints import FileHashes
from runner.cache.keys import Identity
from runner.config.plan import plan_for
from runner.config.sweep import read_sweep
from runner.execution.context import Context
from runner.execution.job import Job
from runner.execution.launchers import Joblib, Local, launcher_for
from runner.execution.pool import open_pool
from runner.execution.processes import STOPPED
from runner.execution.requests import CheckedArm, Request
from runner.execution.worker import FailedError
from runner.store.results import Results
from runner.trial.pairs import CheckedPair
from runner.trial.runs import RunTable
from runner.trial.schedule import Schedule
from tests.project import QUICK, finish

SETTINGS = ("variant=chained_interp", "seed=range(30)", "stop=early", "margin=0.2", *QUICK)


def same_as_one_worker(project, start, *launcher):
    project.trial(*SETTINGS, "results=alone", "out=alone")
    finish(start(*SETTINGS, *launcher, "out=out"))
    assert project.scores() == project.scores("alone") and project.comparison()["stopped_early"]
    assert project.comparison() == project.comparison("alone")
    assert not project.processes()


@pytest.mark.slow
@pytest.mark.parametrize("launcher", [(), ("hydra/launcher=joblib",), ("hydra/launcher=basic",)])
@pytest.mark.extras("diff")
def test_on_this_machine(project, launcher):
    same_as_one_worker(project, project.start, *launcher, "workers=3")


@pytest.mark.slow
@pytest.mark.extras("diff")
def test_submitit(project):
    pytest.importorskip("submitit", reason="needs the slurm extra")
    project.warm_submitit_jobs()
    same_as_one_worker(project, project.start, "hydra/launcher=submitit_local", "workers=2")


@pytest.mark.ray
def test_ray(project):
    pytest.importorskip("ray", reason="needs the ray extra")
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        pytest.skip("Ray is started only where there is nothing but loopback: see .ci/loopback")
    same_as_one_worker(project, project.start_cold, "hydra/launcher=ray")


@pytest.mark.parametrize(("named", "kind"), [([], Local), (["hydra/launcher=joblib"], Joblib)])
def test_n_jobs_is_the_number_of_workers(folder, named, kind):
    launcher = launcher_for(read_sweep([*named, "hydra.launcher.n_jobs=7"]), folder.folder, {"cpu"})
    assert (type(launcher), launcher.capacity(1, None)) == (kind, 7)


@pytest.mark.parametrize(("address", "own"), [("null", True), ("local", True), ("auto", False)])
def test_a_ray_of_our_own_is_kept_on_loopback(folder, address, own):
    pytest.importorskip("hydra_plugins.hydra_ray_launcher", reason="needs the ray extra")
    sweep = read_sweep(["hydra/launcher=ray", f"hydra.launcher.ray.init.address={address}"])
    with mock.patch.dict(os.environ):
        os.environ.pop("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", None)
        launcher_for(sweep, folder.folder, {"cpu"})  # this starts no Ray
        assert (os.environ.get("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER") == "0") == own


@pytest.mark.slow
@pytest.mark.extras("diff", "mlflow")
def test_results_come_back_without_a_shared_disk(project, monkeypatch):
    """Each job runs where an empty disk is mounted over the results folder."""
    private = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
    if subprocess.run([*private, "mount -t tmpfs none ."], capture_output=True).returncode:
        pytest.skip("cannot mount a disk here")
    code = "import pickle, sys; job, config = pickle.load(sys.stdin.buffer); "
    code += "pickle.dump(job(config), sys.stdout.buffer)"
    on_a_node = [*private, 'mount -t tmpfs none .seedtrial && exec "$@"', "-", sys.executable]

    def call(job, config):
        sent = pickle.dumps((job, config))
        return pickle.loads(subprocess.check_output([*on_a_node, "-c", code], input=sent))

    monkeypatch.setattr(Job, "__call__", call)
    project.trial("variant=chained_interp", "seed=range(2)", *QUICK, "hydra/launcher=basic")
    assert len(project.result_files()) == len(project.finished_runs()) == 4
    assert project.comparison()["diff"] and not os.path.exists(".seedtrial/data")


@pytest.mark.parametrize(("workers", "runs"), [(2, 10), (4, 12), (64, 64), (500, 100)])
def test_an_early_stopping_wave_gives_every_worker_a_run(folder, workers, runs):
    plan = plan_for(["variant=reseed", "stop=early"])
    identities = (Identity(task="t", variant=name, config={}, environment={}) for name in "ab")
    arms = [CheckedArm(*both, None, {}, None) for both in zip(plan.arms, identities, strict=True)]
    pairs, here = [CheckedPair(plan.pairs[0], *arms)], folder.folder
    table = RunTable(pairs, plan.seeds, Results(here), "t", FileHashes(here))
    wave = Schedule(table, plan.settings).wave(workers)
    assert [request.seeds for request in wave] == [(number // 2,) for number in range(runs)]


class Count(Request):
    def answers(self, worker):
        with open("count", "a") as file:
            file.write("x")
        raise FailedError(STOPPED)


def test_a_job_that_is_requeued_after_its_wave_has_ended_runs_nothing(folder):
    """`scontrol requeue` sends SIGTERM, which submitit ignores: the job ends, and starts again."""
    with open_pool(Local(), Context.here(folder.folder, folder.folder)) as pool:
        wave = pool.start([Count()])
        assert pool.answers(wave, tries=1) == [STOPPED]
        wave.job.work(0, [0])
    assert (folder.folder / "count").read_text() == "x"

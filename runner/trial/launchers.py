"""What a trial needs to know about each of Hydra's launchers."""

import copy
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from multiprocessing import resource_tracker
from pathlib import Path
from typing import Any

import joblib
import psutil
from hydra.core.plugins import Plugins
from hydra.core.utils import JobReturn
from joblib.externals.loky.backend import resource_tracker as loky_resource_tracker
from omegaconf import DictConfig, open_dict, read_write

from hydra_plugins.seedtrial_sweeper import Sweep
from runner.analysis.errors import InputError
from runner.config.arguments import literal
from runner.worker.job import Job

_WORKER_BYTES = 600e6


class Launcher:
    """Any launcher: each job is given its own share of the orders."""

    local = False
    """Its workers are our children, and take their orders from one queue."""

    def __init__(self, sweep: Sweep, scratch: Path, devices: set[str]) -> None:
        self._context, self._scratch, self._devices = sweep.context, scratch, devices
        self._config = copy.deepcopy(sweep.config)
        self.folder = str(scratch / "launcher")

    def capacity(self, threads: int, gpu_workers: int | None) -> int:
        """How many workers `workers=auto` stands for."""
        return 1

    def configure(self, settings: DictConfig, workers: int) -> None:
        """Fit `hydra.launcher` to the trial."""

    def launch(self, job: Job, workers: int) -> Sequence[JobReturn]:
        """Blocks until every job has ended."""
        with read_write(self._config), open_dict(self._config):
            self._config.hydra.sweep.dir = self.folder.replace("${", r"\${")
            self.configure(self._config.hydra.launcher, workers)
        launcher = Plugins.instance().instantiate_launcher(self._context, job, self._config)
        folder = f"hydra.sweep.dir={literal(self.folder)}"
        return launcher.launch([[f"+job={n}", folder] for n in range(len(job.shares))], 0)

    def close(self) -> None:
        """End what the launcher has left running."""


class Joblib(Launcher):
    local = True

    def __init__(self, sweep: Sweep, scratch: Path, devices: set[str]) -> None:
        super().__init__(sweep, scratch, devices)
        self._asked: int = sweep.config.hydra.launcher.n_jobs
        # Starting one unblocks Ctrl-C in its thread, which must not be the one that starts workers.
        resource_tracker.ensure_running()
        loky_resource_tracker.ensure_running()

    def capacity(self, threads: int, gpu_workers: int | None) -> int:
        if self._asked > 0:
            return self._asked
        cores = max(joblib.cpu_count() // threads, 1)
        memory = max(psutil.virtual_memory().available // _WORKER_BYTES, 1)
        return int(min(cores, memory, gpu_workers or cores))

    def configure(self, settings: DictConfig, workers: int) -> None:
        # With one job, joblib would run it in this process.
        settings.n_jobs, settings.batch_size = max(workers, 2), "1"


class Submitit(Launcher):
    def capacity(self, threads: int, gpu_workers: int | None) -> int:
        settings = self._config.hydra.launcher
        if "array_parallelism" in settings:
            return int(settings.array_parallelism)
        return gpu_workers or max(int(joblib.cpu_count()) // threads, 1)

    def configure(self, settings: DictConfig, workers: int) -> None:
        Path(self.folder).mkdir(mode=0o700, exist_ok=True)  # its pickles hold the config's secrets
        if self._devices == {"cpu"}:
            settings.gpus_per_node = None

    def close(self) -> None:
        # A queued job that finds none ends at once.
        for pickled in Path(self.folder).rglob("*.pkl"):
            pickled.unlink(missing_ok=True)


class Ray(Launcher):
    def capacity(self, threads: int, gpu_workers: int | None) -> int:
        import ray

        asked, resources = self._config.hydra.launcher.ray.remote, ray.cluster_resources()
        needs = {"CPU": asked.get("num_cpus") or 1, "GPU": asked.get("num_gpus")}
        return max(int(min(resources.get(r, 0) / need for r, need in needs.items() if need)), 1)

    def configure(self, settings: DictConfig, workers: int) -> None:
        import ray

        if not ray.is_initialized():
            options: dict[str, Any] = dict(settings.ray.init)
            if _names_a_cluster(settings):
                ray.init(**options)
            else:
                options["address"] = "local"
                with _on_loopback(self._scratch):
                    ray.init(**options)
        if self._devices == {"cpu"} or not ray.cluster_resources().get("GPU"):
            if any(device.startswith("cuda") for device in self._devices):
                raise InputError("device=cuda, but the Ray cluster has no GPU. Use device=cpu.")
            settings.ray.remote.num_gpus = 0  # or the jobs would wait for one for ever

    def close(self) -> None:
        import ray

        ray.shutdown()


def _names_a_cluster(settings: DictConfig) -> bool:
    return (settings.ray.init.get("address") or os.environ.get("RAY_ADDRESS", "local")) != "local"


@contextmanager
def _on_loopback(scratch: Path) -> Iterator[None]:
    """Without a cluster config in its home, a new Ray asks cloud metadata addresses where it is."""
    home = str(Path.home())
    (scratch / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    os.environ["HOME"] = str(scratch)
    try:
        yield
    finally:
        os.environ["HOME"] = home


def launcher_for(sweep: Sweep, scratch: Path, devices: set[str]) -> Launcher:
    settings = sweep.config.hydra.launcher
    kinds = {"joblib": Joblib, "submitit": Submitit, "RayLauncher": Ray}
    kind = next((kind for word, kind in kinds.items() if word in settings._target_), Launcher)
    if kind is Ray:  # these are read when Ray is imported
        os.environ.setdefault("SPT_NOENV", "1")  # or its process titles erase the reaper's mark
        os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
        if not _names_a_cluster(settings):
            os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    return kind(sweep, scratch, devices)

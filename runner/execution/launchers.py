"""The Launcher interface: this machine by default, and Hydra's launchers when one is named."""

import copy
import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from multiprocessing import resource_tracker
from pathlib import Path
from typing import Any

import joblib
import psutil
from hydra.core.plugins import Plugins
from joblib.externals.loky.backend import resource_tracker as loky_resource_tracker
from omegaconf import DictConfig, open_dict, read_write

from hydra_plugins.seedtrial_sweeper import Sweep
from runner.analysis.errors import InputError
from runner.config.arguments import literal
from runner.execution.job import Job
from runner.store.files import write_whole

_WORKER_BYTES = 600e6
_OTHER_WAYS_TO_ASK_FOR_GPUS = ("gres", "gpus", "gpus_per_task", "gpus_per_node", "gpus_per_socket")


class Launcher(ABC):
    local = False
    """Its jobs end with the driver."""

    @abstractmethod
    def launch(self, job: Job[Any]) -> None:
        """Run `job.workers` jobs and wait for them. Raises if one did not end well."""

    @abstractmethod
    def capacity(self, threads: int, gpu_workers: int | None) -> int:
        """How many workers `workers=auto` stands for."""

    def environment(self) -> dict[str, str | None]:
        """Variables that this launcher changes, with the values that its jobs should have."""
        return {}

    def close(self) -> None:  # noqa: B027
        """End what the launcher has left running."""


class Local(Launcher):
    """A job only waits on its run process, so here jobs are threads, which share one queue."""

    local = True

    def __init__(self, jobs: int = -1) -> None:
        self._jobs = jobs

    def launch(self, job: Job[Any]) -> None:
        queue, errors = iter(range(len(job.requests))), []

        def work(number: int) -> None:
            try:
                job.work(number, queue)
            except Exception as error:
                errors.append(error)

        threads = [
            threading.Thread(target=work, args=(n,), daemon=True) for n in range(job.workers)
        ]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        if errors:
            raise errors[0]

    def capacity(self, threads: int, gpu_workers: int | None) -> int:
        return self._jobs if self._jobs > 0 else _room_here(threads, gpu_workers)


class HydraLauncher(Launcher):
    def __init__(self, sweep: Sweep, scratch: Path, devices: Collection[str]) -> None:
        self._context, self._scratch, self._devices = sweep.context, scratch, set(devices)
        self._config = copy.deepcopy(sweep.config)
        self.settings: DictConfig = self._config.hydra.launcher
        self.folder = scratch / "launcher"

    def launch(self, job: Job[Any]) -> None:
        with read_write(self._config), open_dict(self._config):
            self._config.hydra.sweep.dir = str(self.folder).replace("${", r"\${")
            self.configure(job.workers)
        launcher = Plugins.instance().instantiate_launcher(self._context, job, self._config)
        folder, errors = f"hydra.sweep.dir={literal(str(self.folder))}", []
        for ended in launcher.launch([[f"+job={n}", folder] for n in range(job.workers)], 0):
            try:
                for path, content in ended.return_value.items():
                    write_whole(path, content)
            except Exception as error:
                errors.append(error)
        if errors:
            raise errors[0]

    def capacity(self, threads: int, gpu_workers: int | None) -> int:
        return 1

    def configure(self, workers: int) -> None:
        """Fit `hydra.launcher` to the trial."""


class Basic(HydraLauncher):
    local = True


class Joblib(HydraLauncher):
    local = True

    def __init__(self, sweep: Sweep, scratch: Path, devices: Collection[str]) -> None:
        super().__init__(sweep, scratch, devices)
        self._here = Local(self.settings.n_jobs)
        # Starting one unblocks Ctrl-C in its thread, which must not be the one that starts workers.
        resource_tracker.ensure_running()
        loky_resource_tracker.ensure_running()

    def capacity(self, threads: int, gpu_workers: int | None) -> int:
        return self._here.capacity(threads, gpu_workers)

    def configure(self, workers: int) -> None:
        self.settings.n_jobs, self.settings.batch_size = workers, "1"


class Submitit(HydraLauncher):
    def capacity(self, threads: int, gpu_workers: int | None) -> int:
        return int(self.settings.get("array_parallelism") or _room_here(threads, gpu_workers))

    def configure(self, workers: int) -> None:
        self.folder.mkdir(mode=0o700, exist_ok=True)  # its pickles hold the config's secrets
        extra = self.settings.get("additional_parameters") or {}
        asked = {str(key).replace("-", "_"): value for key, value in extra.items()}
        asked |= {
            key: self.settings.get(key) for key in ("gres", "gpus_per_task") if key not in asked
        }
        if "gpu" not in str(asked["gres"]):
            del asked["gres"]
        # sbatch takes only one way to ask for GPUs, and the user's wins over our default.
        if self._devices == {"cpu"} or any(map(asked.get, _OTHER_WAYS_TO_ASK_FOR_GPUS)):
            self.settings.gpus_per_node = None

    def environment(self) -> dict[str, str | None]:
        """The local executor hides every GPU unless it is given a number of them."""
        if "LocalLauncher" in self.settings._target_ and not self.settings.gpus_per_node:
            return {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES")}
        return {}

    def close(self) -> None:
        for pickled in self.folder.rglob("*.pkl"):  # a queued job that finds none gives up
            pickled.unlink(missing_ok=True)


class Ray(HydraLauncher):
    def __init__(self, sweep: Sweep, scratch: Path, devices: Collection[str]) -> None:
        super().__init__(sweep, scratch, devices)
        address = self.settings.ray.init.get("address") or os.environ.get("RAY_ADDRESS", "local")
        self._own, self._home = address == "local", str(Path.home())
        # These are read when Ray is imported.
        os.environ.setdefault("SPT_NOENV", "1")  # or its process titles erase the cleanup's mark
        os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
        if self._own:
            os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"

    def capacity(self, threads: int, gpu_workers: int | None) -> int:
        import ray

        asked, resources = self.settings.ray.remote, ray.cluster_resources()
        needs = {"CPU": asked.get("num_cpus") or 1, "GPU": asked.get("num_gpus")}
        return max(int(min(resources.get(r, 0) / need for r, need in needs.items() if need)), 1)

    def configure(self, workers: int) -> None:
        import ray

        if not ray.is_initialized():
            options: dict[str, Any] = dict(self.settings.ray.init)
            if self._own:
                options["address"] = "local"
                with self._on_loopback():
                    ray.init(**options)
            else:
                ray.init(**options)
        if self._devices == {"cpu"} or not ray.cluster_resources().get("GPU"):
            if any(device.startswith("cuda") for device in self._devices):
                raise InputError("device=cuda, but the Ray cluster has no GPU. Use device=cpu.")
            self.settings.ray.remote.num_gpus = 0  # or the jobs would wait for one for ever

    def environment(self) -> dict[str, str | None]:
        return {"HOME": self._home} if self._own else {}

    def close(self) -> None:
        import ray

        ray.shutdown()

    @contextmanager
    def _on_loopback(self) -> Iterator[None]:
        """Without a cluster config in its home, a new Ray probes cloud metadata addresses."""
        (self._scratch / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        os.environ["HOME"] = str(self._scratch)
        try:
            yield
        finally:
            os.environ["HOME"] = self._home


def launcher_for(sweep: Sweep | None, scratch: Path, devices: Collection[str]) -> Launcher:
    if sweep is None:
        return Local()
    hydra = sweep.config.hydra
    kinds = {"BasicLauncher": Basic, "joblib": Joblib, "submitit": Submitit, "RayLauncher": Ray}
    kind = next((k for word, k in kinds.items() if word in hydra.launcher._target_), HydraLauncher)
    if kind is Joblib and "hydra/launcher=joblib" not in hydra.overrides.hydra:
        return Local(hydra.launcher.n_jobs)  # the default, which keeps joblib's keys
    return kind(sweep, scratch, devices)


def _room_here(threads: int, gpu_workers: int | None) -> int:
    cores = max(joblib.cpu_count() // threads, 1)
    memory = max(psutil.virtual_memory().available // _WORKER_BYTES, 1)
    return int(min(cores, memory, gpu_workers or cores))

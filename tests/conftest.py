import io
import os
import pickle
import shutil
import sys
from importlib.metadata import version

import pytest
from hydra._internal.hydra import Hydra
from hydra.types import RunMode
from hypothesis import settings
from omegaconf import OmegaConf

from runner import secrets
from runner.store.tracking import client
from runner.telemetry import turn_off_telemetry
from tests.project import EXTRAS, SHARED, Project

for _name in [name for name in os.environ if name.startswith(("MLFLOW_", "RAY_"))]:
    del os.environ[_name]  # no test may reach a server of the developer's
turn_off_telemetry()
# Tests run side by side, so a thread that spins while it waits takes a core from another test.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


def _preload(test):
    marked = test.get_closest_marker("preload")
    return marked.args if marked else ()


def _extras(test):
    """A quick test's trials do all of `EXTRAS`, and any other's none, unless it is marked."""
    if marked := test.get_closest_marker("extras"):
        assert set(marked.args) <= EXTRAS
        return marked.args
    return () if any(map(test.get_closest_marker, ("slow", "gpu", "environments"))) else EXTRAS


@pytest.fixture(scope="session", autouse=True)
def one_thread():
    import torch

    torch.set_num_threads(1)


@pytest.fixture(scope="session", autouse=True)
def quicker_hydra():
    """Hydra reads each file again for each arm, and composes once just to learn its mode."""
    load, get_mode, loaded = OmegaConf.load, Hydra.get_mode, {}

    def load_once(file):
        if not isinstance(file, io.TextIOBase):
            return load(file)
        text = file.read()
        if text not in loaded:
            file.seek(0)
            loaded[text] = pickle.dumps(load(file))
        return pickle.loads(loaded[text])

    def mode(hydra, config_name, overrides):
        if config_name == "config" and not any("hydra.mode" in text for text in overrides):
            return RunMode.MULTIRUN
        return get_mode(hydra, config_name, overrides)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(OmegaConf, "load", staticmethod(load_once))
        patch.setattr(Hydra, "get_mode", mode)
        yield


@pytest.fixture
def folder(tmp_path, monkeypatch, capfd, request):
    """An empty project, as the current folder."""
    path = tmp_path / "project"
    path.mkdir()
    monkeypatch.chdir(path)
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable), prepend=os.pathsep)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "argv", list(sys.argv))
    yield Project(path, capfd, monkeypatch, _extras(request.node), _preload(request.node))
    secrets.hidden.clear()
    for name, module in list(sys.modules.items()):
        if str(vars(module).get("__file__") if hasattr(module, "__dict__") else "").startswith(
            str(path)
        ):
            del sys.modules[name]


@pytest.fixture(scope="session")
def empty_store(pytestconfig, tmp_path_factory):
    """It takes seconds to make, so pytest's cache keeps it."""
    name, cache = f"mlflow-{version('mlflow')}", getattr(pytestconfig, "cache", None)
    path = (cache.mkdir(name) if cache else tmp_path_factory.mktemp(name)) / "mlflow.db"
    if path.exists():
        return path
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(path.parent)
        patch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{path}")
        client.connect()
    return path


@pytest.fixture
def project(folder, empty_store, monkeypatch):
    """A project with a store, which is slow to make. MLflow caches by URI, so that is absolute."""
    shutil.copy(empty_store, folder.folder)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{folder.folder / 'mlflow.db'}")
    return folder


@pytest.fixture
def shared():
    if not SHARED.is_dir():
        pytest.skip("the published data sets are not beside this checkout")
    return SHARED


@pytest.fixture
def page():
    from playwright.sync_api import sync_playwright

    browser = os.environ.get("CHROMIUM") or shutil.which("chromium")
    assert browser, "install chromium, or set CHROMIUM to a browser's path"
    quiet = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
    quiet += ["--disable-sync", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    with sync_playwright() as playwright:
        window = playwright.chromium.launch(executable_path=browser, args=quiet)
        yield window.new_page(viewport={"width": 1500, "height": 1000})
        window.close()

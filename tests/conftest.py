import os
import shutil
import sys
from functools import partial

import pytest
from hypothesis import settings

from runner import secrets
from runner.execution import worker
from runner.store.tracking import client
from runner.telemetry import turn_off_telemetry
from tests.project import SHARED, Project
from tests.warm_start import warm_fork_server

for _name in [name for name in os.environ if name.startswith(("MLFLOW_", "RAY_"))]:
    del os.environ[_name]  # no test may reach a server of the developer's
turn_off_telemetry()
# Tests run side by side, so a thread that spins while it waits takes a core from another test.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def one_thread():
    import torch

    torch.set_num_threads(1)


@pytest.fixture
def folder(tmp_path, monkeypatch, capfd):
    """An empty project, as the current folder."""
    path = tmp_path / "project"
    path.mkdir()
    monkeypatch.chdir(path)
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable), prepend=os.pathsep)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "argv", list(sys.argv))
    monkeypatch.setattr(worker, "ForkServer", partial(warm_fork_server, worker.ForkServer))
    yield Project(path, capfd, monkeypatch)
    secrets.hidden.clear()
    for name, module in list(sys.modules.items()):
        if str(vars(module).get("__file__") if hasattr(module, "__dict__") else "").startswith(
            str(path)
        ):
            del sys.modules[name]


@pytest.fixture(scope="session")
def empty_store(tmp_path_factory):
    path = tmp_path_factory.mktemp("store") / "mlflow.db"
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

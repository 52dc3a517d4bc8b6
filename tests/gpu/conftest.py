"""Every test in this folder needs a CUDA device. `make test-gpu` finds one, or simulates it."""

import sys
from pathlib import Path

import pytest
import torch

IS_SIMULATED = getattr(sys.modules.get("fakecuda"), "is_active", False)


def pytest_collection_modifyitems(items):
    for test in (test for test in items if Path(__file__).parent in test.path.parents):
        if not torch.cuda.is_available():
            test.add_marker(pytest.mark.skip(reason="needs a CUDA device: see make test-gpu"))
        elif test.get_closest_marker("simulated") and not IS_SIMULATED:
            test.add_marker(pytest.mark.skip(reason="it reads or sets the simulation's state"))


@pytest.fixture(params=[1, 2], ids=["one GPU", "two GPUs"])
def gpus(request, monkeypatch):
    """How many the commands of the test see."""
    if torch.cuda.device_count() < request.param:
        pytest.skip(f"needs {request.param} GPUs")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(request.param))))
    return request.param

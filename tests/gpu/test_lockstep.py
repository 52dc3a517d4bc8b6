"""Two runs in lockstep on a GPU."""

import pytest

from tests.lockstep.scripts import TRAIN, compared, is_harmless, places, write

pytestmark = pytest.mark.gpu
ON_THE_GPU = """
device = "cpu" if on("cpu") else "cuda"
net.to(device)
x, y = x.to(device), y.to(device)
optimizer = torch.optim.AdamW(net.parameters(), 0.01, weight_decay=0.1 if on("decay") else 0.01)
"""
SCALED = """
import sys, torch
from torch import nn
on = set(sys.argv[1:]).__contains__
x, y = torch.randn(6, 16, 8).cuda(), torch.randint(4, (6, 16)).cuda()
net = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Dropout(0.1), nn.Linear(16, 4)).cuda()
optimizer = torch.optim.AdamW(net.parameters(), 0.01)
scaler = torch.amp.GradScaler(enabled=on("amp"))
for inputs, targets in zip(x, y):
    with torch.autocast("cuda", enabled=on("amp")):
        loss = nn.functional.cross_entropy(net(inputs), targets)
    scaler.scale(loss).backward()
    on("scaled") or scaler.unscale_(optimizer)
    nn.utils.clip_grad_norm_(net.parameters(), 1.0)
    scaler.step(optimizer), scaler.update(), optimizer.zero_grad()
"""


def test_a_fault_is_found_and_another_device_is_harmless(project):
    write(project, before=ON_THE_GPU)
    same, decay, cpu = compared(project, "nothing", "decay", "cpu")
    assert same["class"] == "identical" and same["steps_compared"] == 6
    assert places(decay) == [(1, "update")] and is_harmless(cpu)


def test_autocast_with_a_scaler(project):
    project.write("train.py", SCALED)
    right, wrong = compared(project, "amp", "amp scaled")
    assert is_harmless(right) and "float16" in right["cause"]
    assert places(wrong) == [(1, "gradient")]


@pytest.mark.simulated
def test_arms_that_do_not_fit_together_take_turns(project, monkeypatch):
    """The first attempt's memory is not given back, so the second has a count of its own."""
    before = """
import pathlib
attempt = len(list(pathlib.Path(os.environ["COUNTS"]).glob("began-*"))) // 2
pathlib.Path(os.environ["COUNTS"], f"began-{os.getpid()}").touch()
os.environ["FAKE_FREE_BYTES"] = f"{os.environ['COUNTS']}/free-{attempt}"
def hold(*_):
    held or held.append(torch.zeros(100 << 20, dtype=torch.uint8, device="cuda"))
held = []
net.register_forward_pre_hook(hold)
"""
    counts = project.folder.parent / "counts"
    counts.mkdir()
    for attempt in (0, 1):
        (counts / f"free-{attempt}").write_bytes((150 << 20).to_bytes(8, "little"))
    monkeypatch.setenv("COUNTS", str(counts))
    write(project, before=before + ON_THE_GPU)
    ended = project.run("diff", "--json", "--extra-args=decay", *TRAIN)
    assert "taking turns" in ended.err and ended.status == 0, ended.err
    assert places(ended.json()) == [(1, "update")] and ended.json()["steps_compared"] == 6

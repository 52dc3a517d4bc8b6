"""`seedtrial ... -- COMMAND`, against the oracle: the same change, made in the source."""

import json
import os
import signal
import socket
import subprocess
import sys

import psutil
import pytest

from runner.analysis.errors import InputError
from runner.config.plan import plan_for
from runner.execution.devices import Gpu, Machine
from tests.project import finish, wait_until

SCRIPT = """
import os, sys, time
import torch
import torch.nn.functional as F
from torch import nn
from layers import rotate_half

def scale(x):
    return 2 * x

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.act, self.b = nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 3)

    def mix(self, x):
        return rotate_half(x)

    def forward(self, x):
        h = self.act(self.a(x))
        h = self.mix(torch.tanh(h))
        h += h.mean()
        return self.b(h)

# before the data
x = scale(torch.randn(64, 4, generator=torch.Generator().manual_seed(0)))
y = x[:, :3].argmax(1)
model = net = Net()
criterion = nn.CrossEntropyLoss()
# before training
optimizer = torch.optim.SGD(model.parameters(), 0.3)
for step in range(6):
    loss = criterion(model(x[:32]), y[:32])
    optimizer.zero_grad(), loss.backward(), optimizer.step()
    # after a step
with torch.no_grad():
    logits = net(x[32:])
    print("val_loss:", F.cross_entropy(torch.tanh(logits), y[32:]).item())
"""
OPS = """
import torch
import torch.nn.functional as F

def flip(x):
    return x.flip(-1)

def mix(self, x):
    return -x

def smooth(logits, labels, **_):
    return F.cross_entropy(logits, labels, label_smoothing=0.5)

def subtract(a, b):
    return a - b

def needs_two(x, y):
    return x
"""
DDP = """
import torch.distributed as dist
dist.init_process_group("gloo")
x, y = x.roll(dist.get_rank() * 8, 0), y.roll(dist.get_rank() * 8, 0)
model = nn.parallel.DistributedDataParallel(net)
print = print if dist.get_rank() == 0 else str.format
"""
SILU = ("--swap", "torch.nn.ReLU=torch.nn.SiLU")
PYTHON = ("--", sys.executable, "train.py")
slow = pytest.mark.slow


@pytest.fixture
def project(project):
    project.write("train.py", SCRIPT)
    project.write("layers.py", "def rotate_half(x):\n    return x.roll(x.shape[-1] // 2, -1)")
    project.write("ops.py", OPS)
    return project


def trial(project, *arguments, seeds=1, status=0):
    return project.trial("task.metric=val_loss", f"seed=range({seeds})", *arguments, status=status)


def variant_score(project):
    return float(project.rows()[-1]["score"])


def torchrun():
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    return "-m", "torch.distributed.run", "--nproc_per_node=2", f"--master_port={port}"


@slow
@pytest.mark.parametrize(
    ("swap", "old", "new"),
    [
        ("layers.rotate_half=ops.flip", "return rotate_half(x)", "return x.flip(-1)"),
        ("train.scale=ops.flip", "return 2 * x", "return x.flip(-1)"),
        ("train.Net.mix=ops.mix", "return rotate_half(x)", "return -x"),
        ("torch.add=ops.subtract", "h += h", "h -= h"),
        ("torch.tanh=torch.sigmoid", "torch.tanh(h)", "torch.sigmoid(h)"),
        ("torch.nn.functional.cross_entropy=ops.smooth", "Loss()", "Loss(label_smoothing=0.5)"),
        (
            "torch.nn.CrossEntropyLoss=torch.nn.MultiMarginLoss",
            "CrossEntropyLoss",
            "MultiMarginLoss",
        ),
    ],
)
def test_a_swap_scores_as_the_source_edit(project, swap, old, new):
    trial(project, "--swap", swap, *PYTHON)
    assert variant_score(project) == project.edited_score("train.py", old, new, "val_loss")
    assert project.comparison()["gap"] and not project.comparison()["caveats"]


@slow
def test_a_model_that_is_run_through_its_methods(project):
    methods = """def test_step(s, array):
        h = s.act(s.a(torch.as_tensor(array)))
        h = s.mix(torch.tanh(h))
        return s.b(h + h.mean())

    def eval_step(self, x):
        return torch.tanh(self.b(x))

    def mix("""
    project.edit("train.py", "def mix(", methods)
    project.edit("train.py", "model(x[:32])", "model.forward(x[:32])")
    project.edit(
        "train.py",
        "net(x[32:])",
        "net.test_step(x[32:].numpy()) + net.eval_step(x[:1].repeat(1, 2))",
    )
    ended = trial(project, "--swap", "torch.tanh=torch.sigmoid", *PYTHON)
    edit = "torch.tanh(h)", "torch.sigmoid(h)"
    assert variant_score(project) == project.edited_score("train.py", *edit, "val_loss")
    assert "Net.eval_step mentions" in ended.out and "test_step" not in ended.out


@slow
def test_a_frozen_block_and_a_model_that_is_traced_and_scripted(project):
    layers = "nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 3)"
    project.edit(
        "train.py", "net = Net()", f"net = nn.Sequential({layers})\nnet[:2].requires_grad_(False)"
    )
    exports = "torch.jit.trace(net, x); logits = torch.jit.script(net)(x[32:])"
    project.edit("train.py", "logits = net(x[32:])", exports)
    trial(project, "--swap", "torch.nn.ReLU=torch.nn.PReLU", *PYTHON)
    assert variant_score(project) == project.edited_score("train.py", "ReLU", "PReLU", "val_loss")


@slow
def test_the_original_loss_scores_even_with_gradients_on(project):
    project.edit("train.py", "torch.no_grad()", "torch.enable_grad()")
    trial(project, "--swap", "torch.nn.functional.cross_entropy=ops.smooth", *PYTHON)
    edit = "Loss()", "Loss(label_smoothing=0.5)"
    assert variant_score(project) == project.edited_score("train.py", *edit, "val_loss")
    project.edit(
        "train.py", "loss.backward()", "loss.sqrt().backward()"
    )  # its value steers training
    assert (
        "may have computed val_loss"
        in trial(project, "--swap", "torch.nn.functional.cross_entropy=ops.smooth", *PYTHON).out
    )


@slow
@pytest.mark.extras("diff")
def test_a_module_and_a_shell_script_with_its_own_path_score_alike(project):
    project.write("run.sh", f"export PYTHONPATH=.\n{sys.executable} train.py | cat")
    expected = project.edited_score("train.py", "nn.ReLU", "nn.SiLU", "val_loss")
    for command in ((sys.executable, "-m", "train"), ("bash", "run.sh")):
        trial(project, *SILU, "task.inputs=ops.py", "--", *command)
        assert variant_score(project) == expected
    assert project.comparison()["diff"]["class"] == "different"
    project.edit("layers.py", "// 2", "// 4")  # which only the shell's child has read
    assert "layers.py changed" in trial(project, *SILU, "task.inputs=ops.py", "--", *command).err


@slow
@pytest.mark.extras("diff")
def test_two_ranks_under_torchrun_score_as_the_source_edit(project):
    project.edit("train.py", "# before training", DDP)
    launcher = torchrun()  # both arms at once, on one port
    trial(project, *SILU, "workers=2", "--", sys.executable, *launcher, "train.py")
    edited = project.edited_score("train.py", "nn.ReLU", "nn.SiLU", "val_loss", launcher)
    assert variant_score(project) == edited
    assert project.comparison()["fired"] == {"torch.nn.ReLU -> torch.nn.SiLU": {"act": 14}}


@slow
def test_two_ranks_under_accelerate(project, monkeypatch):
    monkeypatch.setenv("ACCELERATE_USE_CPU", "true")
    prepare = "import accelerate\nmodel = accelerate.Accelerator(cpu=True).prepare(net)"
    project.edit("train.py", "# before training", prepare)
    port = torchrun()[-1].replace("master_port", "main_process_port")
    launch = ("accelerate", "launch", "--multi_gpu", "--num_processes=2", port)
    trial(project, *SILU, "device=cpu", "--", *launch, "train.py")
    assert project.comparison()["fired"] == {"torch.nn.ReLU -> torch.nn.SiLU": {"act": 14}}


@slow
def test_no_rank_outlives_a_killed_driver(project):
    hold = f"{DDP}\nos.mkdir(f'rank{{dist.get_rank()}}'), time.sleep(999)"
    project.edit("train.py", "# before training", hold)
    driver = project.start(*SILU, "--", sys.executable, *torchrun(), "train.py")
    wait_until(lambda: os.path.exists("rank0") and os.path.exists("rank1"))
    os.kill(driver.pid, signal.SIGKILL)
    finish(driver, -9)
    wait_until(lambda: not project.processes(), 20)
    assert not [p for p in psutil.Process().children() if "train.py" in p.cmdline()]


@slow
def test_a_hard_coded_seed_is_found_in_the_first_steps_and_can_be_overridden(project):
    project.edit("train.py", "# before the data", "torch.manual_seed(1337)")
    trial(project, *SILU, "task.override_seed=true", *PYTHON, seeds=2)
    assert len(set(project.scores().values())) == 4
    assert "Pairing" not in str(project.comparison()["warnings"])
    project.edit("train.py", "range(6)", "range(10**9)")
    trial(project, *SILU, *PYTHON, seeds=9, status=None).refused("task.override_seed=true")


@slow
def test_a_long_run_with_a_derived_seed_and_a_late_rewrite_is_not_refused(project):
    project.edit("train.py", "# before the data", "torch.manual_seed(1337 + int(sys.argv[1]))")
    project.edit("train.py", "# after a step", "time.sleep(1.3 * isinstance(net.act, nn.SiLU))")
    project.edit(
        "train.py", "return self.b(h)", "return self.b(h if torch.is_grad_enabled() else h.sin())"
    )
    ended = trial(project, *SILU, "--swap", "torch.sin=torch.cos", *PYTHON, "{seed}")
    assert "torch.sin -> torch.cos was not called in" in ended.err


@slow
@pytest.mark.parametrize(
    ("swap", "words"),
    [
        ("torch.nn.functional.gelu=ops.flip", "never fires"),
        ("torch.tanh=ops.needs_two", "signature"),
    ],
)
def test_a_faulty_rewrite_is_refused_before_an_endless_run_ends(project, swap, words):
    project.edit("train.py", "range(6)", "range(10**9)")
    trial(project, "--swap", swap, *PYTHON, seeds=9, status=None).refused(words)


@slow
@pytest.mark.extras("diff")
def test_correcting_the_metric_or_direction_trains_nothing(project):
    report = "print('epoch', step, 'energy', loss.item(), 'lr', 0.3)"
    project.edit("train.py", "# after a step", report)
    project.write(
        "train.py", (project.folder / "train.py").read_text() + "open('ran', 'a').write('.')"
    )

    def attempt(*settings, status=None):
        return project.trial(*SILU, "seed=range(2)", *settings, *PYTHON, status=status)

    attempt("task.metric=enrgy").refused("Did you mean energy", "'val_loss' =")
    attempt("task.metric=energy").refused("task.direction")
    attempt("task.metric=energy", "task.direction=min", status=0)
    energies = project.scores()
    attempt("task.pattern=val_loss: (.*)", status=0)
    assert project.counts() == (0, 4) and project.scores() != energies
    assert len((project.folder / "ran").read_text()) in (4, 5)  # the second may have been under way
    attempt("task.pattern=val_loss: (.*)", status=0)
    assert project.counts() == (4, 0)  # its data is not declared


@slow
def test_a_guessed_direction_follows_the_trend_and_stands_in_the_verdict(project):
    project.edit("train.py", "# after a step", "print('energy', loss.item())")
    script = ("task=script", "task.path=train.py", "task.metric=energy", "seed=range(2)")
    ended = project.trial(*SILU, *script, "margin=1", "require=not_worse", status=1)
    assert ended.out.count("on the guess that lower is better for energy (it falls") == 2


@slow
def test_a_score_file_a_budget_and_the_costs(project):
    saving = "import json; json.dump({'val_loss': loss.item()}, open(sys.argv[1], 'w'))"
    project.edit("train.py", "# after a step", saving)
    settings = ("task.score_file={run_dir}/r.json", "budget=12s", "task.metric=val_loss")
    ended = project.trial(*SILU, *settings, *PYTHON, "{run_dir}/r.json")
    found = project.comparison()
    assert f"fits {found['seeds']} seed" in ended.err and found["seeds"] < 50
    [written] = project.folder.glob(".seedtrial/results/*-baseline/*/0.*/run/r.json")
    assert project.scores_of("baseline")[0] == json.loads(written.read_text())["val_loss"]
    cost = project.verdict()["costs"][0]["variant"]
    assert 0 < cost["overhead_seconds"] < cost["seconds"] and cost["peak_bytes"] > 1e7


@slow
def test_divergence_is_judged_by_what_the_run_did(project):
    last_steps = {
        "torch.amp.GradScaler('cpu', 1e38).scale(9 * net.b.bias.exp().sum()).backward()": False,
        "net.b.register_forward_hook(lambda _, x, z: z.masked_fill(z < 0, -1e999))": False,
        "net.b.bias.data.fill_(1e999); net = Net()": True,
        "(loss.detach().requires_grad_() * 1e999).backward()": True,
        "net(x * 1e999)": True,
        "(1e999 * net(x).sum()).backward(); sys.exit(1)": True,
    }
    project.edit(
        "train.py", "# after a step", f"step < 5 or exec({list(last_steps)}[int(sys.argv[1])])"
    )
    trial(project, *SILU, *PYTHON, "{seed}", seeds=len(last_steps))
    expected = ["diverged" if diverged else "finished" for diverged in last_steps.values()]
    assert [row["status"] for row in project.rows()] == 2 * expected


@slow
def test_a_shuffled_test_set_is_no_evidence(project):
    project.edit("train.py", "range(6)", "range(0)")
    project.edit(
        "train.py", "# before training", "[nn.init.constant_(p, 0.1) for p in net.parameters()]"
    )
    project.edit("train.py", "net(x[32:])", "net(x[32:][torch.randperm(32)])")
    assert "trains nothing" in trial(project, *SILU, *PYTHON, seeds=9).err
    assert project.comparison()["unit"] == "test set"


@slow
@pytest.mark.extras("diff")
def test_a_log_and_a_download_that_runs_share_are_not_refused(project):
    project.write("remote.bin", "\0")
    sharing = """
import json, pathlib, urllib.request
if not os.path.exists("data.bin"):
    urllib.request.urlretrieve(pathlib.Path("remote.bin").absolute().as_uri(), "data.bin")
open("data.bin").read()
history = json.load(open("history.json")) if os.path.exists("history.json") else []
json.dump([*history, loss.item()], open("history.json", "w"))
with torch.no_grad():"""
    project.edit("train.py", "\nwith torch.no_grad():", sharing)
    trial(project, *SILU, *PYTHON, seeds=2)
    assert len(json.loads((project.folder / "history.json").read_text())) == 4


def git(*arguments):
    identity = ("-c", "user.name=test", "-c", "user.email=test@localhost")
    return subprocess.check_output(["git", *identity, *arguments], text=True)


@pytest.fixture
def repository(project, monkeypatch):
    """With an editable install, ignored data, and a cache that the first run prepares."""
    project.write(".gitignore", "data/\nmlflow.db\n.seedtrial\nout\nmlruns\n__pycache__")
    project.write("data/factor.txt", "2")
    project.write("src/own/__init__.py", "def prepare(x):\n    return x")
    caching = """import own
assert os.path.isfile("data/factor.txt")
if not os.path.exists("data/cache.pt"):
    torch.save(own.prepare(x) * float(open("data/factor.txt").read()), "data/cache.pt")
x = torch.load("data/cache.pt")"""
    project.edit("train.py", "# before training", caching)
    monkeypatch.setenv("PYTHONPATH", str(project.folder / "src"), prepend=os.pathsep)
    git("init", "-q", "-b", "main"), git("add", "."), git("commit", "-qm", "first")
    return project


@slow
@pytest.mark.extras("diff")
def test_against_a_revision(repository):
    project, against = repository, ("--against", "main")
    trial(project, *against, *PYTHON, status=None).refused("the same as")
    scores = []
    for old, new in (("return x", "return x"), ("return x", "return x.sin()")):
        project.edit("src/own/__init__.py", old, new)
        scores.append(project.edited_score("train.py", "", "", "val_loss"))
        os.remove("data/cache.pt"), os.remove("edited.py")
    state = (
        git("status", "--porcelain"),
        sorted((p, p.stat().st_mtime_ns) for p in project.folder.glob(".git/**/*")),
    )
    for _ in range(2):  # the second time, the variant's cache is there
        ended = trial(project, *against, *PYTHON)
        assert [*project.scores_of("main"), *project.scores_of("working_tree")] == scores
    assert "Each arm computed its own val_loss" in ended.out
    assert state == (
        git("status", "--porcelain"),
        sorted((p, p.stat().st_mtime_ns) for p in project.folder.glob(".git/**/*")),
    )


@slow
def test_a_revision_whose_change_never_runs_is_refused_on_noisy_kernels(repository):
    noise = "net.b.bias.data *= 1 + 1e-7 * (1 + os.urandom(1)[0])"
    repository.edit("train.py", "# after a step", noise)
    git("commit", "-qam", "noise")
    repository.edit("layers.py", "    return", "    if False:\n        return x\n    return")
    trial(repository, "--against", "main", *PYTHON, seeds=9, status=None).refused("had no effect")


@slow
def test_a_baseline_that_reaches_into_the_working_tree_is_refused(repository):
    repository.edit(
        "train.py", "# before the data", f"exec(open({os.path.abspath('layers.py')!r}).read())"
    )
    git("commit", "-qam", "absolute")
    repository.edit("layers.py", "// 2", "// 4")
    trial(repository, "--against", "main", *PYTHON, status=None).refused("in place of its own")


def test_the_command_is_passed_on_untouched(folder):
    command = [
        "python",
        "a b.py",
        "--help",
        "x=[1,2]",
        "${HOME}",
        "",
        "it's",
        "\\",
        "007",
        "--",
        "é\n",
    ]
    [pair] = plan_for([*SILU, "--swap=a.f=b.g@enc.*,dec", "--", *command]).pairs
    assert pair.variant.task.arguments == command and not pair.baseline.variant.rewrites
    assert [r.where for r in pair.variant.variant.rewrites] == [None, ("enc.*", "dec")]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--swap", "relu", *PYTHON], "OLD=NEW"),
        ([*SILU, "--"], "Nothing follows"),
        ([*SILU, "python", "train.py"], "goes after --"),
        ([*SILU, "task=script", *PYTHON], "Give one"),
        ([*SILU, "variant=reseed", *PYTHON], "Give one"),
        ([*SILU, "budget=8", *PYTHON], "with its unit"),
        (["--against", "main", *PYTHON], "not a git repository"),
        (list(PYTHON), "--swap OLD=NEW"),
    ],
)
def test_mistakes(folder, arguments, words):
    with pytest.raises(InputError, match=words):
        plan_for(arguments)


def test_a_run_gets_a_gpu_for_each_rank(folder):
    [pair] = plan_for([*SILU, "--", "torchrun", "--nproc-per-node", "2", "train.py"]).pairs
    machine = Machine({"torch": "2"}, "cpu", tuple(Gpu(str(n), "one kind") for n in range(5)))
    placed = [machine.place("auto", worker, count=pair.variant.needs.gpus) for worker in range(3)]
    assert [(p.gpu, p.gpus) for p in placed] == [("0,1", 2), ("2,3", 2), ("0,1", 2)]
    with pytest.raises(InputError, match="needs 6 GPUs"):
        machine.place("auto", 0, count=6)

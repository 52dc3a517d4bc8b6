"""Each kind of input is edited in turn, and no result from before may stand."""

import base64
import hashlib
import os
import shutil
import subprocess
import sys
import time

import grimp
import pytest
import torch

from runner.cache.code import our_code
from runner.cache.fingerprints import FileHashes
from runner.cache.origins import is_local
from runner.models.unet import UNet
from tests.project import QUICK, ROOT, finish
from tests.runner.test_data import GREY, fill, save

V = ("variant=chained_interp", "seed=0")
FOLDER = ("data=folder", "data.root=data", "train.steps=2", "train.crop=16")
MINE = ("--config-dir", "conf", "variant=mine", "model._target_=net.build")


def own_model(project):
    project.write("conf/variant/mine.yaml", "rewrites: [{function: torch.tanh, with: ops.act}]")
    project.write("ops.py", "def act(x):\n    return x * 1")
    project.write("width.txt", "4")
    project.write(
        "net.py",
        """
        import os
        from torch import nn

        def build(channels, classes):
            width = int(open("width.txt").read()) + int(os.environ.get("EXTRA_WIDTH", 0))
            first, last = nn.Conv2d(channels, width, 1), nn.Conv2d(width, classes, 1)
            return nn.Sequential(first, nn.Tanh(), last)
        """,
    )


@pytest.mark.slow
def test_the_recipe_torch_and_the_device(project):
    project.trial(*V, *QUICK)
    assert "train.lr (0.02 -> 0.01)" in project.trial(*V, *QUICK, "train.lr=0.01").err
    assert project.counts() == (2, 0)
    project.before_runs("import torch._dynamo; torch.__version__ = '9.0'")
    assert "-> 9.0" in project.trial(*V, *QUICK).err
    project.before_runs("import platform; platform.machine = lambda: 'another kind'")
    assert "-> cpu (another kind" in project.trial(*V, *QUICK).err
    assert project.counts() == (2, 0)


@pytest.mark.slow
def test_data_files_count_by_content(project):
    fill(project.folder / "data", "images/{}.bmp")
    project.trial(*V, *FOLDER)
    shutil.move("data", "moved")
    project.trial(*V, *FOLDER, "data.root=moved")
    assert project.counts() == (0, 2)
    path = project.folder / "moved/images/4.bmp"
    status = path.stat()
    save(path, 255 - GREY)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert "data files changed" in project.trial(*V, *FOLDER, "data.root=moved").err
    assert project.counts() == (2, 0)


@pytest.mark.slow
def test_the_users_rewrite_model_file_and_variable(project, monkeypatch):
    def trained(expected, reason):
        assert reason in project.trial(*MINE, "seed=0", *QUICK).err
        assert project.counts() == (expected, 2 - expected)
        return project.scores()

    own_model(project)
    first = trained(2, "")
    trained(0, "")
    project.edit("ops.py", "x * 1", "x * 9")  # the same size, and perhaps the same second
    assert trained(1, "ops.py changed") != first
    project.edit("net.py", "import os", "import  os")
    trained(2, "net.py changed")
    project.write("width.txt", "5")
    trained(2, "width.txt changed")
    monkeypatch.setenv("EXTRA_WIDTH", "1")
    trained(2, "$EXTRA_WIDTH changed")


@pytest.mark.parametrize("edited", ["ops.py", "data/images/0.png"])
@pytest.mark.slow
def test_an_edit_while_the_trial_runs_gives_no_verdict(project, edited):
    own_model(project)
    fill(project.folder / "data")
    settings = (*MINE, *FOLDER, "seed=range(6)", "margin=1", "require=equivalent")
    project.before_training(
        f"""
        if learner.seed == 2 and learner.swaps.fired:
            __import__("os").system("echo >> {edited}")
        """
    )
    assert "Changed while the trial ran" in project.trial(*settings, status=3).err
    project.before_runs("pass")
    assert project.verdict()["partial"] and project.comparison()["seeds"] <= 3
    project.trial(*settings, status=None)
    assert project.counts()[0] >= 3 and not project.verdict()["partial"]


@pytest.mark.slow
def test_a_module_that_can_be_imported_only_once(project):
    own_model(project)
    project.edit(
        "ops.py", "def act", 'import torch\ntorch.library.define("once::f", "() -> ()")\ndef act'
    )
    project.trial(*MINE, "seed=range(2)", *QUICK)
    assert project.counts() == (4, 0)


@pytest.mark.slow
def test_a_damaged_result_or_data_cache_is_made_again(project):
    project.trial(*V, *QUICK)
    before, [first, second] = project.scores(), project.result_files()
    first.write_text(first.read_text().replace('"score": 0.', '"score": 0.9'))
    second.write_text(second.read_text()[:100])
    cached = next(project.folder.rglob("train.inputs.npy"))
    cached.write_bytes(cached.read_bytes()[:-500] + bytes(500))
    assert project.trial(*V, *QUICK).err.count("is damaged") == 2
    assert project.counts() == (2, 0) and project.scores() == before


@pytest.mark.slow
def test_our_own_code(project):
    for name in ("runner", "hydra_plugins"):
        shutil.copytree(ROOT / name, project.folder / name)
    command = [sys.executable, "-m", "runner", *V, *QUICK, "out=out"]
    subprocess.run(command, check=True, capture_output=True)
    project.edit("runner/models/rewrites/resize.py", "rows < 4", "rows < 3")
    said = subprocess.run(command, check=True, capture_output=True, text=True).stderr
    assert "runner/models/rewrites/resize.py changed" in said and project.counts() == (1, 1)


def test_all_of_our_code_that_a_run_imports_is_in_the_key(tmp_path):
    graph = grimp.build_graph("runner", exclude_type_checking_imports=True, cache_dir=None)
    starts = ["runner.execution.fork_server", "runner.tasks.builtin", "runner.tasks.command"]
    used = {name.replace(".", "/") for s in starts for name in graph.find_upstream_modules(s)}
    files = {f"{name}.py" for name in used if (ROOT / f"{name}.py").exists()}
    assert "runner/analysis/numerics/state.py" in files
    harmless = ("errors", "lockstep/", "report/", "secrets", "store/", "telemetry")
    keyed = our_code(FileHashes(tmp_path), with_rewrites=True)
    assert {name for name in files - keyed.keys() if not any(h in name for h in harmless)} == set()


@pytest.mark.slow
@pytest.mark.parametrize("midway", [False, True])
def test_an_installed_package_that_is_edited_in_place(project, monkeypatch, midway):
    source = "def act(x):\n    return x * 1\n"
    hashed = base64.urlsafe_b64encode(hashlib.sha256(source.encode()).digest()).decode()
    own_model(project)
    os.remove("ops.py")
    module = project.write("site-packages/ops.py", source)
    project.write("site-packages/ops-1.dist-info/RECORD", f"ops.py,sha256={hashed[:-1]},29\n")
    monkeypatch.setenv("PYTHONPATH", str(module.parent), prepend=os.pathsep)
    command = (*MINE, "seed=0", *QUICK, "out=out", "workers=1")

    def spawn(status=0):
        """A warm fork server is older than the package, and would take that for an edit."""
        return finish(project.start(*command), status)

    if midway:  # the worker holds the old code, and the disk the new
        edit = f"import ops; os.system('echo >> {module}')"
        project.edit("net.py", "    width =", f"    {edit}\n    width =")
        assert "Changed while the trial ran: ops" in spawn(status=3).err
        assert project.comparison()["seeds"] == 0
        return
    spawn()
    before = project.scores()
    module.touch()
    spawn()
    assert project.counts() == (0, 2)
    module.write_text(source.replace("* 1", "* 99"))
    assert "ops changed" in spawn().err
    assert project.scores() != before


@pytest.mark.slow
def test_a_file_that_the_model_is_given_counts_though_its_read_is_unseen(project):
    own_model(project)
    project.edit("net.py", "classes):", "classes, pretrained):")
    for content in ("one", "two"):
        project.write("encoder.bin", content)
        project.trial(*MINE, "seed=0", *QUICK, "model.pretrained=encoder.bin")
        assert project.counts() == (2, 0)


@pytest.mark.parametrize(
    "path", ["/run/media/disk/train.py", "/dev/shm/train.py", "/usr/src/app/train.py"]
)
def test_code_is_tracked_wherever_it_lives(path):
    assert is_local(path) and not is_local(torch.__file__)


@pytest.mark.slow
@pytest.mark.extras("mlflow")
def test_a_trial_that_fails_early_leaves_no_old_verdict(project, monkeypatch):
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "chained_interp")  # a name, and no secret
    assert "***" not in str(project.trial(*V, *QUICK)) + str(project.verdict())
    project.trial(*V, *QUICK, "task=video", status=2)
    assert not (project.folder / "out/verdict.json").exists()


@pytest.mark.slow
def test_a_file_that_the_model_only_asks_about(project):
    own_model(project)
    project.edit("net.py", "    first,", "    width += os.path.exists('wide')\n    first,")
    for change in (lambda: None, lambda: project.write("wide", "")):
        change()
        project.trial(*MINE, "seed=0", *QUICK)
        assert project.counts() == (2, 0)


@pytest.mark.slow
def test_a_link_and_a_variable_that_a_library_reads(project, monkeypatch):
    for version in (1, 2):
        project.write(f"v{version}/helper.py", f"SIZE = {version}")
        project.write(
            f"v{version}/train.py",
            """
            import click, helper, json, pathlib, sys

            @click.command()
            @click.argument("extra", default=0)
            @click.option("--scale", default=1, envvar="SCALE")
            def main(extra, scale):
                if not pathlib.Path("done").exists():
                    pathlib.Path("done").write_text("")
                print(json.dumps({"acc": helper.SIZE * scale + extra}))

            main()
            """,
        )
    project.write("conf/variant/mine.yaml", "args: '5'")
    project.write("data.txt", "")
    settings = (*MINE[:3], "task=script", "task.path=now/train.py", "task.inputs=data.txt")

    def score():
        project.trial(*settings, "seed=0")
        return project.scores()["script", "baseline", 0], project.counts()[0]

    os.symlink("v1", "now")
    assert score() == ("1.0", 2)
    monkeypatch.setenv("COLUMNS", "77")
    assert score() == ("1.0", 0)
    monkeypatch.setenv("SCALE", "10")
    assert score() == ("10.0", 2)
    os.remove("now")
    os.symlink("v2", "now")
    assert score() == ("20.0", 2)


@pytest.mark.slow
@pytest.mark.extras("mlflow")
def test_compare_never_pools_runs_from_before_and_after_an_edit(project):
    own_model(project)
    project.trial(*MINE, "seed=0,1", *QUICK)
    project.trial(*MINE, "seed=0,1", *QUICK, "fresh=true")
    [found] = project.run("compare", "--experiment", "seedtrial", "--json").json()["comparisons"]
    assert (found["seeds"], found["gap"]) == (2, project.comparison()["gap"])
    project.edit("ops.py", "x * 1", "x * 9")
    project.trial(*MINE, "seed=2,3", *QUICK)
    project.run("compare", "--experiment", "seedtrial").refused("versions of ops.py")


@pytest.mark.slow
@pytest.mark.parametrize(("edited", "status"), [("mine", 3), ("other", 0)])
def test_a_variant_file_that_is_edited_while_the_trial_runs(project, edited, status):
    own_model(project)
    edit = f"echo 'train: {{lr: 0.5}}' > conf/variant/{edited}.yaml"
    project.before_training(f"__import__('os').system({edit!r})")
    said = project.trial(*MINE, "seed=0", *QUICK, status=status).err
    assert ("the config of mine" in said) == project.verdict()["partial"] == bool(status)


@pytest.mark.slow
def test_the_results_folder_is_no_input(project):
    own_model(project)
    for counts in ((2, 0), (0, 2)):
        project.trial(*MINE, "seed=0", *QUICK, "task.inputs=.", "results=kept")
        assert project.counts() == counts


def large_file(path, last_byte):
    """Over 64 MiB, with the same size and time whatever it holds."""
    with open(path, "wb") as file:
        file.seek(65 << 20)
        file.write(last_byte)
    os.utime(path, (0, 0))


def test_large_files_count_by_content_where_size_and_times_agree(tmp_path, monkeypatch):
    for name, last_byte in (("a", b"1"), ("b", b"2"), ("copy", b"1")):
        large_file(tmp_path / name, last_byte)
    status = os.stat(tmp_path / "a")
    monkeypatch.setattr(os, "stat", lambda *_, **__: status)  # as on a disk with no inode numbers
    monkeypatch.setattr(time, "time_ns", lambda: status.st_ctime_ns + 10**10)
    a, b, copy = (FileHashes(tmp_path).of(tmp_path / name) for name in ("a", "b", "copy"))
    assert a == copy != b
    large_file(tmp_path / "a", b"2")
    assert FileHashes(tmp_path / "next command").of(tmp_path / "a") == b


def test_a_file_rewritten_within_one_tick_of_the_clock(tmp_path, monkeypatch):
    path, hashes = tmp_path / "a", FileHashes(tmp_path)
    path.write_text("1")
    status, before = path.stat(), hashes.of(path)
    path.write_text("2")
    monkeypatch.setattr(os, "stat", lambda *_, **__: status)
    assert hashes.of(path) != before


@pytest.mark.slow
def test_a_large_checkpoint_is_known_by_its_content(project):
    padding = torch.zeros(65 << 20, dtype=torch.uint8)
    for seed, name in enumerate(("a.pt", "b.pt")):
        torch.manual_seed(seed)
        torch.save({"state_dict": UNet(3, 4).state_dict(), "padding": padding}, name)
        os.utime(name, (0, 0))
    shutil.copy("a.pt", "copy.pt")
    for name, counts in (("a.pt", (2, 0)), ("b.pt", (2, 0)), ("copy.pt", (0, 2))):
        project.trial(*V, *QUICK, f"weights={name}")
        assert project.counts() == counts


@pytest.mark.slow
def test_a_large_file_that_the_model_reads(project):
    own_model(project)
    project.edit("net.py", "    first,", "    width += open('big', 'rb').read()[-1]\n    first,")
    for last_byte, counts in ((b"1", (2, 0)), (b"1", (0, 2)), (b"2", (2, 0))):
        large_file("big", last_byte)
        project.trial(*MINE, "seed=0", *QUICK)
        assert project.counts() == counts


@pytest.mark.slow
def test_each_run_of_a_network_has_its_own_process_whatever_it_leaves_running(project):
    own_model(project)
    leaving = "print('built', len(seen)); seen.append(1); Thread(target=Event().wait).start()"
    project.edit("net.py", "    first,", f"    {leaving}\n    first,")
    project.edit("net.py", "import os", "import os\nfrom threading import Event, Thread\nseen = []")
    project.trial(*MINE, "seed=0,1", *QUICK, "timeout=60")
    outputs = project.folder.glob(".seedtrial/**/output.txt")
    assert [path.read_text() for path in outputs] == ["built 0\n"] * 4

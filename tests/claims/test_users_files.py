"""A checkout has its revision's own files, and nothing of the user's is changed or downloaded."""

import shutil
import subprocess
from pathlib import Path

import pytest

import runner
from runner.analysis.errors import InputError
from runner.tasks import revisions, untracked_files

slow = pytest.mark.slow


def git(commands, folder="."):
    identity = "-c user.name=a -c user.email=a@example.com -c protocol.file.allow=always"
    for command in commands.split("; "):
        subprocess.run(
            f"git {identity} {command}", shell=True, check=True, cwd=folder, capture_output=True
        )


def checked_out(folder):
    data = untracked_files.Untracked((), ())
    into = folder.folder.parent / "copies"
    shutil.rmtree(into, ignore_errors=True)
    return revisions.check_out(revisions.commit_of("main"), folder.folder, into, data)


def git_files():
    return {path: path.read_bytes() for path in Path(".git").rglob("*") if path.is_file()}


def test_submodules(folder):
    inner = folder.write("../inner/ops.py", "old").parent
    git("init -b main; add .; commit -m one", inner)
    git(f"init -b main; submodule add {inner} lib")
    git("config -f .gitmodules submodule.lib.ignore dirty; commit -am one")
    folder.write("lib/ops.py", "new")
    assert revisions.changed_files("main", folder.folder) == ["lib/ops.py"]
    assert (checked_out(folder) / "lib/ops.py").read_text() == "old"
    git("rm -f lib")
    with pytest.raises(InputError, match="submodule lib"):
        checked_out(folder)


@slow
def test_git_lfs(folder):
    assert shutil.which("git-lfs"), "install git-lfs"
    folder.write("same.bin", "same"), folder.write("edited.bin", "old")
    git("init -b main; lfs install --local; lfs track '*.bin'; add .; commit -m one")
    folder.write("edited.bin", "new")
    before = git_files()
    assert revisions.changed_files("main", folder.folder) == ["edited.bin"]
    assert (checked_out(folder) / "edited.bin").read_text() == "old" and git_files() == before
    shutil.rmtree(".git/lfs")
    with pytest.raises(InputError, match=r"edited\.bin is in Git LFS.*git lfs fetch"):
        checked_out(folder)
    folder.write("edited.bin", "old")
    assert (checked_out(folder) / "same.bin").read_text() == "same"
    assert not list(Path(".git").glob("lfs/objects/*/*/*"))


def test_a_partial_clone_downloads_nothing(folder):
    origin = folder.write("../origin/ops.py", "old").parent
    git("init -b main; add .; commit -m one; config uploadpack.allowFilter true", origin)
    git(f"clone --filter=blob:none --no-checkout file://{origin} .")
    before = git_files()
    with pytest.raises(InputError, match="git says"):
        checked_out(folder)
    assert git_files() == before


OLD_REVISION = """
import os, shutil, subprocess, sys, torch
for name in ("large/0", "large/1", "large/deep/file", "small"):
    assert open(f"kept/{name}").read() == "precious"
torch.save(torch.ones(1), "kept/large/0")
open("kept/large/1", "a").write("more")
assert open("kept/large/1").read() == "preciousmore"
os.remove("kept/large/2"), os.rename("kept/large/3", "kept/large/4")
shutil.rmtree("kept/large/deep")
subprocess.run("echo gone > kept/small", shell=True)
if "absolute" in sys.argv:
    open(os.environ["OWN"], "w").close()
"""


@slow
def test_a_baseline_writes_through_to_nothing(project, monkeypatch):
    """A large folder is linked whole, and a small file is copied."""
    score = "import torch\nprint('loss:', torch.nn.Linear({}, 1)(torch.ones({})).item())"
    project.write("train.py", OLD_REVISION + score.format(2, 2))
    project.write(".gitignore", "kept\nout\nmlflow.db\n.seedtrial")
    git("init -b main; add .; commit -m one")
    project.write("train.py", score.format(3, 3))
    names = [f"large/{n}" for n in range(untracked_files.MOST_IN_A_FOLDER + 1)]
    files = [
        project.write(f"kept/{name}", "precious") for name in (*names, "large/deep/file", "small")
    ]
    monkeypatch.setenv("OWN", str(files[-1]))
    trial = "--against=main", "seed=0", "--", "python", "train.py"
    project.trial(*trial)
    project.trial(*trial, "absolute", status=2).refused("about to replace", "kept/small")
    assert {file.read_text() for file in files} == {"precious"}


def test_a_key_given_twice_in_a_variant_file(folder):
    rewrite = "rewrites: [{module: torch.nn.ReLU, with: torch.nn.SiLU}]\n"
    path = folder.write("conf/variant/twice.yaml", rewrite * 2)
    for settings in (("--config-dir=conf", "variant=twice"), (f"variant={path}",)):
        folder.run("diff", *settings).refused("rewrites")
    import torch

    with pytest.raises(ValueError, match="rewrites is given twice"):
        runner.apply(torch.nn.Sequential(torch.nn.ReLU()), str(path))

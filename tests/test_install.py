"""An installed copy, beside a user's own models, analysis and conf."""

import os
import shutil
import site
import subprocess
import sys
from pathlib import Path

import pytest

from tests.project import QUICK, ROOT

pytestmark = pytest.mark.slow


def call(*command, **options):
    ended = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert ended.returncode == 0, ended.stdout + ended.stderr
    return ended.stdout


def install(package, venv):
    """Returns the folder of its packages."""
    call(sys.executable, "-m", "venv", "--without-pip", venv)
    packages = next(venv.glob("lib/*/site-packages"))
    # pip and the dependencies are borrowed, but not the .pth file that leads to this checkout.
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    flags = ("--no-compile", "--no-deps", "--no-build-isolation", "--ignore-installed")
    call(venv / "bin/python", "-m", "pip", "install", *flags, package)
    return packages


def contents(packages):
    """But for pip's notes of where they came from."""
    files = (path for path in packages.rglob("*") if path.is_file())
    kept = (path for path in files if path.name not in ("RECORD", "direct_url.json"))
    return {path.relative_to(packages): path.read_bytes() for path in kept}


def test_an_install_from_a_wheel_or_from_git(project, tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    checkout, venv = tmp_path / "checkout", tmp_path / "venv"
    for name in call(
        "git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT
    ).splitlines():
        if os.path.lexists(ROOT / name):
            (checkout / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, checkout / name, follow_symlinks=False)
    for step in (
        ["init"],
        ["add", "-A"],
        ["-c", "user.name=t", "-c", "user.email=t@t", "commit", "-m", "t"],
    ):
        call("git", *step, cwd=checkout)
    from_git = install(f"git+{checkout.as_uri()}", tmp_path / "from_git")
    call(sys.executable, "-m", "build", "--no-isolation", checkout)  # by way of the sdist
    packages = install(next(checkout.glob("dist/*.whl")), venv)
    assert contents(from_git) == contents(packages)  # so what follows holds for both
    shutil.rmtree(checkout)
    assert not {"models", "analysis", "conf", "tests"} & {path.name for path in packages.iterdir()}

    shutil.copytree(ROOT / "examples/own_script", project.folder, dirs_exist_ok=True)
    for name in ("models", "analysis", "conf"):
        project.write(f"{name}/mine.py", "WHOSE = 'mine'")
    for with_init, program in (
        (False, [venv / "bin/seedtrial"]),
        (True, [venv / "bin/python", "-m", "runner"]),
    ):
        for name in ("models", "analysis", "conf") * with_init:
            Path(name, "__init__.py").touch()
        call(*program, "variant=chained_interp", "seed=0", *QUICK, "fresh=true", "out=out")
        assert project.counts() == (2, 0)
        whose = (
            "import runner, models.mine, analysis.mine, conf.mine; runner.diff; "
            "print(runner.__file__, conf.mine.WHOSE)"
        )
        assert call(venv / "bin/python", "-c", whose).split() == [
            str(packages / "runner/__init__.py"),
            "mine",
        ]

    script = [
        "--config-dir",
        "my_conf",
        "task=script",
        "task.path=train.py",
        "task.metric=accuracy",
        "task.args=--seed {seed} --steps 5",
    ]
    call(
        venv / "bin/seedtrial",
        *script,
        "variant=tanh_gelu,manual_linear",
        "seed=range(2)",
        "out=out",
    )
    gelu, linear = (
        places for c in project.verdict()["comparisons"] for places in c["fired"].values()
    )
    assert gelu == {"encoder": 6}
    assert sum(calls for place, calls in linear.items() if place.startswith("encoder")) == 4 * 6

"""Record what a release answers and stores, for `test_releases.py`.

    python -m tests.releases.record NAME /PATH/TO/ITS/bin/python [COMMAND ...]

With no commands it records all of them, and any stored files that are missing.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

from tests.releases.commands import COMMANDS, HERE, STORED, answer_of, promised

SAVE_MODELS = """
import torch, runner, net
for name, swap in (
    ("module_swap", "torch.nn.ReLU=torch.nn.Tanh"),
    ("function_swap", "torch.nn.functional.gelu=ops.relu"),
):
    torch.manual_seed(0)
    torch.save(runner.apply(net.build(), swap), f"{name}.pt")
"""


@contextmanager
def new_project():
    with tempfile.TemporaryDirectory() as name:
        yield shutil.copytree(HERE / "project", Path(name, "project"))


def run(python, folder, *arguments, check=False):
    kept = {k: v for k, v in os.environ.items() if not k.startswith(("MLFLOW_", "PYTHONPATH"))}
    environment = kept | {"PATH": f"{Path(python).parent}{os.pathsep}{os.defpath}"}
    options = {"cwd": folder, "env": environment, "stdout": subprocess.PIPE, "text": True}
    return subprocess.run([python, *arguments], check=check, **options)


def store(python, release):
    """The results folder is kept without its reports, which nothing reads back."""
    with new_project() as folder:
        run(python, folder, "-c", SAVE_MODELS, check=True)
        for path in folder.glob("*.pt"):
            shutil.copy(path, release)
        for command in STORED.values():
            run(python, folder, "-m", "runner", *command.split(), check=True)
        left_out = shutil.ignore_patterns("outputs", "lock", "scratch", "written", ".*")
        shutil.copytree(folder / ".seedtrial", release / "results_folder", ignore=left_out)


def main(name, python, *commands):
    release = HERE / name
    release.mkdir(exist_ok=True)
    if not (release / "results_folder").exists():
        store(python, release)
    for command in commands or COMMANDS:
        with new_project() as folder:
            if command == "list":
                shutil.copytree(release / "results_folder", folder / ".seedtrial")
            ended = run(python, folder, "-m", "runner", *COMMANDS[command].split())
            answer = promised(command, answer_of(ended.returncode, ended.stdout, folder))
        (release / f"{command}.json").write_text(json.dumps(answer, indent=1) + "\n")
        print(f"{command}: status {ended.returncode}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])

"""A user's folder, and the commands that they run in it."""

import csv
import json
import os
import re
import shlex
import sqlite3
import subprocess
import sys
import textwrap
import time
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import psutil

from runner import cli
from runner.analysis.report import files
from runner.execution import worker
from runner.execution.inspecting import Inspect
from runner.execution.lockstep import InLockstep
from runner.instrument.run_failures import Cause, Failure
from runner.store.tracking.logger import MlflowLogger
from tests.warm_start import shared_servers, warm_command, warm_fork_server, warm_script

ROOT = Path(__file__).parent.parent
SHARED = ROOT.parent / "shared" / "data"
TINY = ("train.steps=2", "data.train_items=8", "data.test_items=4", "device=cpu")
QUICK = (*TINY, "data.side=16", "train.crop=16")
EXTRAS = frozenset({"diff", "plots", "mlflow"})
"""What a trial does besides its runs and its verdict. Together they are half of a tiny one."""
EXPORTERS = (
    "onnxscript.function_libs.torch_lib.ops",
    "torch._functorch.aot_autograd",
    "torch.export._trace",
    "torch.onnx._internal.exporter._compat",
)
"""For the `preload` mark: the slow imports of a run that exports its model."""


@dataclass
class Ended:
    status: int
    out: str
    err: str

    def json(self):
        return json.loads(self.out)

    def refused(self, *words):
        assert self.status == 2, self.out + self.err
        assert "Traceback" not in self.err
        for word in words:
            assert word in self.err, self.err


class Project:
    def __init__(self, folder, capture, monkeypatch, extras=EXTRAS, preload=()):
        """Trials in this process do only these `extras`, and their runs find `preload` imported."""
        self.folder, self._capture, self._monkeypatch = folder, capture, monkeypatch
        self._extras, self._preload = extras, preload
        servers = partial(warm_fork_server, worker.ForkServer, preload)
        monkeypatch.setattr(worker, "ForkServer", servers)
        if "plots" not in extras:
            monkeypatch.setattr(files, "_pictures", lambda _: {})
            monkeypatch.setattr("runner.analysis.report.plots.error", lambda _: None)
        if "mlflow" not in extras:
            for method in ("__init__", "begin", "add", "end", "refuse", "add_report"):
                monkeypatch.setattr(MlflowLogger, method, lambda *_, **__: None)
            monkeypatch.setattr(MlflowLogger, "destination", "nowhere", raising=False)

    def write(self, name, text):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text), encoding="utf-8")
        return path

    def edit(self, name, old, new):
        text = (self.folder / name).read_text()
        assert old in text
        self.write(name, text.replace(old, new))

    def before_runs(self, code):
        """Have every fork server run `code` as it starts, and so every run process inherit it."""
        self._at_start("'fork_server' in str(sys.orig_argv)", code)

    def warm_submitit_jobs(self, unless="False"):
        """Have each job take a warm fork server, unless that expression holds as it starts."""
        self._at_start(
            f"'submitit.core._submit' in sys.orig_argv and not ({unless})",
            f"from tests.warm_start import use_servers\nuse_servers({shared_servers()!r})",
        )

    def _at_start(self, condition, code):
        guarded = f"import glob, os, sys\nif {condition}:\n"
        body = textwrap.indent(textwrap.dedent(code), "    ")
        path = self.write("../site-packages/sitecustomize.py", guarded + body)
        self._monkeypatch.setenv("PYTHONPATH", str(path.parent), prepend=os.pathsep)

    def before_training(self, code):
        """Run `code`, which sees `learner`, before each training in the built-in loop."""
        body = textwrap.indent(textwrap.dedent(code), "    ")
        self.before_runs(
            "from runner.tasks.builtin import runs\n"
            f"def train(learner, train=runs.train):\n{body}\n    return train(learner)\n"
            "runs.train = train"
        )

    def run(self, *arguments):
        """A command in this process, which saves its imports."""
        self._capture.readouterr()
        status = cli.main(arguments)
        return Ended(status, *self._capture.readouterr())

    def python(self, *arguments):
        """What `python ARGUMENTS` prints, with no seedtrial. It must succeed."""
        environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "MASTER_ADDR": "127.0.0.1"}
        if str(arguments[0]).endswith(".py"):
            return finish(warm_script(arguments, environment, self._preload)).out
        return subprocess.check_output([sys.executable, *arguments], text=True, env=environment)

    def edited_score(self, script, old, new, name, launcher=(), seed=0):
        """The oracle: what a copy of the script prints, seeded, with the change in its source."""
        seeding = f"import torch; torch.manual_seed({seed}); torch.set_num_threads(1)\n"
        edited = self.write(
            "edited.py", seeding + (self.folder / script).read_text().replace(old, new)
        )
        printed = self.python(*launcher, edited)
        return float(re.findall(rf"{name}\W+?(-?\d[\d.e-]*)", printed)[-1])

    def next_step(self, ended, purpose):
        """Runs the command that an answer offers for that purpose, as a shell would split it."""
        [line] = re.findall(rf"\nNext, [^\n]*{purpose}.*:\n  seedtrial (.*)", ended.out)
        return self.run(*shlex.split(line))

    def scores_of(self, variant):
        return [float(score) for (_, arm, _), score in self.scores().items() if arm == variant]

    def trial(self, *settings, status=0):
        """A trial whose driver is this process."""
        with self._monkeypatch.context() as patch:
            if "diff" not in self._extras:
                left_out = Failure(Cause.CRASH, "This test leaves the diff out.")
                for request in (Inspect, InLockstep):
                    patch.setattr(request, "answers", lambda *_: iter([left_out]))
            ended = self.run("workers=1", "out=out", *settings)
        assert status is None or ended.status == status, ended.out + ended.err
        return ended

    def start(self, *arguments):
        """A command with a process and fork servers of its own, as signals need."""
        return warm_command(arguments, warm_servers=False)

    def start_cold(self, *arguments, **options):
        """A command in a new interpreter, as tests of start-up need. It takes seconds more."""
        return subprocess.Popen(
            [sys.executable, "-m", "runner", *arguments],
            cwd=self.folder,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
            **options,
        )

    def spawn(self, *arguments, status=0):
        """A whole command, in a process of its own."""
        return finish(warm_command(arguments, warm_servers=True), status)

    def verdict(self, out="out"):
        def not_strict(name):
            raise AssertionError(f"verdict.json holds {name}")

        return json.loads(
            (self.folder / out / "verdict.json").read_text(), parse_constant=not_strict
        )

    def comparison(self, out="out"):
        [only] = self.verdict(out)["comparisons"]
        return only

    def counts(self, out="out"):
        runs = self.verdict(out)["runs"]
        return runs["trained"], runs["reused"]

    def rows(self, out="out"):
        with (self.folder / out / "scores.csv").open(encoding="utf-8") as file:
            return list(csv.DictReader(file))

    def scores(self, out="out"):
        return {(r["task"], r["variant"], int(r["seed"])): r["score"] for r in self.rows(out)}

    def result_files(self):
        return sorted(self.folder.glob(".seedtrial/results/*/*/*.json"))

    def logged(self, store="mlflow.db"):
        """Each MLflow run's name and status."""
        assert "mlflow" in self._extras, 'mark this test with @pytest.mark.extras("mlflow")'
        with closing(sqlite3.connect(self.folder / store, timeout=30)) as database:
            return sorted(database.execute("SELECT name, status FROM runs"))

    def finished_runs(self, store="mlflow.db"):
        return [name for name, status in self.logged(store) if status == "FINISHED" and "/" in name]

    def processes(self):
        """Those at work in this folder, apart from the test's own."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if Path(process.cwd()) == self.folder and process.pid != os.getpid():
                    found.append(process)
        return found


def finish(process, status=0):
    try:
        out, err = process.communicate(timeout=600)
    finally:
        process.kill()
    assert status is None or process.returncode == status, out + err
    return Ended(process.returncode, out, err)


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)

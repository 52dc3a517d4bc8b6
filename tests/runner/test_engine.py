"""The engine's interfaces, used as new code would use them."""

import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

from runner.analysis.statistics.compare import judge
from runner.analysis.statistics.comparison import Labels
from runner.analysis.statistics.design import Design, Unit
from runner.cache.run_folder import RunFolder
from runner.config.plan import plan_for
from runner.execution.context import Context
from runner.execution.job import Event, Journal
from runner.execution.messages import Setup
from runner.execution.worker import Host
from runner.instrument.run_failures import Failure
from runner.trial.engine import run_trial
from tests.project import QUICK, ROOT

TOY = '''
"""Fit a line by gradient descent."""

from runner.store.results import Outcome, Status
from runner.tasks.interface import Review, Run, Task


class Toy(Task):
    description = "Fits a line."
    imports = ()
    steps: int = 30

    def run(self, run: Run) -> list[Outcome]:
        import torch

        from runner.rewriting.swaps import Swaps

        torch.manual_seed(run.seeds[0])
        swaps, x = Swaps(run.arm.variant.rewrites), torch.randn(64, 1)
        model = swaps.adopt(torch.nn.Sequential(torch.nn.Linear(1, 1), torch.nn.Identity()))
        for _ in range(self.steps):
            with swaps:
                loss = (model(x) - 3 * x).square().mean()
            for weight, gradient in zip(model.parameters(), torch.autograd.grad(loss, model.parameters())):
                weight.data -= 0.1 * gradient
        return [Outcome(status=Status.FINISHED, metric="mse", score=loss.item(), fired=swaps.fired)]

    def review(self, runs) -> Review:
        return Review(lower_is_better=True)


KINDS = {"toy": Toy}
'''  # noqa: E501


def test_a_new_kind_of_task_is_one_file(project):
    shutil.copytree(ROOT / "runner", "copy/runner")
    project.write("copy/runner/tasks/toy.py", TOY)
    project.write("copy/ops.py", "import torch\ndef squash(old):\n    return torch.nn.Tanh()")
    project.write(
        "copy/own/variant/squash.yaml", "rewrites: [{module: torch.nn.Identity, with: ops.squash}]"
    )
    command = [sys.executable, "-m", "runner", "--config-dir", "own", "task=toy", "task.steps=40"]
    command += ["variant=squash", "seed=range(6)", "out=../out"]
    ended = subprocess.run(command, cwd="copy", capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr
    found = project.comparison()
    assert (found["task"], found["verdict"], found["metric"]) == ("toy", "worse", "mse")
    assert found["fired"] == {"torch.nn.Identity -> ops.squash": {"1": 40}}
    assert found["baseline_scores"]["mean"] < 0.01 and len(project.finished_runs()) == 12


def test_a_trial_is_a_function_of_its_plan_that_prints_nothing(project, capfd):
    plan = plan_for(["variant=chained_interp", "seed=range(9)", *QUICK, "out=out"])
    findings = run_trial(replace(plan, sweep=None, seeds=(4, 7)))
    assert capfd.readouterr() == ("", "")
    [evidence] = findings.evidence
    assert evidence.seeds == ["4", "7"] and evidence.diff.kind == "different"
    assert evidence.comparison.gap == project.comparison()["gap"] and not findings.troubled


@pytest.mark.slow
@pytest.mark.parametrize("command", [("seed=0",), ("seed=0", "hydra/launcher=basic"), ("diff",)])
def test_the_driver_imports_no_torch(project, command):
    code = "import sys, runner.cli; sys.exit(runner.cli.main() or 'torch' in sys.modules)"
    arguments = [*command, "variant=chained_interp", *QUICK]
    ended = subprocess.run([sys.executable, "-c", code, *arguments], capture_output=True, text=True)
    assert ended.returncode == 0 and "chained_interp against" in ended.stdout, ended.stderr


@pytest.mark.parametrize("word", ["seed", "test item", "anything"])
def test_a_label_never_steers_the_statistics(word):
    scores = np.random.default_rng(0).normal(size=(2, 30))
    by_seed = judge(*scores, Design(), Labels(unit=word))
    by_item = judge(*scores, Design(unit=Unit.TEST_ITEM), Labels(unit=word))
    assert by_seed.margin == pytest.approx(np.std(scores[0], ddof=1)) and by_item.margin is None
    assert (by_seed.to_dict()["unit"], by_item.to_dict()["unit"]) == ("seed", "test item")


def test_a_run_process_whose_trial_has_just_ended_leaves_in_silence(folder, capfd):
    context = Context.here(folder.folder, folder.folder)
    host = Host(context)
    try:
        process = host.start(Setup(context, 1, "", RunFolder(folder.folder / "removed")))
        assert isinstance(process.call(list, 60).value, Failure)
    finally:
        host.close()
    assert capfd.readouterr().err == ""


def test_a_journal_that_is_cut_short_or_arrives_late(tmp_path):
    path = tmp_path / "journal"
    writer, reader = Journal(path), Journal(path)
    writer.add(Event(0, "lost"))
    path.write_bytes(path.read_bytes()[:-9])  # its job was killed here, and started again
    writer.add(Event(1, "first"))
    writer.add(Event(2, "second"))
    whole = path.read_bytes()
    path.write_bytes(whole[:-20] + bytes(10) + whole[-10:])
    assert reader.new_events() == [Event(1, "first")]
    path.write_bytes(whole)
    assert (reader.new_events(), reader.new_events()) == ([Event(2, "second")], [])

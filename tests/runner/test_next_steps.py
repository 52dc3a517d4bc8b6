"""The terminal says what matters, and the command that it offers next works when pasted."""

import shlex

import pytest

from runner.config.command_line import CommandLine
from tests.project import QUICK

SCRIPT = """
    import torch
    from torch import nn
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 16), nn.GELU(), nn.Linear(16, 2))
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    x = torch.randn(400, 4)
    y = (x[:, 0] > 0).long()
    for step in range(STEPS):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x[:64]), y[:64]).backward()
        optimizer.step()
    with torch.no_grad():
        print(f"accuracy: {(model.eval()(x).argmax(1) == y).double().mean():.4f}")
"""
SWAP, COMMAND = "--swap=torch.nn.GELU=torch.nn.Tanh", ("--", "python", "my train.py")


def write(project, *edits, steps=25):
    project.write("my train.py", SCRIPT.replace("STEPS", str(steps)))
    for old, new in edits:
        project.edit("my train.py", old, new)


def test_a_flags_value_and_the_users_command_are_never_taken_for_settings():
    typed = "seed=0 --extra-args seed=3 margin=1 --swap=a.b=c.d -- python t.py margin=2 'a b'"
    line = CommandLine.parse("", shlex.split(typed))
    rest = "--swap a.b=c.d -- python t.py margin=2 'a b'"
    assert line.for_command("diff").as_next_step("").arguments == f"diff --extra-args seed=3 {rest}"
    more = line.adding("seed=range(9)").as_next_step("").arguments
    assert more == f"'seed=range(9)' --extra-args seed=3 margin=1 {rest}"


@pytest.mark.slow
def test_too_few_seeds_lead_to_a_trial_with_more_that_reuses_them(project):
    ended = project.trial("variant=chained_interp", "seed=7,8", "margin=0.5", *QUICK)
    assert project.comparison()["verdict"] == "inconclusive"
    assert project.verdict()["next_steps"][0]["command"] in ended.out.splitlines()[-1]
    assert project.next_step(ended, "to decide it").status == 0
    assert project.comparison()["verdict"] == "equivalent" and project.counts()[1] == 4


@pytest.mark.slow
@pytest.mark.extras("diff")
def test_a_diff_leads_to_a_trial_that_overrides_a_fixed_seed_and_repeats_the_cause(project):
    write(project)
    ended = project.run("diff", SWAP, "--fixed-shapes", "margin=0.1", *COMMAND)
    assert "candidate" not in ended.out and "against baseline on train.py" in ended.out
    ended.out = ended.out.replace("stop=early", "seed=0,1 out=out")
    trial = project.next_step(ended, "more than seed noise")
    assert trial.status == 0 and len(set(project.scores_of("baseline"))) == 2, trial.err
    assert "The variant computes another function. In module 1," in trial.out
    assert "may not have learnt" not in trial.out


@pytest.mark.slow
def test_an_evaluation_with_no_margin_leads_to_a_verdict_with_an_interval(project):
    write(project, steps=0)
    ended = project.run("evaluate", SWAP, "out=out", *COMMAND)
    assert project.comparison()["interval"] is None
    assert project.next_step(ended, "for a verdict").status == 0
    assert project.comparison()["interval"] and project.comparison()["margin"] == 0.01
    assert "At fault: module 1" in project.next_step(ended, "layer at fault").out


@pytest.mark.slow
@pytest.mark.parametrize(
    ("edits", "words"),
    [
        ([("(x[:, 0] > 0).long()", "torch.randint(2, (400,))")], "guessing among 2 classes"),
        ([(", 0.5)", ", 1e-6)"), ("accuracy:", "f1:")], "its training loss went from"),
    ],
)
def test_a_model_that_learnt_nothing_is_named_in_the_terminal(project, edits, words):
    write(project, *edits)
    ended = project.trial(SWAP, "seed=0,1", "task.override_seed=true", *COMMAND)
    assert "may not have learnt anything" in ended.out and words in ended.out

"""seedtrial in one environment, and the script in another: `make test-environments`."""

import os
import shlex
import subprocess

import pytest

from tests.instrument.forms import FORMS
from tests.instrument.test_forms import printed, write
from tests.lockstep import scripts
from tests.runner import test_blame
from tests.runner.evaluations import CLOSE, FAR, evaluate, set_up

pytestmark = pytest.mark.environments
_ASKING = "import torch; print(torch.__version__, 'cuda' if torch.cuda.is_available() else 'cpu')"


@pytest.fixture(params=["OLDEST", "NEWEST"])
def python(request):
    """The words that start it."""
    if not (command := os.environ.get(f"SEEDTRIAL_TEST_{request.param}")):
        pytest.skip("see make test-environments")
    return shlex.split(command)


def output(*command):
    return subprocess.check_output(command, text=True)


@pytest.mark.extras("diff")
def test_a_trial_has_the_scripts_versions_and_device_and_the_scores_of_an_edit(project, python):
    version, device = output(*python, "-c", _ASKING).split()
    write(project, FORMS["averaged"], device)
    settings = ("--config-dir", "conf", "variant=module,scoped_function", "task.metric=val_loss")
    project.trial(*settings, "seed=0", "--", *python, "train.py")
    for name in ("module", "scoped_function"):
        edited = float(printed(output(*python, "train.py", name), "val_loss:"))
        assert project.scores_of(name) == [edited]
    verdict = project.verdict()
    assert verdict["environment"]["torch"] == version
    assert verdict["environment"]["device"].startswith(device)
    assert [one["diff"]["class"] for one in verdict["comparisons"]] == ["different"] * 2


def test_diff_and_evaluate(project, python):
    old, new, _ = set_up(project)
    project.edit("ev.py", '"data.pt"', '"data.pt", weights_only=True')
    ended = project.run("diff", CLOSE, "--json", "--", *python, "ev.py")
    assert ended.json()["class"] == "different", ended.err
    evaluate(project, FAR, "task.metric=accuracy", "margin=0.01", command=(*python, "ev.py"))
    assert project.comparison()["outputs"]["changed"] == (old.argmax(1) != new.argmax(1)).sum()


def test_blame_names_the_site(project, python):
    project.write("ops.py", test_blame.OPS), project.write("ev.py", test_blame.SCRIPT)
    ended = project.run("blame", *test_blame.PORT, "--", *python, "ev.py")
    assert "At fault: module 2.1" in ended.out, ended.err


@pytest.mark.parametrize("python", ["OLDEST"], indirect=True)
def test_what_needs_a_newer_torch_says_which(project, python):
    set_up(project)
    settings = ("variant=torch_compile", "task.metric=accuracy")
    ended = evaluate(project, *settings, command=(*python, "ev.py"), status=None)
    ended.refused("needs torch 2.7 or later", "2.4")
    project.write("target.yaml", "unsupported: [gelu]")
    ended = project.run("port", "--target=target.yaml", "--", *python, "ev.py")
    ended.refused("needs torch 2.6 or later")


@pytest.mark.parametrize("python", ["OLDEST"], indirect=True)
def test_two_pythons_in_lockstep(project, python):
    scripts.write(project, before="optimizer.param_groups[0]['lr'] *= 1.1 if on('rate') else 1")
    older = "diff", "--json", "--against-command", shlex.join([*python, "train.py"])
    found = project.run(*older, *scripts.TRAIN, "rate").json()
    assert scripts.places(found) == [(1, "update")]
    assert found["packages"]["torch"][0].startswith("2.4")

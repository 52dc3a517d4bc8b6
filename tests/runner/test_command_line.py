import subprocess
import sys

import pytest
import torch

from runner.config.plan import plan_for
from runner.config.sweep import extra_variants
from tests.arms import VARIANTS
from tests.project import QUICK

V = "variant=chained_interp"


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ([], "Name a variant"),
        (["variant=chained"], "Did you mean chained_interp"),
        (["variant=glob(nothing*)"], "matches nothing"),
        (["variant=reseed,reseed"], "twice"),
        (["compar"], "Did you mean compare"),
        ([V, "train.step=3"], "Did you mean train.steps"),
        ([V, "+train.step=3"], "Did you mean steps"),
        ([V, "sede=3"], "Did you mean seed"),
        ([V, "--seed", "3"], "key=value"),
        ([V, "seed=1,1"], "seed=1 is given 2 times"),
        ([V, "seed=-1"], "seed=-1"),
        ([V, "seed=range(0,1,0.5)"], "whole numbers"),
        ([V, "seed=range(0)"], "0 seeds"),
        ([V, "seed=range(1000000000)"], "10,000"),
        ([V, "train.lr=range(1,100000000)"], "too many"),
        ([V, "seed=range(0,nan)"], "finite ends"),
        ([V, "seed=range(0,5,0)"], "other than 0"),
        ([V, "out=" + "a" * 300], "too long"),
        (["variant=reseed,ulp_noise", "--cfg", "job"], "one value for each key"),
        ([V, "margin=0"], "margin=0"),
        ([V, "margin=nan"], "margin=nan"),
        ([V, "margin=0.1,0.2"], "cannot be swept"),
        ([V, "alpha=0.95"], "alpha=0.95"),
        ([V, "require=equivalent"], "explicit margin"),
        ([V, "stop=soon"], "'all' or 'early'"),
        ([V, "device=mps"], "mps, are not supported"),
        ([V, "+task.stack=2"], "no setting task.stack"),
        ([V, "task.name=other"], "no kind of task"),
        ([V, "task=script", "task.path=a.py", "task.args='"], "No closing quotation"),
        ([V, "workers=0"], "workers=0"),
        ([V, "data=folder"], "data.root is not set"),
        ([V, "task=script"], "task.path is not set"),
        ([V, "task=script", "task.path=a.py", "task.pattern=("], "task.pattern"),
        ([V, "task=script", "task.path=a.py", "stack=2"], "stack=2 cannot work"),
        ([V, "task=script", "task.path=a.py", "size=full"], "would do nothing"),
        (["variant=reseed", "apply=inference"], "only the training"),
    ],
)
def test_bad_settings(folder, settings, words):
    folder.run(*settings).refused(words)
    assert not list(folder.folder.iterdir())


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("mine", "rewrites: [", "not valid YAML"),
        ("mine", "defaults: [mine]", "includes itself"),
        ("mine", "rewrites: &a [*a]", "includes itself"),
        ("mine", "train: {lr: '0.1'}", "without quotes"),
        ("mine", "rewrite: []", "Did you mean rewrites"),
        ("mine", "description: nothing", "changes nothing"),
        ("mine", "rewrites: [{function: torch.relu}]", "with is not set"),
        ("mine", "args: --fast", "only a command or task=script"),
        ("reseed", "description: mine", "name of the built-in"),
    ],
)
def test_bad_variant_files(folder, name, content, words):
    folder.write(f"conf/variant/{name}.yaml", content)
    folder.run("--config-dir", "conf", f"variant={name}").refused(words)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        (["task=video"], "never fires"),
        (["data.train_items=1000000000000"], "free memory"),
        (["model.norm=layer"], "use batch or group"),
        pytest.param(
            ["device=cuda"],
            "0 CUDA devices",
            marks=pytest.mark.skipif(torch.cuda.is_available(), reason="has one"),
        ),
    ],
)
def test_what_only_a_worker_can_see_is_refused_before_training(project, settings, words):
    project.trial(V, *QUICK, *settings, status=None).refused(words)
    assert not project.result_files()


@pytest.mark.parametrize(
    "text", ["--sizes 64,128 --lr=1e-3 --seed {seed}", r"acc=(\d+\.\d+)\\", "'${HOME}' \"a b\""]
)
def test_arguments_and_patterns_are_literal(text):
    [pair] = plan_for(
        [V, "task=script", "task.path=a.py", f"task.args={text}", f"task.pattern={text}"]
    ).pairs
    assert pair.variant.task.args == pair.variant.task.pattern == text


def test_the_main_command_can_show_its_settings(folder):
    assert "seed: range(50)" in folder.spawn(V, "seed=range(50)", "--cfg", "job").out


def test_list(folder):
    folder.write("conf/variant/mine.yaml", "description: Mine.")
    listing = folder.run("list", "--json", "--config-dir", "conf").json()
    variants = {variant["name"]: variant for variant in listing["variants"]}
    assert variants.keys() == {"baseline", "mine", *VARIANTS, *extra_variants()}
    assert variants["gelu_tanh"]["class"] == "different"
    assert len(VARIANTS) == 13 and len(listing["tasks"]) == 5


@pytest.mark.parametrize(
    "arguments",
    [
        ["--help"],
        ["list"],
        ["variant=typo"],
        [V, "sede=1"],
        ["diff", "--help"],
        ["compare", "t.csv"],
    ],
)
def test_quick_answers_import_no_torch(folder, arguments):
    folder.write("t.csv", "seed,a,b\n0,1,2\n1,2,4\n")
    command = [sys.executable, "-X", "importtime", "-m", "runner", *arguments]
    imports = subprocess.run(command, capture_output=True, text=True).stderr
    assert "runner.cli" in imports and " torch\n" not in imports and " mlflow\n" not in imports

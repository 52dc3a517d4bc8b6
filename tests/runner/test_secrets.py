import os

import pytest

from runner.secrets import hide, redact
from tests.project import QUICK, finish, wait_until

MINE = ("--config-dir", "conf", "variant=mine", "seed=range(2)")
SCRIPT = (*MINE, "task=script", "task.path=train.py", "task.pattern=score (.*)")


def nowhere(project, ended, *secrets):
    files = (path for path in project.folder.rglob("*") if path.is_file() and path.suffix != ".py")
    contents = {path: path.read_bytes() for path in files} | {"printed": str(ended).encode()}
    assert [
        name for name, held in contents.items() if any(s.encode() in held for s in secrets)
    ] == []


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("http://me:hunter2@host:5000/a", "http://me:***@host:5000/a"),
        ("postgresql://me:hu/nt@er2@host/db", "postgresql://me:***@host/db"),
        ("postgresql://me:12/34@host/db", "postgresql://me:***@host/db"),
        ("db://a:one@h,db://b:two@h", "db://a:***@h,db://b:***@h"),
        ("redis://:hunter2@host", "redis://:***@host"),
        ("mysql://host/db?password=hunter2&ssl=1", "mysql://host/db?password=***&ssl=1"),
        ("http://host:5000/runs by me@host", "http://host:5000/runs by me@host"),
    ],
)
def test_passwords_in_uris(text, shown):
    assert redact(text) == shown


def test_a_secret_is_known_when_it_is_escaped(folder):
    hide(["ab\\cd é"])
    assert redact(r"'ab\\cd é' ab\\cd \u00e9 ab%5Ccd%20%C3%A9") == "'***' *** ***"


@pytest.mark.slow
@pytest.mark.parametrize("interrupted", [False, True])
def test_what_a_script_prints(project, monkeypatch, interrupted):
    monkeypatch.setenv("TOKEN", "correct-horse")
    project.write("conf/variant/mine.yaml", "args: --token ${oc.env:TOKEN}")
    project.write(
        "train.py",
        f"""
        import os, random, sys, time
        print(sys.argv, "db://me:hunter2@db", "score", random.random() + len(sys.argv))
        if {interrupted} and "--token" in sys.argv:
            os.mkdir("held")
            time.sleep(999)
        """,
    )
    process = project.start(*SCRIPT)
    if interrupted:
        wait_until(lambda: os.path.exists("held"))
        process.terminate()
    nowhere(project, finish(process, 130 * interrupted), "correct-horse", "hunter2")
    assert "db://me:***@db" in next(project.folder.rglob("output.txt")).read_text()


@pytest.mark.slow
@pytest.mark.extras("diff", "plots", "mlflow")
def test_settings_that_are_swept_or_name_a_variable_in_quotes(project, monkeypatch):
    monkeypatch.setenv("TOKEN", "correct-horse")
    project.write(
        "net.py",
        "import torch\ndef build(channels, classes, url, token):\n"
        "    return torch.nn.Conv2d(channels, classes, 1)",
    )
    settings = ("variant=reseed", "seed=0", *QUICK, "model._target_=net.build")
    settings += ("model.token=${oc.env:'TOKEN'}",)
    ended = project.trial(*settings, "model.url='db://u:hunter2@h/a','db://u:hunter3@h/b'")
    nowhere(project, ended, "correct-horse", "hunter2", "hunter3")
    project.trial(*settings, "model.url='db://u:another@h/a'")
    assert project.counts() == (2, 0)  # it is hidden, and still in the key

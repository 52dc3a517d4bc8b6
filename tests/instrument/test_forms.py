"""Watching changes nothing, and a swap scores as the same change in the source: for each form."""

import json
import re
import sys
import textwrap

import pytest

from tests.instrument.forms import FORMS, NET, SCRIPT, SWAPS

# Forks the ranks, where torchrun would start a Python for each. test_commands.py has torchrun.
FORK_RANKS = """
import os, socket
with socket.socket() as free:
    free.bind(("127.0.0.1", 0))
    port = free.getsockname()[1]
child = os.fork()
os.environ.update(MASTER_PORT=str(port), RANK="0" if child else "1", WORLD_SIZE="2")
"""
JOIN_RANKS = "\nassert os.waitpid(child, 0)[1] == 0 if child else os._exit(0)"


def write(project, form, device="cpu"):
    script = SCRIPT.replace("# before", form.before).replace("# training", form.training)
    script = script.replace("    # score", textwrap.indent(form.score, "    "))
    project.write("train.py", FORK_RANKS + script + JOIN_RANKS if form.ranks > 1 else script)
    project.write("net.py", NET.replace('DEVICE = "cpu"', f'DEVICE = "{device}"'))
    for name, rewrites in SWAPS.items():
        text = json.dumps({"rewrites": rewrites}).replace("encoder.*", form.where)
        project.write(f"conf/variant/{name}.yaml", text)


def trial(project, *variants, status=0, gpus=1):
    settings = ("--config-dir", "conf", f"variant={','.join(variants)}", "task.metric=val_loss")
    settings += (f"task.gpus={gpus}",) if gpus > 1 else ()
    return project.trial(*settings, "seed=0", "--", sys.executable, "train.py", status=status)


def printed(text, name):
    return re.search(rf"^{name}(.*)", text, re.M)[1]


def rows(forms):
    return [
        pytest.param(form, id=name, marks=pytest.mark.preload(*form.preload))
        for name, form in forms.items()
    ]


@pytest.mark.slow
@pytest.mark.parametrize("form", rows(FORMS))
def test_form(project, form):
    check(project, form, "cpu")


def check(project, form, device):
    write(project, form, device)
    plain = project.python("train.py")
    outputs = {"baseline": plain} | {name: project.python("train.py", name) for name in SWAPS}
    expected = {name: [float(printed(text, "val_loss:"))] for name, text in outputs.items()}
    assert len({score for [score] in expected.values()}) == len(expected)

    trial(project, *SWAPS, gpus=form.gpus)
    assert {name: project.scores_of(name) for name in expected} == expected
    [watched] = project.folder.glob(".seedtrial/results/*-baseline/*/*/output.txt")
    assert printed(watched.read_text(), "looks") == printed(plain, "looks")

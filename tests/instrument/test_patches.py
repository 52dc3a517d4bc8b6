"""The table of patches, and what importing and watching need."""

import ast
import importlib
import re
import subprocess
import sys

import pytest
import torch

from runner import patches
from runner.analysis.errors import InputError
from runner.analysis.report.run_notes import WORDING
from runner.analysis.tensors import torch_internals
from tests.project import ROOT

SOURCE = [path for top in ("runner", "analysis") for path in (ROOT / top).rglob("*.py")]
NAMES = [key.split()[0] for key in patches.REASONS]


def held(name):
    module, _, path = name.partition(":")
    owner = (
        pytest.importorskip
        if module.startswith(("openvino", "executorch"))
        else importlib.import_module
    )(module)
    *classes, attribute = path.split(".")
    for part in classes:
        owner = getattr(owner, part)
    if name in patches._NOT_IN_EVERY_VERSION and not hasattr(owner, attribute):
        pytest.skip("this version of torch does not have it")
    assert hasattr(owner, attribute)
    return vars(owner).get(attribute)


@pytest.mark.parametrize("name", NAMES)
def test_each_patch_can_be_made_and_undone(name):
    held(name)  # its module is imported now
    with patches.suspended(name):
        before = held(name)
        undo = patches.patch(name, lambda native, *args, **kwargs: native(*args, **kwargs))
        assert held(name) is not before
        undo()
        assert held(name) is before


def test_wrappers_compose_and_are_undone_in_any_order():
    first = patches.patch("torch:seed", lambda native: "first")
    second = patches.patch("torch:seed", lambda native: f"second, {native()}")
    assert torch.seed() == "second, first"
    second()
    assert torch.seed() == "first"
    first()
    assert "torch:seed" not in patches.in_force()


def test_an_attribute_that_is_not_listed_cannot_be_patched():
    with pytest.raises(KeyError):
        patches.patch("torch:relu", print)


def test_a_torch_without_a_private_name_is_named_in_the_error(monkeypatch):
    monkeypatch.delattr(torch._C, "_current_graph_task_id")
    with pytest.raises(InputError, match=r"torch 2\..*_current_graph_task_id"):
        torch_internals.check_version.__wrapped__()


def test_torchs_private_names_are_in_one_module():
    private = re.compile(r"\btorch(\.\w+)*\._[a-zA-Z]|^from torch\S* import .*\b_[a-zA-Z]", re.M)
    using = {
        path.name
        for path in SOURCE
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Attribute | ast.ImportFrom) and private.match(ast.unparse(node))
    }
    assert using == {"torch_internals.py"}


def test_each_note_has_its_wording_and_each_wording_its_note():
    text = "".join(path.read_text() for path in SOURCE if path.name != "run_notes.py")
    made = set(
        re.findall(r'(?:\b_?note|note_missed|worded|\bNote|_found)\(\s*"([a-z_0-9]+)"', text)
    )
    assert made <= WORDING.keys() and all(f'"{code}"' in text for code in WORDING)


IMPORT_THE_API = """
import os, pathlib, random, sys, numpy, torch, torch._dynamo, torch.utils.checkpoint
def attributes():
    modules = [m for name, m in sys.modules.items() if name.split(".")[0] in ("torch", "os")]
    classes = [v for m in modules for v in vars(m).values() if type(v) in (type, *metaclasses)]
    owners = {id(one): one for one in (*modules, *classes, pathlib.Path, random, numpy.random)}
    return {(i, k): v for i, one in owners.items() for k, v in vars(one).items() if callable(v)}
metaclasses = type(torch.Tensor), type(torch.autograd.Function), type(torch._C.ScriptFunction)
before = attributes()
import runner
[getattr(runner, name) for name in runner.__all__]
after = attributes()
assert len(before) > 10_000
print([key[1] for key, value in after.items() if "runner" in str(getattr(value, "__code__", ""))
       and before.get(key) is not value])
"""


@pytest.mark.slow
def test_importing_the_api_patches_nothing():
    assert subprocess.check_output([sys.executable, "-c", IMPORT_THE_API], text=True) == "[]\n"

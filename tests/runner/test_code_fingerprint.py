"""Rewording a message changes no cache key, and any other edit of our code does."""

import json
import shutil
import subprocess
import sys

import pytest

from runner.cache.code import code_fingerprints
from tests.project import ROOT

SOURCE = '''
"""A module."""
LIMIT = 3  # a comment
"""An attribute."""

def read(text, spec):
    """A function."""
    if re.match(r"a+ b", text) or text == "Some words.":
        raise InputError(f"Bad {text}. " + ("Too long." if LIMIT < 9 else hint(text, "key")))
    if not text:
        spec.refuse("Empty.")
    notes.append(Note("a_code"))
    return InputError("Returned."), OutputError(0.5), f"{text}.json"
'''


@pytest.mark.parametrize(
    ("old", "new", "same_key"),
    [
        ("A module.", "Another.", True),
        ("a comment", "another", True),
        ('"""An attribute."""', "", True),
        ('"""A function."""', "", True),
        ("read(text, spec)", "read(\n    text,\n    spec,\n)", True),
        ('f"Bad {text}. "', 'f"{text!r} is bad " f"in {spec}. "', True),
        ("Too long.", "Shorten it.", True),
        ('"Empty."', 'f"{text} is empty."', True),
        ("Returned.", "Given.", True),
        ("LIMIT = 3", "LIMIT = 4", False),
        ("LIMIT = 3", "LIMIT = 3.0", False),
        ("LIMIT = 3", "LIMIT = '3'", False),
        ("LIMIT = 3", "LIMIT = (", False),
        ("a+ b", "a* b", False),
        ("Some words.", "Other words.", False),
        ("raise InputError", "raise NoScoreError", False),
        ("LIMIT < 9", "LIMIT < 8", False),
        ('"key"', '"other"', False),
        ("a_code", "b_code", False),
        ("0.5", "0.6", False),
        (".json", ".csv", False),
        ("    notes.append", "        notes.append", False),
    ],
)
def test_an_edit(old, new, same_key):
    assert old in SOURCE
    before, after = (
        code_fingerprints({"tasks/a.py": text.encode()})
        for text in (SOURCE, SOURCE.replace(old, new))
    )
    assert (before == after) == same_key


def test_a_file_of_the_analysis_counts_once_a_run_can_import_it():
    sources = {
        "tasks/a.py": b"def f():\n    from runner.analysis.numerics import one",
        "analysis/numerics/one.py": b"from ..statistics.two import x",
        "analysis/statistics/__init__.py": b"",
        "analysis/statistics/two.py": b"import runner.analysis.items.three",
        "analysis/items/three.py": b"",
        "analysis/statistics/unused.py": b"",
    }
    assert sources.keys() - code_fingerprints(sources).keys() == {"analysis/statistics/unused.py"}


def test_the_key_of_a_copy_of_our_code(folder):
    def key(after_import=""):
        code = (
            "import json, pathlib, time; from runner.cache import code, fingerprints\n"
            f"{after_import}\n"
            "cache = pathlib.Path('cache'); hashes = fingerprints.FileHashes(cache)\n"
            "print(json.dumps(code.our_code(hashes, with_rewrites=True, cache=cache)))"
        )
        return json.loads(subprocess.check_output([sys.executable, "-c", code]))

    def changed(**how):
        return {name for name, _ in key(**how).items() ^ before.items()}

    shutil.copytree(ROOT / "runner", "runner", ignore=shutil.ignore_patterns("__pycache__"))
    before = key()
    assert {"runner/analysis/notes.py", "runner/instrument/spec.py"} <= before.keys()
    [kept] = folder.folder.glob("cache/*.json")
    assert changed() == set()
    kept.write_text(kept.read_text()[:50])
    assert changed() == set()

    folder.edit("runner/tasks/command/kinds.py", "Give the script's path.", "Name a script.")
    folder.edit("runner/analysis/statistics/wording.py", "is not ruled out", "may remain")
    folder.edit("runner/analysis/report/task_notes.py", "one at a time", "in turn")
    folder.edit("runner/analysis/report/run_notes.py", "def word", "MORE = 'Words.'\ndef word")
    assert changed() == set()

    touch = "time.sleep(0.05); (code.PACKAGE / 'modes.py').touch()"
    assert changed(after_import=touch) == {"runner/modes.py"}
    folder.edit("runner/tasks/command/kinds.py", "nproc", "procs")
    folder.write("runner/new.py", "")
    assert changed() == {"runner/tasks/command/kinds.py", "runner/new.py"}

"""Imports run from runner to models and analysis, never back."""

import ast
import sys

import pytest

import runner
from tests.project import ROOT

ALLOWED = {
    "models": {"torch"},
    "analysis/statistics": {"numpy", "scipy"},
    "analysis/scores": {"numpy"},
    "analysis/report": {"numpy", "matplotlib", "jinja2"},
    "analysis/numerics": {"numpy", "torch", "yaml"},
    "hydra_plugins": {"hydra", "omegaconf"},
}
FORBIDDEN = dict.fromkeys(("config", "record", "trial", "tracking"), ("torch",))
FORBIDDEN |= dict.fromkeys(
    ("worker", "training", "swapping", "external", "data", "inspection"),
    ("mlflow", "runner.tracking", "runner.trial"),
)


def imports(folder):
    paths = sorted((ROOT / folder).rglob("*.py"))
    assert paths
    for path in paths:
        depth = len(path.relative_to(ROOT).parts) - 1
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not 0 < node.level <= depth:
                yield "." * node.level + (node.module or "")


@pytest.mark.parametrize("folder", ALLOWED)
def test_what_the_libraries_may_import(folder):
    assert {
        name.partition(".")[0] for name in imports(folder)
    } - sys.stdlib_module_names <= ALLOWED[folder]


@pytest.mark.parametrize("folder", FORBIDDEN)
def test_the_driver_has_no_torch_and_the_workers_no_mlflow(folder):
    assert [
        name for name in imports(f"runner/{folder}") if name.startswith(FORBIDDEN[folder])
    ] == []


def test_the_public_api_is_what_the_docs_name():
    docs = (ROOT / "docs/reference.md").read_text()
    assert all(getattr(runner, name) and f"`runner.{name}" in docs for name in runner.__all__)

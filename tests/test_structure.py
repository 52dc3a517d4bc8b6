"""The rules of `docs/architecture.md`, on the graph of all imports, direct or not, lazy or not."""

import ast
import graphlib
import re
import sys
from collections import defaultdict

import grimp
import pytest
from packaging.requirements import Requirement

import runner
from runner.tasks.registry import task_kinds
from tests.project import ROOT

SOURCE = [
    path
    for top in ("runner", "models", "analysis", "hydra_plugins")
    for path in sorted((ROOT / top).rglob("*.py"))
    if path.resolve() == path
]
LIBRARIES = {
    "runner.models": {"torch"},
    "runner.analysis.statistics": {"numpy", "scipy", "tqdm"},
    "runner.analysis.tables": {"numpy", "pandas", "pyarrow", "charset_normalizer", "tqdm"},
    "runner.analysis.scores": {"numpy", "pandas", "tqdm", "yaml"},
    "runner.analysis.items": {"numpy", "pandas", "pyarrow", "rapidfuzz", "scipy", "tqdm"},
    "runner.analysis.outputs": {"numpy", "torch", "ml_dtypes", "safetensors"},
    "runner.analysis.report": {"numpy", "matplotlib", "jinja2"},
    "runner.analysis.numerics": {"numpy", "torch", "yaml"},
}


@pytest.fixture(scope="module")
def graph():
    return grimp.build_graph("runner", include_external_packages=True, cache_dir=None)


def inside(graph, package):
    return {name for name in graph.modules if f"{name}.".startswith(f"{package}.")}


def imported_by(graph, modules):
    return {name for module in modules for name in graph.find_modules_directly_imported_by(module)}


def cycle(graph, parent):
    """Among the children of a package. A child stands for all that is in it."""
    depth, edges = parent.count(".") + 2, defaultdict(set)
    ours = inside(graph, parent) - {parent}
    for module in ours:
        for other in imported_by(graph, [module]) & ours:
            one, two = (".".join(name.split(".")[:depth]) for name in (module, other))
            if one != two:
                edges[one].add(two)
    try:
        graphlib.TopologicalSorter(edges).prepare()
    except graphlib.CycleError as error:
        return error.args[1]
    return None


@pytest.mark.parametrize("parent", ["runner", "runner.analysis", "runner.tasks", "runner.store"])
def test_no_two_packages_import_each_other(graph, parent):
    assert cycle(graph, parent) is None


def test_a_cycle_through_a_third_package_is_found():
    graph = grimp.ImportGraph()
    for importer, imported in ("a.x", "b.x"), ("b.y", "c.x"), ("c.y", "a.y"):
        graph.add_import(importer=f"top.{importer}", imported=f"top.{imported}")
    assert set(cycle(graph, "top")) == {"top.a", "top.b", "top.c"}


@pytest.mark.parametrize("package", LIBRARIES)
def test_models_and_analysis_import_nothing_back(graph, package):
    own = inside(graph, ".".join(package.split(".")[:2]))
    others = imported_by(graph, inside(graph, package)) - own - sys.stdlib_module_names
    assert others and others <= LIBRARIES[package]


def test_workers_import_no_mlflow(graph):
    starts = inside(graph, "runner.execution") | inside(graph, "runner.tasks")
    reached = {name for start in starts for name in graph.find_upstream_modules(start)}
    assert "torch" in reached and "mlflow" not in reached


def test_nothing_outside_tasks_knows_a_kind_of_task(graph):
    kinds = {".".join(kind.__module__.split(".")[:3]) for kind in task_kinds().values()}
    outside = inside(graph, "runner") - inside(graph, "runner.tasks")
    assert not imported_by(graph, outside) & {m for kind in kinds for m in inside(graph, kind)}
    asking = [
        f"{path}:{node.lineno}"
        for path in SOURCE
        if path.is_relative_to(ROOT / "runner") and "tasks" not in path.parts
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Compare)
        and any(getattr(part, "value", None) in list(task_kinds()) for part in ast.walk(node))
    ]
    assert asking == []


def test_the_sweeper_that_every_hydra_app_loads_is_light():
    text = (ROOT / "hydra_plugins/seedtrial_sweeper/__init__.py").read_text()
    imported = set(re.findall(r"^\s*(?:from|import) (\w+)", text, re.M))
    assert imported - sys.stdlib_module_names == {"hydra", "omegaconf"}


def test_an_mlflow_that_cannot_be_imported_is_not_installed():
    line = re.search(r'"(mlflow[^"]*)"', (ROOT / "pyproject.toml").read_text())[1]
    assert "3.8.1" not in Requirement(line).specifier


def test_the_public_api_is_what_the_docs_name():
    docs = (ROOT / "docs/reference.md").read_text()
    assert all(getattr(runner, name) and f"`runner.{name}" in docs for name in runner.__all__)

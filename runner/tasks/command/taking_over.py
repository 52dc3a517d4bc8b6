"""Making a run's first process, and all that it starts, part of the run."""

import os
import sysconfig
from collections.abc import Callable
from functools import partial
from pathlib import Path

from runner.cache.recording import ReadRecorder, unrecorded
from runner.cache.written import made_by_runs
from runner.tasks import revisions
from runner.tasks.command.inside import ranks
from runner.tasks.command.inside.joining import Joining, invite, join
from runner.tasks.command.inside.orders import Orders, Sources
from runner.tasks.command.inside.redirecting import moved
from runner.tasks.command.leftovers import wait_for_ranks
from runner.tasks.interface import Run


def take_over(orders: Orders) -> Callable[[str], str]:
    """Returns a function that gives a path of the repository in this arm's copy of it."""
    assert ReadRecorder.current
    sources = orders.sources
    places = (sources.other, sources.own) if sources and sources.other else None
    joining = Joining(orders.seed, orders.override_seed, sysconfig.get_path("purelib"), places)
    ranks.prepare_environment()
    invite(orders.folder, joining, orders)
    ReadRecorder.current.at_exit.append(partial(wait_for_ranks, orders.folder, os.getpid()))
    join(orders.folder, joining)
    return (lambda path: moved(path, *places)) if places else str


@unrecorded()
def enter_sources(run: Run, commit: str, *, checkout: bool) -> Sources:
    """With `checkout`, this process moves to a copy of the repository at that commit."""
    assert run.shared
    root = revisions.repository_root()
    changed = tuple(revisions.changed_files(commit, root))
    if not checkout:
        return Sources(str(root), None, changed)
    left_out = made_by_runs(run.results) - set(map(os.path.realpath, run.arm.task.input_globs))
    left_out.add(os.path.realpath(run.results))
    copy = revisions.check_out(commit, root, run.shared.copies, left_out)
    here = copy / Path.cwd().relative_to(root)
    here.mkdir(parents=True, exist_ok=True)
    os.chdir(here)
    os.environ["PWD"] = str(here)
    for name in {"PYTHONPATH", "PATH"} & os.environ.keys():
        paths = (moved(p, str(root), str(copy)) for p in os.environ[name].split(os.pathsep))
        os.environ[name] = os.pathsep.join(paths)
    return Sources(str(copy), str(root), changed, tuple(revisions.untracked_settings(root)))

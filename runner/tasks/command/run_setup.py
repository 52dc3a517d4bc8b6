"""Making a run's first process, and all that it starts, part of the run."""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import NoReturn

import psutil

from runner.cache.recording import ReadRecorder, unrecorded
from runner.cache.run_folder import RunFolder
from runner.cache.written import made_by_runs
from runner.instrument import ranks
from runner.instrument.deployed.hooks import Watching
from runner.instrument.joining import Joining, invite, join
from runner.instrument.model_calls import Sample
from runner.instrument.redirecting import moved
from runner.instrument.spec import Evaluation, RunSpec, Sampling, SeedCheck, Sources
from runner.tasks import revisions
from runner.tasks.command.details import reports_in
from runner.tasks.interface import Run
from runner.tasks.keys import input_files
from runner.tasks.untracked_files import Untracked

_IDLE_SECONDS = 5.0


def set_up_run(
    run: Run,
    *,
    against: str | None = None,
    checkout: bool = False,
    override_seed: bool = False,
    class_axis: int | str | None = None,
    fixed_seed: str = "",
    receive: Callable[[Sample], NoReturn] | None = None,
    in_a_copy: bool = False,
) -> Callable[[str], str]:
    """Returns a function that gives a path of the repository in this arm's copy of it."""
    assert ReadRecorder.current and run.shared and run.end
    with unrecorded():
        root = revisions.repository_root() if against else Path(os.path.realpath(os.curdir))
        own = (
            _enter_a_copy(run, root, against if checkout else None)
            if checkout or in_a_copy
            else root
        )
        places, sources = (str(root), str(own)) if own != root else None, None
        if against:
            untracked = tuple(revisions.untracked_settings(root)) if checkout else ()
            changed = tuple(revisions.changed_files(against, root))
            sources = Sources(str(own), str(root) if checkout else None, changed, untracked)
        variant = run.arm.variant
        runtime = variant.runtime.spec() if variant.runtime and not receive else None
    label = variant.name + (", on another seed" if run.is_repeat else "")
    checks_seed, outputs = run.first or run.compare_with, run.outputs_to
    spec = RunSpec(
        seed=run.seeds[0],
        folder=run.shared,
        cwd=os.getcwd(),
        end=run.end,
        rewrites=() if receive else variant.rewrites,
        runtime=runtime,
        shadow=run.shadow,
        sources=sources,
        seed_check=SeedCheck(override_seed, run.compare_with, fixed_seed) if checks_seed else None,
        sampling=Sampling(receive, run.follow, run.wanted, run.methods) if receive else None,
        evaluation=Evaluation(outputs, label, class_axis, run.is_repeat) if outputs else None,
        survey=run.survey,
        lockstep=run.lockstep,
        compiles=run.arm.needs.compiles or bool(run.lockstep and run.lockstep.compiles),
    )
    folders = outputs, run.baseline_outputs, run.lockstep.folder if run.lockstep else None
    folders = (None, None, None) if runtime else folders  # it is we who call that
    record, theirs, shared = (str(folder.absolute()) if folder else None for folder in folders)
    runtimes = asdict(
        Watching(
            record,
            theirs,
            class_axis if outputs else None,
            shared,
            bool(run.survey),
        )
    )
    joining = Joining(
        spec.seed, override_seed, ranks.slurm_step(), places, str(run.results), runtimes
    )
    ranks.prepare_environment()
    invite(spec.folder, joining, spec)
    ReadRecorder.current.at_exit.append(partial(_wait_for_ranks, spec.folder, os.getpid()))
    if not run.survey:  # this process has our torch, and only starts the command
        join(spec.folder, joining)
    return (lambda path: moved(path, *places)) if places else str


def end_sampling() -> None:
    """The user's code has ended, so hand over whatever calls of its models were collected."""
    from runner.instrument.observers.samples import Sampler

    Sampler.code_ended()


def _enter_a_copy(run: Run, root: Path, commit: str | None) -> Path:
    """This process moves to a copy of `root`: at that commit, or else as it is."""
    assert run.shared
    left_out = made_by_runs(run.results) - set(map(os.path.realpath, run.arm.task.input_globs))
    left_out |= {os.path.realpath(run.results), str(run.shared.path.parent)}
    inputs = set(input_files(run.arm.task.input_globs, run.results))
    copy = revisions.check_out(commit, root, run.shared.copies, Untracked(left_out, inputs))
    here = copy / Path.cwd().relative_to(root)
    here.mkdir(parents=True, exist_ok=True)
    os.chdir(here)
    os.environ["PWD"] = str(here)
    for name in {"PYTHONPATH", "PATH"} & os.environ.keys():
        paths = (moved(p, str(root), str(copy)) for p in os.environ[name].split(os.pathsep))
        os.environ[name] = os.pathsep.join(paths)
    return copy


def _wait_for_ranks(folder: RunFolder, first_process: int) -> None:
    """The first process stays for as long as another that has run the model is still working."""
    if os.getpid() != first_process:
        return
    busy_at, used = time.monotonic(), 0.0
    with unrecorded():
        while time.monotonic() - busy_at < _IDLE_SECONDS:
            left = []
            for report in reports_in(folder):
                if (
                    (report.calls or report.world > 1)
                    and not report.ended
                    and report.pid != first_process
                ):
                    with suppress(psutil.Error):
                        if (process := psutil.Process(report.pid)).status() != psutil.STATUS_ZOMBIE:
                            left.append(sum(process.cpu_times()[:2]))
            if not left:
                return
            if abs(sum(left) - used) > 0.25:
                busy_at, used = time.monotonic(), sum(left)
            time.sleep(0.05)

"""Bringing each Python process of a command into its run. Imports nothing heavy until torch is."""

import functools
import json
import os
import pickle
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from runner.cache.code import PACKAGE
from runner.cache.recording import ReadRecorder, unrecorded
from runner.cache.run_folder import OUR_VARIABLES, RunFolder, pickled
from runner.instrument import ranks, redirecting, seeding
from runner.instrument.copy_on_write import CopyOnWrite
from runner.instrument.deployed import hooks
from runner.patches import when_imported

_STARTUP = Path(__file__).parent / "startup"
_OLDEST_TORCH = "2.4.0a0"
_SETTINGS, _SPEC = "joining.json", "spec.pickle"
_ours = {name: module for name, module in sys.modules.items() if name.split(".")[0] == "runner"}


@dataclass(frozen=True)
class Joining:
    """What a process must know before it has imported torch."""

    seed: int
    override_seed: bool
    slurm_step: str
    """That of our own job."""
    moved: tuple[str, str] | None = None
    """The user's repository, and the checkout that stands for it."""
    results: str = ""
    runtimes: dict[str, Any] = field(default_factory=dict)
    """The fields of a `Watching`."""


def invite(folder: RunFolder, joining: Joining, spec: object) -> None:
    """Have every Python that this process starts join the run."""
    with unrecorded():
        (folder.path / _SETTINGS).write_text(json.dumps(asdict(joining)))
        (folder.path / _SPEC).write_bytes(pickled(spec))
        os.environ["SEEDTRIAL_STARTUP"] = str(_STARTUP / "sitecustomize.py")
        paths = [str(_STARTUP), os.environ.get("PYTHONPATH", "")]
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))


def join_at_start() -> None:
    if "resource_tracker" in str(getattr(sys, "orig_argv", "")):
        return
    folder = RunFolder.current()
    joining = Joining(**json.loads((folder.path / _SETTINGS).read_text()))
    ReadRecorder(folder).start()
    join(folder, joining)
    release_our_name(os.path.dirname(sys.argv[0]))


def join(folder: RunFolder, joining: Joining) -> None:
    with unrecorded():
        kept = {name: os.environ[name] for name in os.environ if name.startswith(OUR_VARIABLES)}
    sys.addaudithook(functools.partial(_pass_on, kept))
    ranks.separate_output(folder)
    ranks.leave_slurm_step(joining.slurm_step)
    if joining.moved:
        redirecting.redirect_imports(*joining.moved)
        sys.addaudithook(CopyOnWrite(*joining.moved, Path(joining.results), folder))
    seeding.seed_when_imported(joining.seed, override=joining.override_seed)
    wanted = hooks.Watching(**joining.runtimes)
    hooks.install(folder, wanted, functools.cache(functools.partial(_watcher, folder, wanted)))
    when_imported("torch", functools.partial(_install_tap, folder))


def release_our_name(*folders: str) -> None:
    """Let the user's code import a module of its own that is also called runner."""
    with unrecorded():
        own = [Path(f, n) for f in (*folders, ".") for n in ("runner.py", "runner/__init__.py")]
        if any(path.exists() and path.resolve().parent != PACKAGE.resolve() for path in own):
            _ours.update(_take_modules())


def _watcher(folder: RunFolder, wanted: hooks.Watching) -> Any:
    with unrecorded(), our_modules():
        from runner.instrument.deployed.watcher import Watcher
    return Watcher(folder, wanted)


def _install_tap(folder: RunFolder) -> None:
    try:
        if sys.modules["torch"].__version__ < _OLDEST_TORCH:  # it compares as a version does
            raise ImportError(f"its torch is {sys.modules['torch'].__version__}")
        with unrecorded(), our_modules():
            spec = pickle.loads((folder.path / _SPEC).read_bytes())
            if spec.survey:
                spec.end(spec.survey)
            from runner.instrument.install import install
    except Exception as error:
        with (folder.path / "unreachable").open("a") as file:
            print(f"{sys.executable} ({type(error).__name__}: {error})", file=file)
        print(f"seedtrial cannot run in {sys.executable}: {error}", file=sys.stderr)
        os._exit(1)  # or it would train for hours without the rewrite
    install(spec)


@contextmanager
def our_modules() -> Iterator[None]:
    """Imports and pickles find seedtrial here, though the user has a module called runner."""
    released = sys.modules.get("runner") is not _ours["runner"]
    theirs = _take_modules() if released else {}
    sys.modules.update(_ours if released else {})
    try:
        yield
    finally:
        if released:
            _ours.update(_take_modules())
            sys.modules.update(theirs)


def _take_modules() -> dict[str, Any]:
    return {n: sys.modules.pop(n) for n in list(sys.modules) if n.partition(".")[0] == "runner"}


def _pass_on(variables: dict[str, str], event: str, arguments: tuple[Any, ...]) -> None:
    """A process that is given an environment of its own must be found and rewritten too."""
    if event == "subprocess.Popen" and isinstance(arguments[3], dict):
        arguments[3].update(variables)

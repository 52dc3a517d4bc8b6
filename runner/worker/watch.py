"""Recording the local files, variables and packages that a user's code reads."""

import functools
import os
import sys
import sysconfig
import threading
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any

import torch

from runner.record.packages import Package, installed_packages
from runner.record.reads import Reads, quick_fingerprint
from runner.worker.code import PACKAGE

MAX_FILES = 2000
_LOADED_NS = time.time_ns()
_SYSTEM = ("/proc", "/sys", "/dev", "/etc", "/usr/share", "/usr/lib")
_NOT_THE_USERS = {"site-packages", "dist-packages", "__pycache__", ".git"}
_WRITES = os.O_WRONLY | os.O_TRUNC | os.O_EXCL | os.O_APPEND


class Watch:
    """One run's reads. Reads by native code and by other processes cannot be seen."""

    current: "Watch | None" = None

    def __init__(self, skip: Sequence[Path], covered: Collection[str] = ()) -> None:
        """`skip` holds folders of ours; `covered` the files that the run's key covers already."""
        self._skip = tuple(f"{os.path.abspath(folder)}{os.sep}" for folder in skip)
        self._covered = covered
        self._cwd, self._started = os.getcwd(), time.time_ns()
        self._files: dict[str, str | None] = {}
        self._written: set[str] = set()
        self._reloaded: set[str] = set()
        self._variables = {"PYTHONPATH"}
        self._complete = True
        self._inside = threading.local()

    @contextmanager
    def watching(self) -> Iterator[None]:
        _install()
        Watch.current = self
        try:
            yield
        finally:
            Watch.current = None

    def reads(self, variables: Mapping[str, str | None]) -> Reads:
        """`variables` has the fingerprints of the environment."""
        files = dict(self._files)
        for module in local_modules().values():  # such as a compiled extension
            if (path := vars(module).get("__file__")) and os.path.isabs(path) and path not in files:
                files[path] = quick_fingerprint(path)
        written = (path for path in self._written & files.keys() if not path.endswith(".py"))
        changed = [path for path in written if files[path] != quick_fingerprint(path)]
        rewritten = [path for path in changed if files.pop(path) is not None]
        return Reads(
            files={self._name(path): content for path, content in sorted(files.items())},
            variables={name: variables.get(name) for name in sorted(self._variables)},
            packages=loaded_packages(),
            reloaded=sorted(map(self._name, self._reloaded))[:MAX_FILES],
            rewritten=sorted(map(self._name, rewritten)),
            complete=self._complete and not rewritten,
        )

    def include(self, other: "Watch") -> None:
        self._files |= other._files
        self._variables |= other._variables

    def opened(self, file: Any, *, writing: bool) -> None:
        if not isinstance(file, str | bytes | os.PathLike) or getattr(self._inside, "now", False):
            return
        path = os.path.abspath(os.fsdecode(file))
        if not is_local(path) or path.startswith(self._skip) or path in self._covered:
            return
        if writing:
            self._written.add(path)
        elif path in self._written:
            self._reloaded.add(path)
        elif path not in self._files and not os.path.isdir(path):
            self._inside.now = True
            try:
                self._read(path)
            finally:
                self._inside.now = False

    def _read(self, path: str) -> None:
        if not path.endswith(".py"):
            fresh = False
            with suppress(OSError):
                fresh = os.stat(path).st_mtime_ns > self._started
            # A file made since the run began is its own work, or else an edit: there is no telling.
            if fresh or len(self._files) >= MAX_FILES:
                self._complete = False
                return
        self._files[path] = quick_fingerprint(path)

    def asked(self, name: str, frame: FrameType | None) -> None:
        while frame and frame.f_globals.get("__name__") in ("os", "collections.abc", "posixpath"):
            frame = frame.f_back
        file = frame.f_code.co_filename if frame else "<"
        for_a_config = frame and str(frame.f_globals.get("__name__")).startswith("omegaconf.")
        if for_a_config or (not file.startswith("<") and is_local(os.path.abspath(file))):
            self._variables.add(name)

    def _name(self, path: str) -> str:
        return os.path.relpath(path, self._cwd)


def is_local(path: str) -> bool:
    foreign = path.startswith(_foreign(os.getcwd())) and not path.startswith("/dev/shm/")
    return not foreign and _NOT_THE_USERS.isdisjoint(path.split(os.sep))


def loaded_packages() -> dict[str, str]:
    """The fingerprint of each installed package that this process has imported."""
    packages = (package for module, package in _installed().items() if module in sys.modules)
    return dict(sorted((package.name, _as_loaded(package)) for package in packages))


def local_modules() -> dict[str, ModuleType]:
    found = {}
    for name, module in list(sys.modules.items()):
        if isinstance(module, ModuleType) and (spec := module.__dict__.get("__spec__")):
            places = [spec.origin] if spec.has_location else spec.submodule_search_locations or []
            if name.partition(".")[0] not in ("__main__", "hydra_plugins"):
                with suppress(KeyError):  # a namespace package whose parent is gone
                    if any(is_local(os.path.join(os.path.abspath(p), "")) for p in places):
                        found[name] = module
    return found


@functools.cache
def _foreign(cwd: str) -> tuple[str, ...]:
    ours = [PACKAGE, PACKAGE.parent / "hydra_plugins", *(p.resolve() for p in PACKAGE.iterdir())]
    python = [sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib")]
    system = [folder for folder in _SYSTEM if not Path(cwd).is_relative_to(folder)]
    return tuple(os.path.join(str(folder), "") for folder in (*system, *python, *ours))


_installed = functools.cache(installed_packages)


@functools.cache
def _as_loaded(package: Package) -> str:
    return package.fingerprint(_LOADED_NS)


@functools.cache
def _install() -> None:
    """Python cannot remove an audit hook, so all of these stay, and idle outside a watch."""

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and Watch.current:
            Watch.current.opened(arguments[0], writing=bool(arguments[2] & _WRITES))
        elif event == "os.rename" and Watch.current:
            Watch.current.opened(arguments[1], writing=True)

    def get_code(loader: Any, name: str) -> Any:
        # Cached bytecode is trusted by size and whole seconds, which misses a quick edit.
        if Watch.current and is_local(os.path.abspath(loader.path)):
            return loader.source_to_code(loader.get_data(loader.path), loader.path)
        return cached_code(loader, name)

    def get_variable(environ: Any, name: Any) -> Any:
        if Watch.current and isinstance(name, str):
            Watch.current.asked(name, sys._getframe(1))
        return variable(environ, name)

    @functools.wraps(torch.save)
    def save(obj: Any, f: Any, *args: Any, **kwargs: Any) -> None:
        if Watch.current:  # torch writes from native code
            Watch.current.opened(f, writing=True)
        native_save(obj, f, *args, **kwargs)

    cached_code, variable = SourceFileLoader.get_code, type(os.environ).__getitem__
    native_save = torch.save
    sys.addaudithook(audit)
    for owner, name, patch in (
        (SourceFileLoader, "get_code", get_code),
        (type(os.environ), "__getitem__", get_variable),
        (torch, "save", save),
    ):
        setattr(owner, name, patch)

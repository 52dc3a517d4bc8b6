"""Recording the local files, variables and packages that a user's code reads."""

import functools
import genericpath
import os
import re
import sys
import threading
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import FrameType
from typing import Any

import torch

from runner.cache.fingerprints import FileHashes
from runner.cache.origins import is_local, is_users, loaded_packages, local_modules
from runner.cache.reads import Reads, path_kind

MAX_FILES = 2000
_VARIABLE = re.compile(r"\b[A-Z][A-Z0-9_]+\b")
_WRITES = os.O_WRONLY | os.O_TRUNC | os.O_EXCL | os.O_APPEND


class ReadRecorder:
    """One run's reads. Reads by native code and by other processes cannot be seen."""

    current: "ReadRecorder | None" = None

    def __init__(self, results: Path, covered: Collection[str], hashes: FileHashes) -> None:
        """It leaves out the `results` folder, and the files that the cache key has `covered`."""
        self._skip = f"{os.path.abspath(results)}{os.sep}"
        self._covered, self._hashes = covered, hashes
        self._cwd, self._started = os.getcwd(), time.time_ns()
        self._files: dict[str, str | None] = {}
        self._written: set[str] = set()
        self._reloaded: set[str] = set()
        self._paths: dict[str, str] = {}
        self._sources: set[str] = set()
        self._variables = {"PYTHONPATH"}
        self._libraries_variables: set[str] = set()
        self._complete = True
        self._inside = threading.local()

    @contextmanager
    def recording(self) -> Iterator[None]:
        _install()
        ReadRecorder.current = self
        try:
            yield
        finally:
            ReadRecorder.current = None

    def reads(self, variables: Mapping[str, str | None]) -> Reads:
        """`variables` has the fingerprints of the environment."""
        files = dict(self._files)
        for module in local_modules().values():  # such as a compiled extension
            if (path := vars(module).get("__file__")) and os.path.isabs(path) and path not in files:
                files[path] = self._hashes.of(path)
        written = (path for path in self._written & files.keys() if not path.endswith(".py"))
        changed = [path for path in written if files[path] != self._hashes.of(path)]
        rewritten = [path for path in changed if files.pop(path) is not None]
        paths = {path: was for path, was in self._paths.items() if path not in self._written}
        settled = {path: was for path, was in paths.items() if path_kind(path) == was}
        return Reads(
            files={self._name(path): content for path, content in sorted(files.items())},
            paths={self._name(path): kind for path, kind in sorted(settled.items())},
            variables={name: variables.get(name) for name in sorted(self._users_variables())},
            packages=loaded_packages(),
            reloaded=sorted(map(self._name, self._reloaded))[:MAX_FILES],
            rewritten=sorted(map(self._name, rewritten)),
            complete=self._complete and not rewritten and settled == paths,
        )

    def opened(self, file: Any, *, writing: bool) -> None:
        if (path := self._local(file)) is None:
            return
        if path.endswith(".py"):
            self._sources.add(path)
        if path in self._covered:
            return
        if writing:
            self._written.add(path)
        elif path in self._written:
            self._reloaded.add(path)
        elif path not in self._files and not os.path.isdir(path):
            with self._own_reads():
                self._read(path)

    def looked_at(self, file: Any) -> None:
        path = self._local(file)
        if path is None or path in self._paths or path in self._covered:
            return
        if len(self._paths) >= MAX_FILES:
            self._complete = False
            return
        with self._own_reads():
            self._paths[path] = path_kind(path)

    def asked(self, name: str, frame: FrameType | None) -> None:
        while frame and frame.f_globals.get("__name__") in ("os", "collections.abc", "posixpath"):
            frame = frame.f_back
        for_a_config = frame and str(frame.f_globals.get("__name__")).startswith("omegaconf.")
        if for_a_config or is_users(frame):
            self._variables.add(name)
        else:
            self._libraries_variables.add(name)

    def _users_variables(self) -> set[str]:
        """Libraries read many that differ with each login; only those named in the code count."""
        named: set[str] = set()
        for path in self._sources:
            with suppress(OSError):
                named.update(_VARIABLE.findall(Path(path).read_text(errors="replace")))
        return self._variables | (self._libraries_variables & named)

    def _local(self, file: Any) -> str | None:
        if not isinstance(file, str | bytes | os.PathLike) or getattr(self._inside, "now", False):
            return None
        path = os.path.abspath(os.fsdecode(file))
        with self._own_reads():
            return path if is_local(path) and not path.startswith(self._skip) else None

    @contextmanager
    def _own_reads(self) -> Iterator[None]:
        self._inside.now = True
        try:
            yield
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
        self._files[path] = self._hashes.of(path)

    def _name(self, path: str) -> str:
        return os.path.relpath(path, self._cwd)


@contextmanager
def unrecorded() -> Iterator[None]:
    """For reading files whose content is in the cache key already."""
    recorder, ReadRecorder.current = ReadRecorder.current, None
    try:
        yield
    finally:
        ReadRecorder.current = recorder


@functools.cache
def _install() -> None:
    """Python cannot remove an audit hook, so all of these stay, and idle between recordings."""

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and ReadRecorder.current:
            ReadRecorder.current.opened(arguments[0], writing=bool(arguments[2] & _WRITES))
        elif event == "os.rename" and ReadRecorder.current:
            ReadRecorder.current.opened(arguments[1], writing=True)

    def get_code(loader: Any, name: str) -> Any:
        # Cached bytecode is trusted by size and whole seconds, which misses a quick edit.
        if ReadRecorder.current and is_local(os.path.abspath(loader.path)):
            return loader.source_to_code(loader.get_data(loader.path), loader.path)
        return cached_code(loader, name)

    def get_variable(environ: Any, name: Any) -> Any:
        if ReadRecorder.current and isinstance(name, str):
            ReadRecorder.current.asked(name, sys._getframe(1))
        return variable(environ, name)

    @functools.wraps(torch.save)
    def save(obj: Any, f: Any, *args: Any, **kwargs: Any) -> None:
        if ReadRecorder.current:  # torch writes from native code
            ReadRecorder.current.opened(f, writing=True)
        native_save(obj, f, *args, **kwargs)

    def looking(look: Callable[..., Any], *, by_anyone: bool = False) -> Callable[..., Any]:
        @functools.wraps(look)
        def watched(*args: Any, **kwargs: Any) -> Any:
            answer = look(*args, **kwargs)
            if ReadRecorder.current and args and (by_anyone or is_users(sys._getframe(1))):
                ReadRecorder.current.looked_at(args[0])
            return answer

        return watched

    cached_code, variable = SourceFileLoader.get_code, type(os.environ).__getitem__
    native_save = torch.save
    sys.addaudithook(audit)
    for owner, name, patch in (
        (SourceFileLoader, "get_code", get_code),
        (type(os.environ), "__getitem__", get_variable),
        (torch, "save", save),
        (os, "readlink", looking(os.readlink, by_anyone=True)),
        (Path, "exists", looking(Path.exists)),
        (Path, "is_file", looking(Path.is_file)),
    ):
        setattr(owner, name, patch)
    for name in ("exists", "isfile"):
        setattr(genericpath, name, looking(getattr(os.path, name)))  # where pickle looks for it
        setattr(os.path, name, getattr(genericpath, name))

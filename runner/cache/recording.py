"""Logging, in each process of a run, the files, variables and packages that it uses.

A process may be killed at any moment, so each use is written down as it happens. Imports no torch.
"""

import atexit
import functools
import json
import os
import re
import stat
import sys
import sysconfig
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from types import FrameType
from typing import Any

from runner.cache.fingerprints import FileHashes, path_kind
from runner.cache.origins import is_local, is_users, loaded_packages, local_modules
from runner.cache.run_folder import OUR_VARIABLES, RunFolder, SharedSet, append_line
from runner.patches import patch

MAX_FILES = 2000
"""Files beyond these are known by their size and time, and not by their content."""
LOG = ".uses"
NATIVE_WRITE = "seedtrial.native_write"
"""An audit event, for a file that native code is about to write."""
_VARIABLE = re.compile(r"\b[A-Z][A-Z0-9_]+\b")
_WRITES = os.O_WRONLY | os.O_TRUNC | os.O_EXCL | os.O_APPEND
_LISTINGS = ("os.listdir", "os.scandir", "pathlib.Path.glob", "pathlib.Path.rglob")
_LISTERS = ("glob", "pathlib", "os")
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_SAVE_WHAT_THEY_ARE_GIVEN = ("numpy", "pandas", "scipy", "joblib", "yaml", "omegaconf", "PIL")


@dataclass(frozen=True)
class Recording:
    results: str
    """A folder to leave out."""
    covered: list[str]
    """Files whose content is in the cache key."""
    hashes: str
    written: str
    """The run's list of the files that it writes, which later runs consult."""
    python: str
    """The `sys.prefix` whose packages the driver can check by name."""

    def save(self, folder: RunFolder) -> None:
        folder.recording.write_text(json.dumps(asdict(self)))


class ReadRecorder:
    """Native code's reads cannot be seen, nor those of programs other than Python."""

    current: "ReadRecorder | None" = None

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._settings = settings = Recording(**json.loads(folder.recording.read_text()))
        self._skip = os.path.join(settings.results, "")
        self._covered, self._hashes = set(settings.covered), FileHashes(Path(settings.hashes))
        self._log, self._pid = folder.new_file(LOG), os.getpid()
        self._first_pid = self._pid
        self._seen: set[tuple[object, ...]] = set()
        self._how_written: dict[str, str] = {}
        self._data = SharedSet(folder)
        self._inside = threading.local()
        self.downloading = False
        """A request was made since the model last ran, so what is written is its answer."""
        self.at_exit: list[Callable[[], None]] = [self.flush]

    def start(self) -> None:
        _install()
        ReadRecorder.current = self

    def flush(self) -> None:
        """Log what is known only by looking back. A fork leaves that to its parent."""
        if os.getpid() != self._first_pid:
            return
        with self.paused():
            for module in local_modules().values():  # such as a compiled extension
                if (path := vars(module).get("__file__")) and os.path.isabs(path):
                    self._read(path)
            ours = os.path.realpath(sys.prefix) == self._settings.python
            for package, content in loaded_packages().items():
                if ours:
                    self._add("package", package.name, content)
                else:
                    self._add("read", str(package.record), self._hashes.of(package.record), None)

    def opened(self, file: Any, *, writing: bool, how: str | None = None) -> None:
        if (path := self._local(file)) is None:
            return
        with self.paused():
            if writing:
                self._write(path, how)
            elif path in self._how_written:
                self._add("reload", path)
            else:
                self._read(path)

    def has_read(self, path: str) -> bool:
        return ("read", path) in self._seen

    def renamed(self, old: Any, new: Any) -> None:
        how = self._how_written.get(self._local(old) or "")
        self.opened(new, writing=True, how=how if how == "tensors" else None)

    def looked_at(self, file: Any) -> None:
        path = self._local(file)
        if path is None or path in self._covered or ("look", path) in self._seen:
            return
        with self.paused():
            is_a_folder = os.path.isdir(path) and not os.path.islink(path)
            if is_a_folder or not self._data.add(f"look {path}"):
                return
            if len(self._data) > MAX_FILES:
                self._add("more looks", path)
            else:
                self._add("look", path, path_kind(self._real(path)), _modified(path))
                if not os.path.lexists(path):
                    self._add("absent", self._original(path))

    def listed(self, folder: Any, frame: FrameType | None) -> None:
        """It counts if the user's code asked, by itself or through glob, pathlib or os.walk."""
        if self._local(folder):
            while frame and str(frame.f_globals.get("__name__")).split(".")[0] in _LISTERS:
                frame = frame.f_back
            if is_users(frame):
                self.looked_at(folder)

    def missed_module(self, name: str, folders: Sequence[str]) -> None:
        if not getattr(self._inside, "now", False):
            with self.paused():
                paths = (os.path.abspath(folder) for folder in folders if isinstance(folder, str))
                self._add("no module", name, list(map(self._original, paths)))

    def asked(self, name: str, frame: FrameType | None) -> None:
        while frame and frame.f_globals.get("__name__") in ("os", "collections.abc", "posixpath"):
            frame = frame.f_back
        for_a_config = frame and str(frame.f_globals.get("__name__")).startswith("omegaconf.")
        if not getattr(self._inside, "now", False):
            with self.paused():
                self._add("variable" if for_a_config or is_users(frame) else "library's", name)

    @contextmanager
    def paused(self) -> Iterator[None]:
        before, self._inside.now = getattr(self._inside, "now", False), True
        try:
            yield
        finally:
            self._inside.now = before

    def _add(self, kind: str, name: str, *values: object) -> None:
        if (kind, name) not in self._seen:
            self._seen.add((kind, name))
            if self._pid != os.getpid():
                self._log, self._pid = self._folder.new_file(LOG), os.getpid()
            name = name if kind in ("write", "reload") else self._real(name)
            with suppress(FileNotFoundError):  # the run has ended, and this process is about to
                append_line(self._log, [time.time_ns(), kind, name, *values])

    def _real(self, path: str) -> str:
        """In a copy of the user's files, data is a link to theirs, or has its size and time."""
        if (original := self._original(path)) == path:
            return path
        if (original := self._original(real := os.path.realpath(path))) == real:
            return real
        with suppress(OSError):
            own, other = os.stat(real), os.stat(original)
            if (own.st_size, own.st_mtime_ns) == (other.st_size, other.st_mtime_ns):
                return original
        return real

    def _original(self, path: str) -> str:
        """The user's own path, for one in the copy of their files."""
        copies = str(self._folder.copies)
        return path[len(copies) :] if path.startswith(f"{copies}{os.sep}") else path

    def _local(self, file: Any) -> str | None:
        if not isinstance(file, str | bytes | os.PathLike) or getattr(self._inside, "now", False):
            return None
        with self.paused():
            path = os.path.abspath(os.fsdecode(file))
            ours = path.startswith((self._skip, str(self._folder.path.parent)))
            copied = path.startswith(f"{self._folder.copies}{os.sep}")
            return path if is_local(path) and (copied or not ours) else None

    def _read(self, path: str) -> None:
        if ("read", path) in self._seen or os.path.isdir(path):
            return
        if path.endswith(".py") and ("source", path) not in self._seen:
            with suppress(OSError):
                names = _VARIABLE.findall(Path(path).read_text(errors="replace"))
                self._add("source", path, sorted(set(names)))
        if not (path.endswith(".py") or self._data.add(path)):
            pass  # another process has logged it
        elif self._real(path) in self._covered:
            self._add("input", path, _modified(path))
        elif len(self._data) > MAX_FILES and not path.endswith(".py"):
            self._add("more", path, _modified(path))
        else:
            self._add("read", path, self._hashes.of(path), _modified(path))
        self._seen.add(("read", path))

    def _write(self, path: str, how: str | None) -> None:
        if not how:
            how = "download" if self.downloading else _writer(sys._getframe())
        self._how_written[path] = how
        computed = self._folder.model_ran.exists()
        self._add("write", path, os.path.exists(path))
        if (path, how, computed) not in self._seen:
            self._seen.add((path, how, computed))
            with suppress(OSError):  # a full disk is reported when the result is stored
                line = [os.path.realpath(path), time.time_ns(), how, computed]
                append_line(self._settings.written, line)


@contextmanager
def unrecorded() -> Iterator[None]:
    """For our own files, and those whose content is in the cache key already."""
    if ReadRecorder.current:
        with ReadRecorder.current.paused():
            yield
    else:
        yield


def _modified(path: str) -> int | None:
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    return status.st_mtime_ns if stat.S_ISREG(status.st_mode) else None


def _writer(frame: FrameType | None) -> str:
    """Whether the user's code asked for this file, or a library keeps it for its own ends."""
    while frame:
        file, package = frame.f_code.co_filename, str(frame.f_globals.get("__name__")).split(".")[0]
        if is_users(frame):
            return "user"
        standard = file.startswith((_STANDARD_LIBRARY, "<frozen")) and "-packages" not in file
        if not (standard or package in ("runner", *_SAVE_WHAT_THEY_ARE_GIVEN)):
            break
        frame = frame.f_back
    return "library"


class _LastFinder:
    """Is asked for a module only once every other finder has failed."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> None:
        if ReadRecorder.current:
            ReadRecorder.current.missed_module(name, sys.path if path is None else list(path))


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if recorder := ReadRecorder.current:
        if event == "open":
            recorder.opened(arguments[0], writing=bool(arguments[2] & _WRITES))
        elif event in _LISTINGS:
            recorder.listed(arguments[0], sys._getframe(1))
        elif event == "os.rename":
            recorder.renamed(*arguments[:2])
        elif event == "urllib.Request":
            recorder.downloading = arguments[3] == "GET"
        elif event == "http.client.send" and isinstance(arguments[1], bytes):
            recorder.downloading = arguments[1].startswith(b"GET ")


def _opening(
    place: int, keyword: str, writing: bool, native: Any, /, *args: Any, **kwargs: Any
) -> Any:
    """For functions that open a file from native code."""
    if ReadRecorder.current:
        file = args[place] if len(args) > place else kwargs.get(keyword)
        path = getattr(file, "name", file) if hasattr(file, "write") else file
        if writing and isinstance(path, str | os.PathLike):
            sys.audit(NATIVE_WRITE, path)
        ReadRecorder.current.opened(path, writing=writing, how="tensors")
    return native(*args, **kwargs)


def _get_code(native: Any, loader: Any, name: str) -> Any:
    """Cached bytecode is trusted by size and whole seconds, which misses a quick edit."""
    if ReadRecorder.current and is_local(os.path.abspath(loader.path)):
        return loader.source_to_code(loader.get_data(loader.path), loader.path)
    return native(loader, name)


def _get_variable(native: Any, environ: Any, name: Any) -> Any:
    if ReadRecorder.current and isinstance(name, str) and not name.startswith(OUR_VARIABLES):
        ReadRecorder.current.asked(name, sys._getframe(2))
    return native(environ, name)


def _looking(by_anyone: bool, native: Any, /, *args: Any, **kwargs: Any) -> Any:
    answer = native(*args, **kwargs)
    if ReadRecorder.current and args and (by_anyone or is_users(sys._getframe(2))):
        ReadRecorder.current.looked_at(args[0])
    return answer


def _end() -> None:
    while ReadRecorder.current and ReadRecorder.current.at_exit:
        ReadRecorder.current.at_exit.pop()()


def _exit_now(native: Any, status: int) -> None:
    try:
        _end()
    finally:
        native(status)


@functools.cache
def _install() -> None:
    """Python cannot remove an audit hook, so all of these stay, and idle between recordings."""
    sys.addaudithook(_audit)
    sys.meta_path.append(_LastFinder())
    # Finalizers unregister torch's custom ops. Making the first one now has them run after `_end`.
    weakref.finalize(sys, bool)
    atexit.register(_end)
    patch("importlib.machinery:SourceFileLoader.get_code", _get_code)
    patch("os:_Environ.__getitem__", _get_variable)
    patch("os:_exit", _exit_now)
    patch("os:readlink", functools.partial(_looking, True))
    tests = [f"os.path:{name}" for name in ("exists", "isfile", "isdir")]
    for name in (*tests, *(f"pathlib:Path.{name}" for name in ("exists", "is_file", "is_dir"))):
        patch(name, functools.partial(_looking, False))
    patch("torch:save", functools.partial(_opening, 1, "f", True))
    patch("safetensors:serialize_file", functools.partial(_opening, 1, "filename", True))
    patch("safetensors:safe_open", functools.partial(_opening, 0, "filename", False))

"""Keeping a run in a checkout, or in a copy of its folder, from changing the user's files."""

import os
import shutil
import threading
from pathlib import Path
from typing import Any, NoReturn

from runner.analysis.errors import InputError
from runner.cache.origins import is_local
from runner.cache.recording import NATIVE_WRITE, unrecorded
from runner.cache.run_folder import RunFolder
from runner.cache.written import made_by_runs
from runner.instrument.run_failures import end_with

_WRITES = os.O_WRONLY | os.O_RDWR
_CHANGE_CONTENT = ("open", NATIVE_WRITE, "os.truncate", "sqlite3.connect")
_CHANGE_NAMES = ("os.rename", "os.remove", "os.rmdir", "os.mkdir", "shutil.rmtree")


class CopyOnWrite:
    """An audit hook. A link out of the checkout becomes a copy before it is written through."""

    def __init__(self, repository: str, checkout: str, results: Path, folder: RunFolder) -> None:
        self._repository, self._checkout = Path(repository), Path(checkout)
        self._results, self._folder, self._inside = results, folder, threading.local()

    def __call__(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event not in _CHANGE_CONTENT and event not in _CHANGE_NAMES:
            return
        if (event == "open" and not arguments[2] & _WRITES) or getattr(self._inside, "now", False):
            return
        if event in _CHANGE_NAMES and arguments[-1] not in (None, -1):
            return  # a name in an open folder, as rmtree gives
        self._inside.now = True
        try:
            with unrecorded():
                for given in arguments[: 2 if event == "os.rename" else 1]:
                    if isinstance(given, str | bytes | os.PathLike):
                        self._before(event, arguments, Path(os.path.abspath(os.fsdecode(given))))
        finally:
            self._inside.now = False

    def _before(self, event: str, arguments: tuple[Any, ...], path: Path) -> None:
        follows = event in _CHANGE_CONTENT or event == "shutil.rmtree"
        replaces = event == NATIVE_WRITE or (event == "open" and arguments[2] & os.O_TRUNC)
        if path.is_relative_to(self._checkout):
            self._make_own(path if follows else path.parent, keeps_content=not replaces)
        real = Path(
            os.path.realpath(path) if follows else Path(os.path.realpath(path.parent), path.name)
        )
        destroys = replaces or event in ("os.rename", "os.remove", "os.truncate", "shutil.rmtree")
        if destroys and self._is_the_users(real):
            self._refuse(real)

    def _make_own(self, path: Path, *, keeps_content: bool) -> None:
        """Down to `path`, a linked folder becomes a folder of links, and a linked file a copy."""
        own = self._checkout
        for part in path.relative_to(self._checkout).parts:
            own /= part
            if not own.is_symlink():
                continue
            if not (real := Path(os.path.realpath(own))).is_relative_to(self._checkout.resolve()):
                draft = own.with_name(f".{own.name}.{os.getpid()}")
                if real.is_dir():
                    draft.mkdir()
                    for entry in real.iterdir():
                        (draft / entry.name).symlink_to(entry)
                    own.unlink()
                elif keeps_content and real.is_file():
                    shutil.copy2(real, draft)
                else:
                    draft.touch()
                draft.replace(own)

    def _is_the_users(self, real: Path) -> bool:
        """It is in the working tree, is older than this run, and no run made it."""
        if not real.is_relative_to(self._repository) or real.is_relative_to(self._results):
            return False
        if real.is_relative_to(self._folder.path) or not (is_local(str(real)) and real.exists()):
            return False
        began = self._folder.recording.stat().st_mtime_ns
        files = [
            f for f in (real, *real.rglob("*")) if f.is_file() and f.stat().st_mtime_ns < began
        ]
        return bool(files) and not made_by_runs(self._results).issuperset(map(str, files))

    def _refuse(self, real: Path) -> NoReturn:
        def refusal() -> NoReturn:
            raise InputError(
                f"The run was about to replace or remove {real}, which is in your working "
                "tree. Have the code name it by a relative path, or move it away."
            )

        end_with(self._folder, refusal)

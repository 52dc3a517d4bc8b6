"""Giving a checkout the working tree's files that git does not track: as copies, or as links."""

import os
import shutil
from collections import deque
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path

MOST_IN_A_FOLDER, _MOST_FILES, _BYTES_COPIED = 1000, 20_000, 256 << 20


class Untracked:
    """The smallest files are copied. `instrument/copy_on_write.py` guards the links to the rest."""

    def __init__(self, left_out: Collection[str], only_read: Collection[str]) -> None:
        """Both have absolute paths. Those that are `only_read` are always linked."""
        self._left_out, self._only_read = left_out, only_read
        self._files: dict[Path, Path] = {}
        """Each one's source, by its place in the checkout."""

    def add_file(self, source: Path, copy: Path) -> None:
        self._files[copy] = source

    def add(self, paths: Iterable[Path], root: Path, checkout: Path, *, ignored: bool) -> None:
        """File by file while that is cheap, so that what one arm adds the other cannot see."""
        waiting = deque(paths)
        while waiting:
            path = waiting.popleft()
            copy = checkout / path.relative_to(root)
            if path.name == "__pycache__" or str(path) in self._left_out or copy.is_symlink():
                continue
            if copy in self._files:
                continue
            entries = entries_of(path) if path.is_dir() and not path.is_symlink() else None
            whole = entries is None or (
                not copy.exists()
                and (
                    len(entries) > MOST_IN_A_FOLDER
                    or len(self._files) + len(waiting) > _MOST_FILES
                    or (path / "pyvenv.cfg").exists()
                    or (path / ".git").exists()
                )
            )
            if not whole and not copy.is_file():
                copy.mkdir(parents=True, exist_ok=True)
                waiting.extend(entries or ())
            elif not copy.exists() and (ignored or path.suffix != ".py" or path.is_symlink()):
                self.add_file(path, copy)

    def bring(self, root: Path, checkout: Path) -> None:
        room: float = _BYTES_COPIED
        for copy, source in sorted(self._files.items(), key=lambda entry: _size(entry[1])):
            copy.parent.mkdir(parents=True, exist_ok=True)
            real = Path(os.path.realpath(source))
            if source.is_symlink() and real.is_relative_to(root):  # as in a strict editable install
                copy.symlink_to(checkout / real.relative_to(root))
                continue
            if _size(source) <= room and str(source) not in self._only_read:
                with suppress(OSError):
                    room -= _size(shutil.copy2(source, copy))
                    continue
            copy.unlink(missing_ok=True)
            copy.symlink_to(source)


def entries_of(folder: Path) -> list[Path]:
    try:
        return sorted(folder.iterdir())
    except OSError:
        return []


def _size(path: Path | str) -> float:
    """Infinite for what cannot be copied."""
    is_plain = os.path.isfile(path) and not os.path.islink(path)
    return os.path.getsize(path) if is_plain else float("inf")

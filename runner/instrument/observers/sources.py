"""Proof that an arm of a trial against a revision has loaded its own copy of the changed files."""

import difflib
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from runner.cache.recording import ReadRecorder
from runner.instrument.events import Call, Observer
from runner.instrument.spec import RunSpec, Sources

_ALIKE = 0.6


class LoadedSources(Observer):
    @classmethod
    def is_wanted(cls, spec: RunSpec) -> bool:
        return spec.sources is not None

    def before_call(self, call: Call) -> None:
        if (
            self.spec.sampling and self.tap.calls == 1 and ReadRecorder.current
        ):  # such a run never reports
            with self._recorder.paused():
                self._loaded()

    def report(self, *, ended: bool) -> dict[str, Any]:
        sources = self.spec.sources
        if not (sources and ReadRecorder.current and (ended or self.tap.calls == 1)):
            return {}
        for name in sources.untracked:
            if self._recorder.has_read(os.path.join(sources.own, name)):
                self.tap.note("untracked_file_read", name)
        python = (name for name in sources.changed if name.endswith(".py"))
        paths = {name: os.path.relpath(Path(sources.own, name), self.spec.cwd) for name in python}
        return {"changed_files_loaded": list(self._loaded()), "changed_python_files": paths}

    @property
    def _recorder(self) -> ReadRecorder:
        assert ReadRecorder.current
        return ReadRecorder.current

    def _loaded(self) -> list[str]:
        """Refuses the run if it has loaded another copy of a changed file."""
        sources, loaded = self.spec.sources, []
        assert sources
        for name in sources.changed:
            own, files = os.path.join(sources.own, name), dict(_modules_like(name))
            other = os.path.join(sources.other or sources.own, name)
            wrong = other if other != own and self._recorder.has_read(other) else None
            if self._recorder.has_read(own) or os.path.realpath(own) in files.values():
                loaded.append(name)
            elif not wrong:
                copies = (f for module, f in files.items() if _is_a_copy(f, module, name, sources))
                wrong = next(copies, None)
            if wrong:
                self.spec.refuse(
                    f"It loaded {wrong} in place of its own {name}, so it would not be the code "
                    "that it is said to be. Name files by relative paths, and install your package "
                    "with pip install -e, or not at all."
                )
        return loaded


def _modules_like(name: str) -> Iterator[tuple[str, str]]:
    """Each loaded module that this file could be, from some folder above it, with its real file."""
    parts = name.removesuffix(".py").removesuffix("/__init__").split("/")
    for start in range(len(parts)) if name.endswith(".py") else ():
        module = ".".join(parts[start:])
        file = getattr(sys.modules.get(module), "__dict__", {}).get("__file__")
        if file and os.path.basename(file) == os.path.basename(name):
            yield module, os.path.realpath(file)


def _is_a_copy(file: str, module: str, name: str, sources: Sources) -> bool:
    """Not just a namesake: it is from a package of the same name, or has much the same text."""
    versions = [Path(root, name) for root in (sources.own, sources.other) if root]
    if file.startswith(os.path.join(sources.own, "")) and "-packages" not in file:
        if not {"build", "dist"} & set(Path(file).relative_to(sources.own).parts):
            return False  # another file of the project's
    depth = module.count(".") + name.endswith("__init__.py")
    for version in versions:
        top = version.parents[depth - 1]
        if depth and (top / "__init__.py").exists() and not (top.parent / "__init__.py").exists():
            return True
        with suppress(OSError):
            own, other = (path.read_bytes().split() for path in (version, Path(file)))
            if difflib.SequenceMatcher(None, own, other).ratio() > _ALIKE:
                return True
    return False

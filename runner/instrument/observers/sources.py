"""Proof that an arm of a trial against a revision has loaded its own copy of the changed files."""

import os
import sys
import sysconfig
from typing import Any

from runner.cache.recording import ReadRecorder
from runner.instrument.events import Observer
from runner.instrument.spec import RunSpec

_IMPORT_ROOTS = ("", "src/", "lib/", "python/")


class LoadedSources(Observer):
    @classmethod
    def is_wanted(cls, spec: RunSpec) -> bool:
        return spec.sources is not None and not spec.sampling

    def report(self, *, ended: bool) -> dict[str, Any]:
        """Refuses the run if it has loaded another copy of a changed file."""
        sources, recorder = self.spec.sources, ReadRecorder.current
        if not (sources and recorder and (ended or self.tap.calls == 1)):
            return {}
        loaded = []
        for name in sources.changed:
            own = os.path.join(sources.own, name)
            if recorder.has_read(own):
                loaded.append(name)
            other = os.path.join(sources.other, name) if sources.other else None
            if other := other if other and recorder.has_read(other) else _installed_copy(name):
                self.spec.refuse(
                    f"It loaded {other} in place of its own {name}, so it would not be the code "
                    "that it is said to be. Name files by relative paths, and install your package "
                    "with pip install -e, or not at all."
                )
        for name in sources.untracked:
            if recorder.has_read(os.path.join(sources.own, name)):
                self.tap.note("untracked_file_read", name)
        return {"changed_files_loaded": loaded}


def _installed_copy(name: str) -> str | None:
    for root in _IMPORT_ROOTS if name.endswith(".py") else ():
        module = name.removeprefix(root).removesuffix(".py").removesuffix("/__init__")
        file = getattr(sys.modules.get(module.replace("/", ".")), "__dict__", {}).get("__file__")
        installed = file and file.startswith(sysconfig.get_path("purelib"))
        if installed and name.startswith(root) and "/" in name.removeprefix(root):
            return str(file)
    return None

"""Proof that an arm of a trial against a revision has loaded its own copy of the changed files."""

import os
import sys
import sysconfig
from collections.abc import Iterator

from runner.cache.recording import ReadRecorder
from runner.instrument.spec import RunSpec

_IMPORT_ROOTS = ("", "src/", "lib/", "python/")


def changed_files_loaded(spec: RunSpec) -> list[str]:
    """Refuses the run if it has loaded another copy of one."""
    sources, recorder = spec.sources, ReadRecorder.current
    if sources is None or recorder is None:
        return []
    loaded = []
    for name in sources.changed:
        own = os.path.join(sources.own, name)
        if recorder.has_read(own):
            loaded.append(name)
        other = os.path.join(sources.other, name) if sources.other else None
        if other := other if other and recorder.has_read(other) else _installed_copy(name, own):
            spec.refuse(
                f"It loaded {other} in place of its own {name}, so it would not be the code that "
                "it is said to be. Name files by relative paths, and install your package with "
                "pip install -e, or not at all."
            )
    return loaded


def untracked_files_read(spec: RunSpec) -> Iterator[str]:
    sources, recorder = spec.sources, ReadRecorder.current
    for name in sources.untracked if sources else ():
        if sources and recorder and recorder.has_read(os.path.join(sources.own, name)):
            yield (
                f"The baseline too read {name}, which git does not track. If it is part of the "
                "change, git add it."
            )


def _installed_copy(name: str, own: str) -> str | None:
    for root in _IMPORT_ROOTS if name.endswith(".py") else ():
        module = name.removeprefix(root).removesuffix(".py").removesuffix("/__init__")
        file = getattr(sys.modules.get(module.replace("/", ".")), "__dict__", {}).get("__file__")
        installed = file and file.startswith(sysconfig.get_path("purelib"))
        if installed and name.startswith(root) and "/" in name.removeprefix(root):
            return str(file)
    return None

"""What a whole run depended on, from the logs of all its processes."""

import os
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from runner.cache.fingerprints import FileHashes, path_kind
from runner.cache.origins import is_local
from runner.cache.packages import modules_among
from runner.cache.reads import ManyFiles, Reads
from runner.cache.recording import LOG, MAX_FILES
from runner.cache.run_folder import RunFolder, read_lines
from runner.cache.written import WrittenFiles


def reads_of(
    folder: RunFolder,
    started_ns: int,
    variables: Mapping[str, str | None],
    hashes: FileHashes,
    written_by_runs: WrittenFiles,
) -> Reads:
    """Call this once they have ended. `variables` has the fingerprints of the environment."""
    first: defaultdict[str, dict[str, list[Any]]] = defaultdict(dict)
    for when, kind, name, *values in sorted(
        (line for log in folder.files(LOG) for line in read_lines(log)), key=lambda line: line[0]
    ):
        if kind == "source" or not name.startswith(f"{folder.path}{os.sep}"):
            first[kind].setdefault(name, [when, *values])
    written = first["write"]
    uses = first["input"] | first["more"] | first["read"]
    own = {path for path, use in uses.items() if path in written and written[path][0] < use[0]}
    modified = {p: use[-1] for p, use in uses.items() if len(use) > 1 and use[-1] and p not in own}
    # A file made since the run began is its own work, or else an edit: there is no telling.
    fresh = {p for p, ns in modified.items() if ns > started_ns and not p.endswith(".py")}
    files = {path: use[1] for path, use in first["read"].items() if path not in own | fresh}
    changed = [
        path
        for path in written.keys() & files.keys()
        if not path.endswith(".py") and files[path] != hashes.of(path)
    ]
    rewritten = [path for path in changed if files.pop(path) is not None]
    paths = {path: look[1] for path, look in first["look"].items() if path not in written}
    settled = {path: was for path, was in paths.items() if path_kind(path) == was}
    looked = {path: look[2] for path, look in first["look"].items() if path in settled and look[2]}
    written_by_runs.close(p for p, was in paths.items() if was == "no file" and os.path.isfile(p))
    # Libraries read many variables that differ with each login; only those named in the code count.
    named = {name for _, names in first["source"].values() for name in names}
    asked = {"PYTHONPATH", *first["variable"], *(named & first["library's"].keys())}
    more = {*first["more"], *first["more looks"]} - written.keys() - fresh - files.keys()
    reloaded, name = own | first["reload"].keys(), os.path.relpath
    absent = [path for path in first["absent"] if not os.path.lexists(path)]
    read_back = {path: (written[path][0], written[path][1]) for path in reloaded & written.keys()}
    return Reads(
        files={name(path): content for path, content in sorted(files.items())},
        more_files=ManyFiles.of(sorted(map(name, more))) if more else None,
        paths={name(path): kind for path, kind in sorted(settled.items())},
        absent=sorted(map(name, absent))[:MAX_FILES],
        missing_modules=_still_missing(first["no module"]),
        variables={variable: variables.get(variable) for variable in sorted(asked)},
        packages={package: use[1] for package, use in sorted(first["package"].items())},
        reloaded=sorted(map(name, reloaded))[:MAX_FILES],
        rewritten=sorted(map(name, rewritten)),
        from_other_runs=written_by_runs.among(modified, looked, written.keys(), rewritten)
        | written_by_runs.overlapping(read_back),
        complete=not (fresh - first["input"].keys() or rewritten) and settled == paths,
    )


def _still_missing(missed: Mapping[str, list[Any]]) -> dict[str, list[str]]:
    """By their folders. One that the run made, or that only the other arm has, is left out."""
    modules: dict[str, set[str]] = {}
    for module, (_, folders) in missed.items():
        modules.setdefault(os.pathsep.join(map(_from_here, folders)), set()).add(module)
    return {key: sorted(own.difference(modules_among(own, key))) for key, own in modules.items()}


def _from_here(folder: str) -> str:
    """The project's own folders move with it, and Python's do not."""
    return os.path.relpath(folder) if is_local(os.path.join(folder, "")) else folder

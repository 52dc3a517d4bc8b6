"""Fingerprints of the part of our own code that can change a score."""

import ast
import json
import os
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

import runner
from runner.cache.fingerprints import FileHashes, fingerprint

PACKAGE = Path(runner.__file__).parent
_IMPORTED_NS = time.time_ns()
_LEFT_OUT = (
    "analysis/errors.py", "analysis/outputs/wording.py", "analysis/report/", "cli/", "conf/",
    "config/", "execution/deployed.py", "execution/inspecting.py", "execution/lockstep.py",
    "inspection/",    "instrument/lockstep/", "porting/", "secrets.py", "store/", "telemetry.py",
    "trial/", "__init__.py", "__main__.py",
)  # fmt: skip
"""They plan, store or describe runs. Any file that is not named here or below is in the key."""
_ONLY_IF_IMPORTED = tuple(f"analysis/{n}/" for n in ("items", "numerics", "scores", "statistics"))
"""Mostly for `compare` and `diff`. A file of theirs is in the key if one in the key imports it."""


_as_imported: dict[str, tuple[str, str]] = {}
"""For each file in the key, the fingerprints of its text and of what it does."""


def our_code(
    hashes: FileHashes, *, with_rewrites: bool, cache: Path | None = None
) -> dict[str, str]:
    """A file edited since this process began may be loaded in either form, so it matches no key."""
    if not _as_imported:
        _as_imported.update(_read_files(cache))
    return {
        f"runner/{name}": code if hashes.of(PACKAGE / name) == text else fingerprint(os.urandom(8))
        for name, (text, code) in _as_imported.items()
        if with_rewrites or not name.startswith("models/rewrites/")
    }


def _read_files(cache: Path | None) -> dict[str, tuple[str, str]]:
    """Parsing them takes half a second, so its result is kept in the folder `cache`."""
    sources = {
        name: (PACKAGE / name).read_bytes()
        for folder, _, files in os.walk(PACKAGE, followlinks=True)
        for name in (Path(folder, file).relative_to(PACKAGE).as_posix() for file in files)
        if name.endswith(".py") and not name.startswith(_LEFT_OUT) and (PACKAGE / name).is_file()
    }
    texts = {name: fingerprint(source) for name, source in sources.items()}
    kept = cache and cache / f"{fingerprint([sys.version, texts])}.json"
    codes: dict[str, str] = {}
    with suppress(OSError, ValueError):
        codes = json.loads(kept.read_bytes()) if kept else {}
    if not codes:
        codes = code_fingerprints(sources)
        if kept:
            with suppress(OSError):
                kept.parent.mkdir(parents=True, exist_ok=True)
                kept.write_text(json.dumps(codes))
    for name in codes:
        if _IMPORTED_NS < (PACKAGE / name).stat().st_ctime_ns <= time.time_ns():
            texts[name] = "edited"
    return {name: (texts[name], code) for name, code in codes.items()}


def code_fingerprints(sources: Mapping[str, bytes]) -> dict[str, str]:
    """Of the files that are in the key: blind to comments, docstrings, layout and errors' text."""
    found, waiting = {}, {name for name in sources if not name.startswith(_ONLY_IF_IMPORTED)}
    while waiting:
        name = waiting.pop()
        found[name], imports = _parse(sources[name])
        waiting |= (sources.keys() & set(_imported_files(name, imports))) - found.keys()
    return dict(sorted(found.items()))


def _parse(source: bytes) -> tuple[str, list[ast.Import | ast.ImportFrom]]:
    """The fingerprint of its syntax tree, and its imports."""
    parts: list[object] = []
    imports = []

    def add(node: object) -> None:
        if isinstance(node, list):
            parts.append("[")
            for item in node:
                if not (isinstance(item, ast.Expr) and _is_text(item.value)):
                    add(item)
            parts.append("]")
        elif isinstance(node, ast.AST):
            if isinstance(node, ast.Import | ast.ImportFrom):
                imports.append(node)
            elif call := _error_made_by(node):
                call.args = list(map(_without_text, call.args))
            parts.append(type(node).__name__)
            for field in node._fields:
                add(getattr(node, field))
        else:
            parts.append((node,))

    try:
        add(ast.parse(source))
    except SyntaxError:
        return fingerprint(source), []
    return fingerprint(ascii(parts).encode()), imports


def _error_made_by(node: ast.AST) -> ast.Call | None:
    if isinstance(node, ast.Raise) and isinstance(node.exc, ast.Call):
        return node.exc
    if isinstance(node, ast.Call):
        name = getattr(node.func, "id", None) or getattr(node.func, "attr", "")
        if name in ("refuse", "Failure") or name.endswith("Error"):
            return node
    return None


def _is_text(node: ast.expr) -> bool:
    return isinstance(node, ast.Constant) and isinstance(node.value, str)


def _without_text(message: ast.expr) -> ast.expr:
    """The conditions that choose between texts stay, and so do the calls that make some."""
    if _is_text(message) or isinstance(message, ast.JoinedStr):
        return ast.Constant("")
    if isinstance(message, ast.IfExp):
        return ast.IfExp(message.test, _without_text(message.body), _without_text(message.orelse))
    if isinstance(message, ast.BinOp):
        return ast.BinOp(_without_text(message.left), message.op, _without_text(message.right))
    return message


def _imported_files(name: str, imports: list[ast.Import | ast.ImportFrom]) -> Iterator[str]:
    """The paths that they could stand for, with those of the packages on the way."""
    for node in imports:
        above: list[str] = []
        if isinstance(node, ast.ImportFrom):
            above = f"runner/{name}".split("/")[: -node.level] if node.level else []
            above += node.module.split(".") if node.module else []
        for alias in node.names:
            top, *path = *above, *alias.name.split(".")
            for end in range(1, len(path) + 1) if top == "runner" else ():
                yield from ("/".join(path[:end]) + file for file in (".py", "/__init__.py"))

"""A git revision as a folder to run in. The user's repository is only ever read."""

import os
import shutil
import subprocess
import tempfile
from collections import deque
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path

from runner.analysis.errors import InputError

_SETTINGS = (".yaml", ".yml", ".toml", ".ini", ".cfg", ".json", ".gin")
_MOST_IN_A_FOLDER, _MOST_LINKS = 1000, 20_000


def repository_root() -> Path:
    return Path(os.path.realpath(_git(Path.cwd(), "rev-parse", "--show-toplevel").rstrip("\n")))


def commit_of(revision: str) -> str:
    root = repository_root()
    try:
        return _git(
            root, "rev-parse", "--verify", "--end-of-options", f"{revision}^{{commit}}"
        ).strip()
    except InputError:
        branches = _git(root, "branch", "--format=%(refname:short)").split()
        raise InputError(
            f"--against {revision}: there is no such revision in {root}. Its branches are: "
            f"{', '.join(branches[:20]) or 'none'}."
        ) from None


def changed_files(commit: str, root: Path) -> list[str]:
    """Where the working tree differs from the commit, with new code that is not yet added."""
    with tempfile.TemporaryDirectory() as folder:
        index = Path(folder, "index")  # a copy, since diff refreshes it
        with suppress(FileNotFoundError):
            shutil.copy2(_git_path(root, "index"), index)
        edited = _git(root, "diff", "--name-only", "--no-renames", "-z", commit, "--", index=index)
    new = [name for name in _others(root, "--exclude-standard") if name.endswith(".py")]
    found = {*_names(edited), *new}
    for name, inner in _submodules(root, commit):
        if name in found and (root / name / ".git").exists():
            found.remove(name)
            found |= {f"{name}/{path}" for path in changed_files(inner, root / name)}
    return sorted(found)


def untracked_settings(root: Path) -> list[str]:
    return [name for name in _others(root, "--exclude-standard") if name.endswith(_SETTINGS)]


def check_out(commit: str, root: Path, into: Path, left_out: Collection[str]) -> Path:
    """The commit's files, with links to the data that git does not track. Returns their folder.

    The folders above it have links to the repository's neighbours, so that ../data is there.
    """
    checkout = into / root.relative_to(root.anchor)
    checkout.mkdir(parents=True)
    for real, copy in zip(root.parents, checkout.parents, strict=False):
        for entry in _entries(real)[:_MOST_IN_A_FOLDER]:
            if not os.path.lexists(copy / entry.name):
                (copy / entry.name).symlink_to(entry)
    _write_files(commit, root, checkout, left_out)
    return checkout


def _write_files(commit: str, root: Path, checkout: Path, left_out: Collection[str]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        index = Path(folder, "index")
        _git(root, "read-tree", commit, index=index)
        _git(root, "checkout-index", "--all", f"--prefix={checkout}/", index=index)
    for name, inner in _submodules(root, commit):
        if (root / name / ".git").exists():
            _write_files(inner, root / name, checkout / name, left_out)
    # Scripts ask git for their commit, or find their root by it. Objects are borrowed, not copied.
    objects = _git_path(root, "objects")
    _git(checkout, "init", "--quiet", "--template=")
    (checkout / ".git/objects/info/alternates").write_bytes(os.fsencode(objects) + b"\n")
    (checkout / ".git/HEAD").write_text(f"{commit}\n")
    _git(checkout, "read-tree", commit)
    ignored = _others(root, "--exclude-standard", "--ignored", "--directory")
    untracked = _others(root, "--exclude-standard", "--directory")
    _link(
        root, checkout, [*((n, True) for n in ignored), *((n, False) for n in untracked)], left_out
    )


def _link(
    root: Path, checkout: Path, names: list[tuple[str, bool]], left_out: Collection[str]
) -> None:
    """File by file while that is cheap, so that what one arm writes there the other cannot see."""
    waiting, links = deque((root / name, ignored) for name, ignored in names), 0
    while waiting:
        path, ignored = waiting.popleft()
        copy = checkout / path.relative_to(root)
        if path.name == "__pycache__" or str(path) in left_out or copy.is_symlink():
            continue
        entries = _entries(path) if path.is_dir() and not path.is_symlink() else None
        whole = entries is None or (
            not copy.exists()
            and (
                len(entries) > _MOST_IN_A_FOLDER
                or links + len(waiting) > _MOST_LINKS
                or (path / "pyvenv.cfg").exists()
                or (path / ".git").exists()
            )
        )
        if not whole and not copy.is_file():
            copy.mkdir(parents=True, exist_ok=True)
            waiting.extend((entry, ignored) for entry in entries or ())
        elif not copy.exists() and (ignored or path.suffix != ".py"):
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.symlink_to(path)
            links += 1


def _entries(folder: Path) -> list[Path]:
    try:
        return sorted(folder.iterdir())
    except OSError:
        return []


def _submodules(root: Path, commit: str) -> Iterator[tuple[str, str]]:
    for line in _names(_git(root, "ls-tree", "-r", "-z", commit)):
        details, _, name = line.partition("\t")
        if details.startswith("160000"):
            yield name, details.split()[2]


def _git_path(root: Path, name: str) -> Path:
    return root / _git(root, "rev-parse", "--git-path", name).rstrip("\n")


def _others(root: Path, *options: str) -> list[str]:
    return _names(_git(root, "ls-files", "--others", "-z", *options))


def _names(output: str) -> list[str]:
    return output.split("\0")[:-1]


def _git(folder: Path, *arguments: str, index: Path | None = None) -> str:
    environment = {n: v for n, v in os.environ.items() if n not in ("GIT_DIR", "GIT_INDEX_FILE")}
    environment |= {"GIT_OPTIONAL_LOCKS": "0"} | ({"GIT_INDEX_FILE": str(index)} if index else {})
    settings = ("core.splitIndex=false", "core.sparseCheckout=false", "core.fsmonitor=false")
    options = [word for setting in settings for word in ("-c", setting)]
    try:
        ended = subprocess.run(
            ["git", *options, *arguments], cwd=folder, env=environment, capture_output=True
        )
    except FileNotFoundError:
        raise InputError("--against needs git, which is not installed.") from None
    if ended.returncode:
        raise InputError(f"--against: git says: {os.fsdecode(ended.stderr).strip()}")
    return os.fsdecode(ended.stdout)
